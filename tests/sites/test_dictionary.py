"""Every column gets one entry, by one rule in every layout, and a model replays the entries."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from builders import read_site, write

import secondsite
from secondsite import InputError, Regression, describe_site
from secondsite.sites.records.identifiers import are_id_numbers, are_id_words
from secondsite.sites.records.reader import StayReader

ROWS = 240
RNG = np.random.default_rng(0)
AGE = RNG.normal(60, 12, ROWS).round()
BASE = pl.DataFrame({"age": AGE, "label": (RNG.random(ROWS) < AGE / 150).astype(int)})


def cycled(*cells):
    return pl.Series([cells[row % len(cells)] for row in range(ROWS)], dtype=pl.String)


def entries(source, reader=None):
    (site,) = (reader or StayReader())(source)
    return {entry.column: entry for entry in site.dictionary}


def as_long(table):
    wide = table.with_row_index("id").with_columns(pl.all().cast(str), time=0)
    return wide.unpivot(index=["id", "time", "label"]).drop_nulls()


MEASURED = [f"{value:.3f}" for value in RNG.normal(5, 1, 40)]
TYPES = {
    "cut points": (["<60", ">=60"], "category"),
    "cut points with decimals": (["≤ 0.5", "> 0.5"], "category"),
    "bands": (["<40", "40-59", "60-79", "80+"], "category"),
    "bands that could be dates": (["1-2", "3-4", "10-12"], "category"),
    "intervals of R": (["(0,10]", "(10,20]"], "category"),
    "one band among counts": (["0", "1", "2", "0", "1", "3-4"], "category"),
    "a bound that equals a count": (["<1", "1", "2", ">2"], "category"),
    "a rare band": (["0", "1", "2"] * 79 + ["3-4"], "category"),
    "diagnoses": (["410.1", "428.0", "486", "410.1", "E888"], "category"),
    "stages": (["1", "2", "2", "3", "2b"], "category"),
    "a dipstick": (["neg", "1+", "2+", "3+"], "category"),
    "codes with a word": (["410", "428", "486", "other"], "category"),
    "many codes and others": ([*map(str, range(1, 13)), "Other"], "category"),
    "many diagnoses": ([*MEASURED, "E888", "V45.8"], "free text"),
    "a top code": (["0", "1", "2", "3+"], "number"),
    "a limit of detection": ([*MEASURED, "<0.5", "<0.5"], "number"),
    "only that limit": (["<0.01"], "number"),
    "a placeholder": ([*MEASURED, "n.d.", "n.d."], "number"),
    "answers": (["yes", "No", "unknown"], "yes or no"),
    "dates": (["2020-01-31", "2021-02-01"], "dates"),
}


@pytest.mark.parametrize("kind", TYPES)
def test_a_column_has_the_same_type_in_a_cohort_and_in_a_long_table(kind, caplog):
    cells, wanted = TYPES[kind]
    table = BASE.with_columns(x=cycled(*cells))
    for entry in (entries(table)["x"], entries(as_long(table))["x"]):
        assert entry.type == wanted
        assert set(entry.levels) == (set(cells) if wanted == "category" else set())
    if "band" in kind or kind in ("diagnoses", "stages", "cut points"):
        assert "missing" not in caplog.text


def test_bands_are_subgroups_and_give_the_risks_of_words():
    bands = BASE.with_columns(
        age=pl.when(pl.col("age") < 60).then(pl.lit("<60")).otherwise(pl.lit(">=60"))
    )
    words = bands.with_columns(pl.col("age").replace({"<60": "a", ">=60": "b"}))
    ours, theirs = (Regression().fit(t).predict_risks(t)["risk"] for t in (bands, words))
    assert ours.n_unique() == 2
    np.testing.assert_allclose(ours, theirs)
    (site,) = StayReader(by=["age"])(bands)
    assert set(site.data.groups["age"]) == {"<60", ">=60"}


def test_bands_among_many_numbers_are_refused_with_no_advice_to_empty_them():
    table = BASE.with_columns(x=cycled(*MEASURED, "10-20", "10-20"))
    with pytest.raises(InputError, match="list the variable under categorical") as error:
        read_site(table)
    assert "missing" not in str(error.value)
    assert "empty" not in str(error.value)


def test_a_model_that_learned_bands_as_numbers_keeps_reading_them_so():
    table = BASE.with_columns(x=cycled("<40", "60+"))
    (site,) = StayReader(known=["age", "x"])(table)
    assert set(site.data.column(site.data.variables.index("x"))) == {40, 60}


def identifiers(rng, rows):
    serial = 83732 + np.arange(rows)
    yield "serial", serial
    yield "shuffled", rng.permutation(serial)
    yield "a sample of a survey", np.sort(rng.choice(10 * rows, rows, replace=False)) + 21005
    yield "record numbers", rng.integers(10**7, 10**8, rows)
    yield "by centre", rng.permutation(np.arange(rows) % 4 * 10_000 + np.arange(rows) // 4 + 10_001)
    yield "two rows each", rng.permutation(np.repeat(serial[: rows // 2], 2))
    yield "a few twice", rng.permutation(np.r_[serial, serial[:9]])
    yield "two eyes of few", np.repeat(np.arange(1, 61), 2)
    yield "in tens", np.arange(1, rows) * 10
    yield "any six digits", rng.choice(900_000, rows, replace=False) + 100_000
    yield "in runs", np.repeat(serial, rng.integers(1, 5, rows))
    yield "from 1, at random", rng.permutation(np.repeat(serial - 83731, rng.integers(1, 3, rows)))


def measurements(rng, rows):
    yield "age", rng.integers(18, 95, rows)
    yield "year", np.sort(rng.integers(1960, 2020, rows))
    yield "birth weight", rng.normal(3300, 550, rows).round()
    yield "sorted birth weight", np.sort(rng.normal(3300, 550, rows).round())
    yield "platelets", rng.normal(250, 60, rows).round().clip(5) * 1000
    yield "cost", rng.lognormal(9, 1, rows).round()
    yield "sorted cost", np.sort(rng.lognormal(9, 1, rows).round())
    yield "brain volume", rng.normal(1_200_000, 110_000, rows).round()
    yield "days of follow-up", rng.integers(1, 3650, rows)
    yield "the same for two eyes", np.repeat(rng.integers(1, 3650, rows), 2)
    yield "the same at each visit", np.repeat(rng.integers(1, 3650, rows), rng.integers(1, 5, rows))
    yield "age in days", rng.integers(40 * 365, 69 * 365, rows)
    yield "income", rng.integers(15_000, 90_000, rows)
    yield "platelets in full", rng.integers(150_000, 450_000, rows)
    yield "sorted platelets", np.sort(rng.normal(250_000, 50_000, max(rows, 200)).round())
    yield "count of cells", rng.gamma(4, 100, rows).round()


@pytest.mark.parametrize("rows", [25, 60, 200, 1000, 5000])
def test_identifiers_are_told_from_measurements(rows):
    for rng in map(np.random.default_rng, range(10)):
        assert [n for n, v in measurements(rng, rows) if are_id_numbers(v.astype(float))] == []
        if rows >= 200:
            assert [
                n for n, v in identifiers(rng, rows) if not are_id_numbers(v.astype(float))
            ] == []


def test_text_identifiers_are_told_from_codes():
    rng = np.random.default_rng(0)
    assert are_id_words(pl.Series([f"П-{n // 2:04}" for n in range(200)]))
    assert not are_id_words(pl.Series([f"{a}/{b}" for a, b in rng.integers(70, 140, (200, 2))]))
    assert are_id_words(pl.Series([f"{n % 3:02}-{n // 6:03}" for n in range(600)]))
    assert not are_id_words(pl.Series([f"C{10 + n % 40}" for n in range(600)]))
    assert not are_id_words(pl.Series([f"I{n}" for n in rng.zipf(1.3, 400) % 100]))


@pytest.mark.parametrize("spell", [lambda n: n + 83732, lambda n: f"K{n:05}"])
def test_an_identifier_is_left_out_and_one_that_repeats_is_the_patient(spell, caplog):
    once = BASE.with_columns(pl.Series("Номер", [spell(n) for n in range(ROWS)]))
    assert read_site(once).digest == read_site(BASE).digest
    assert "left out, as identifiers: Номер" in caplog.text
    twice = BASE.with_columns(pl.Series("Номер", [spell(n % 120) for n in range(ROWS)]))
    site = read_site(twice)
    assert (site.data.variables, site.data.patients.n_unique()) == (("age",), 120)
    assert entries(twice)["Номер"].type == "patient"
    stays = pl.concat([twice.with_row_index("id").with_columns(time=hour) for hour in (1, 2)])
    assert read_site(stays).data.patients.n_unique() == 120


def test_what_is_declared_beats_every_guess():
    eyes = BASE.with_columns(id=pl.int_range(ROWS) // 2)
    data = read_site(describe_site(eyes, columns={"patient": "id"})).data
    assert (len(data), data.patients.n_unique(), data.variables) == (ROWS, 120, ("age",))
    names = ["stay", "site", "time", "patient", "start", "ward_id", "serial"]
    table = BASE.with_columns(**dict.fromkeys(names, pl.col("age") % 7))
    table = table.with_columns(
        serial=pl.int_range(ROWS), region=cycled(*(f"r{n}" for n in range(40)))
    )
    described = describe_site(table, predictors=[*names, "region"])
    variables = read_site(described).data.variables
    assert (list(variables[:7]), len(variables)) == (names, 47)
    model = Regression().fit(described)
    assert model.predict_risks(table)["risk"].equals(model.predict_risks(described)["risk"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"columns": {"unit": "sex"}}, "sex is named as unit"),
        ({"columns": {"start": "sen"}}, "has no column .sen."),
        ({"units": {"sex": 2.0}}, "units names sex, which holds no number"),
        ({"ranges": {"sex": [0, 1]}}, "ranges names sex, which holds no number"),
        ({"predictors": ["age", "seen"]}, "predictors names seen, which holds dates"),
        ({"predictors": ["age", "note"]}, "text that never repeats"),
        ({"predictors": ["age"], "ignore": ["age"]}, "both predictors and ignore"),
        ({"amounts": ["age"]}, "no use for amounts"),
        ({"oldest": 90, "rename": {"age": "years"}, "ignore": ["age"]}, "rename names|oldest"),
        ({"oldest": 90, "predictors": ["sex"]}, "oldest is for the variable Age"),
        ({"rename": {"sex=fem": "sex=w"}}, "level 'fem', which sex does not have"),
        ({"rename": {"sex=f": "w", "sex=x": "d"}}, "level 'x', which sex does not have"),
        ({"categorical": "sex", "ranges": {"sex": [0, 1]}}, "whose categories are words"),
        ({"periods": [2021]}, "2021 is no date"),
        ({"rename": {"age=60": "age=old"}}, "which is read as numbers"),
    ],
)
def test_a_setting_that_cannot_apply_is_an_error(settings, message):
    notes = pl.Series([f"seen by {chr(97 + n % 26)}{chr(97 + n // 26)}" for n in range(ROWS)])
    table = BASE.with_columns(
        sex=cycled("F", "M"), seen=cycled("2020-01-31", "2021-02-01"), note=notes
    )
    with pytest.raises(InputError, match=message):
        read_site(describe_site(table, **settings))


def test_each_column_of_each_table_has_one_entry(tmp_path):
    events = pl.DataFrame({"id": ["a", "a", "b"], "time": [1, 2, 1], "variable": ["HR", "x", "HR"]})
    write(tmp_path / "events.csv", events.with_columns(value=80, unit=pl.lit("/min"), nurse=7))
    write(tmp_path / "static.csv", "id,Sex,height\na,F,1.7\nb,m,1.8\n")
    write(tmp_path / "outcomes.csv", "id,label,cause\na,1,x\nb,0,\n")
    write(tmp_path / "site.toml", 'data = "."\nignore = ["x"]\n[units]\nheight = "m to cm"')
    (found,) = secondsite.inspect(tmp_path / "site.toml").dictionaries.values()
    assert [(e.table[0], e.column, e.type) for e in found] == [
        *(("e", role, role) for role in ("id", "time", "variable", "value", "unit")),
        ("e", "nurse", "not used"),
        *[("s", "id", "id"), ("s", "Sex", "category"), ("s", "height", "number")],
        *[("o", "id", "id"), ("o", "label", "label"), ("o", "cause", "not used")],
        *[("e", "x", "not used"), ("e", "HR", "number")],
    ]
    assert (found[7].levels, found[8].unit) == ({"F": "f", "m": "m"}, "cm")
    assert all(entry.reason for entry in found)


def test_a_stored_model_replays_its_dictionary(tmp_path, undrawn):
    table = BASE.rename({"age": "Alter"}).with_columns(
        Grad=cycled("1", "2", "3"),
        sex=cycled("W", "M", "M", "<i>").scatter(0, "Jane Roe"),
        crp=pl.Series(RNG.gamma(2, 5, ROWS).round(1)).scatter(range(20), 999),
        Nr=pl.int_range(ROWS) + 5000,
    )
    settings = {"categorical": "Grad", "missing": 999, "rename": {"Alter": "age", "sex=w": "sex=f"}}
    described = describe_site(table, **settings)
    run = secondsite.train("regression", described, tmp_path, resamples=0)
    wanted = secondsite.predict(run.model, described).predictions["risk"]
    assert secondsite.predict(run.model, table).predictions["risk"].equals(wanted)
    few = secondsite.predict(run.model, table[17:22]).predictions["risk"]
    np.testing.assert_allclose(few, wanted[17:22], rtol=1e-9)
    stored = {entry["column"]: entry for entry in run.metrics["dictionary"]}
    assert stored["sex"]["levels"] == {"<i>": "<i>", "M": "m", "W": "f"}
    page = run.report.read_text()
    assert "Data dictionary" in page
    assert "<i>" not in page
    assert not any(b"jane roe" in file.read_bytes().lower() for file in (run.model, run.report))


def test_a_known_unit_converts_by_a_column_of_units():
    table = BASE.with_columns(creatinine=pl.col("age") / 50, creatinine_unit=pl.lit("mg/dL"))
    other = table.with_columns(pl.col("creatinine") * 88.42, creatinine_unit=pl.lit("µmol/L"))
    reader = StayReader()
    first, second = (reader(site)[0].data for site in (table, other))
    np.testing.assert_allclose(second.column(1), first.column(1), rtol=1e-5)


def test_sites_are_cut_by_a_column_and_by_periods(tmp_path):
    table = BASE.with_columns(
        site=cycled("b", "a"), start=cycled(*["2019-05-01"] * 2, "2021-05-01")
    )
    write(tmp_path / "export.csv", table)
    path = write(tmp_path / "s.toml", 'data = "export.csv"\nperiods = [2021-01-01]')
    assert {site.name: len(site.data) for site in StayReader()(path)} == {
        "a, before 2021-01-01": 80,
        "b, before 2021-01-01": 80,
        "a, from 2021-01-01": 40,
        "b, from 2021-01-01": 40,
    }
    assert [len(site.data) for site in StayReader()(f"{path}#from 2021-01-01")] == [40, 40]
    assert [len(site.data) for site in StayReader()(f"{path}#a")] == [80, 40]


def test_a_stray_spelling_is_no_new_level_and_no_new_site():
    clean = BASE.with_columns(sex=cycled("female", "male"), site=cycled("north", "north", "south"))
    typed = clean.with_columns(
        clean["sex"].clone().scatter([0, 2], ["female.", "\uff46emale"]),
        clean["site"].clone().scatter(0, "north."),
    )
    ours, theirs = ([site.digest for site in StayReader()(table)] for table in (typed, clean))
    assert ours == theirs
    assert len(entries(BASE.with_columns(x=cycled("a.", "a")))["x"].levels) == 2


def test_numbers_that_may_be_a_spreadsheet_s_dates_get_a_notice(caplog):
    read_site(BASE.with_columns(seen=pl.col("age") * 30.25 + 42_000))
    assert "seen is used as a number, but may hold a spreadsheet's dates" in caplog.text


def test_codes_that_a_frame_stores_as_a_category_are_one():
    table = BASE.with_columns(x=cycled("1", "2", "3"))
    wanted = read_site(describe_site(table, categorical="x")).digest
    by_pandas = (
        pd.DataFrame(table.to_dict(as_series=False)).astype({"x": int}).astype({"x": "category"})
    )
    for frame in (
        by_pandas,
        table.cast({"x": pl.Categorical}),
        table.cast({"x": pl.Enum(["1", "2", "3"])}),
    ):
        assert read_site(frame).digest == wanted


def test_a_code_among_the_times_is_refused_until_it_is_declared():
    table = BASE.with_columns(id=pl.int_range(ROWS) // 8, time=pl.int_range(ROWS) % 8)
    coded = pl.concat([table, table[:2].with_columns(time=pl.lit(9999, pl.Int64))])
    with pytest.raises(InputError, match=r"missing = \[9999\]"):
        read_site(coded)
    assert read_site(describe_site(coded, missing=[0, 9999])).data.lengths.tolist() == [8] * 30


@pytest.mark.parametrize(
    ("cells", "settings"),
    [
        (["0389", "4280", "V450", "E888"], {}),
        (["428.0", "1.50", "+1", "X2"], {}),
        (["250.0", "250.00", "038.9", "38.9"], {"categorical": "x"}),
    ],
)
def test_one_patient_s_code_is_read_as_among_all(cells, settings):
    table = BASE.with_columns(x=cycled(*cells))
    model = Regression().fit(describe_site(table, **settings))
    assert len(model.model_.card.dictionary[-1].levels) == 4
    alone = [model.predict_risks(table[row])["risk"].item() for row in range(4)]
    np.testing.assert_allclose(alone, model.predict_risks(table)["risk"][:4])


@pytest.mark.parametrize(("name", "settings"), [("Nr", {}), ("id", {"columns": {"patient": "id"}})])
def test_a_model_knows_its_column_of_patients_again(name, settings):
    table = BASE.with_columns((pl.int_range(ROWS) // 3 + 73557).alias(name))
    model = Regression().fit(describe_site(table, **settings))
    assert model.predict_risks(table)["patient"].n_unique() == ROWS // 3


def test_a_patient_with_no_start_is_in_no_period_and_a_misspelled_filter_is_named(caplog):
    table = BASE.with_columns(start=cycled("2019-05-01", "2021-05-01", None), dx=cycled("a", "b"))
    sites = StayReader()(describe_site(table, periods=["2021-01-01"], filter={"dx": ["a", "bb"]}))
    assert [len(site.data) for site in sites] == [40, 40]
    assert "40 patient(s) have no start date" in caplog.text
    assert "lists bb, which nobody has" in caplog.text


def test_codes_for_death_among_many_numbers_are_refused():
    others = pl.Series(np.random.default_rng(0).permutation(ROWS) % 45 + 42) % 61
    code = pl.when(label=1).then(20 + pl.int_range(ROWS) % 2 * 21).otherwise(others)
    with pytest.raises(InputError, match="one of 20, 41"):
        Regression().fit(BASE.with_columns(code=code))
