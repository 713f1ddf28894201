import numpy as np
import polars as pl
import pytest
from builders import cohort, first_stays, read_site, records, write
from fuzzing import STORED

import secondsite
from secondsite import InputError, describe_site
from secondsite.notices import keep_notices, kept_notices
from secondsite.sites.overlap import note_overlap, shared_units
from secondsite.sites.records import shards
from secondsite.sites.records.levels import Level
from secondsite.sites.records.reader import StayReader
from secondsite.tables import chunks

ONE = cohort(200).drop("site")


def test_each_row_is_a_patient_in_the_order_of_the_file(tmp_path):
    data = read_site(write(tmp_path / "t.csv", ONE)).data
    assert data.ids.to_list() == [str(row) for row in range(1, 201)]
    assert data.keys()["time"].null_count() == 200
    np.testing.assert_array_equal(data.labels, ONE["label"])
    expected = ONE.select("age", "marker", pl.col("stage") == "iii").to_numpy().astype(np.float32)
    np.testing.assert_array_equal(
        data.aligned(["age", "marker", Level("stage", "iii")], np.arange(200)), expected
    )
    assert data.digest() == read_site(ONE.reverse()).digest != read_site(ONE[1:]).digest


@pytest.mark.parametrize("column", ["id", "patient_id"])
def test_a_column_that_names_each_row_is_its_id(column):
    named = ONE.with_columns(pl.format("p{}", pl.int_range(200)).alias(column))
    data = read_site(named).data
    assert set(data.ids) == set(data.patients) == set(named[column])
    assert data.digest() == read_site(named.reverse()).digest


def test_two_rows_of_a_patient_stay_in_one_part():
    site = read_site(ONE.with_columns(patient=pl.int_range(200) // 2))
    assert sum(part.patients.n_unique() for part in site.parts(0)) == 100


@pytest.mark.parametrize(
    "columns",
    [
        {"id": pl.int_range(200) // 2},
        {"Encounter": pl.int_range(200) // 2},
        {"patient": pl.int_range(200) // 2, "Visit date": pl.int_range(200) % 2},
        {"patient": pl.int_range(200) // 10},
        {"Fall": pl.int_range(200) // 10, "Stunde": pl.int_range(200) % 10 / 4},
    ],
    ids=lambda columns: "-".join(columns),
)
def test_a_time_series_with_an_unknown_time_is_not_taken_for_a_cohort(columns):
    table = ONE.with_columns(**columns).select(*columns, *ONE.columns)
    with pytest.raises(InputError, match="no column 'time'"):
        read_site(table)
    if "id" not in columns:
        described = describe_site(table, columns={"patient": next(iter(columns))})
        assert len(read_site(described).data) == 200


@pytest.mark.parametrize(
    ("columns", "settings"),
    [
        ({"admission": pl.when(smoker=1).then(pl.lit("elective")).otherwise(pl.lit("urgent"))}, {}),
        ({"case": "label"}, {"columns": {"label": "case"}}),
        ({"stay": pl.col("age") // 9}, {"ignore": ["stay"]}),
        ({"stay": pl.col("age") // 9}, {"predictors": ["stay", "age"]}),
        ({"id": pl.int_range(200), "Encounter": pl.int_range(200) // 2}, {}),
    ],
)
def test_a_column_that_is_only_named_like_an_id_is_no_obstacle(columns, settings):
    data = read_site(describe_site(ONE.with_columns(**columns), **settings)).data
    assert len(data) == 200
    assert set(settings.get("predictors", ())) <= set(data.variables)


def said_of(source):
    with keep_notices(quietly=True):
        read_site(source)
        return " ".join(kept_notices())


def test_a_doubt_about_time_is_always_told():
    visits = ONE.with_columns(record_id=pl.int_range(200) // 10, day=pl.int_range(200) % 10)
    with pytest.raises(InputError, match="day rises within each record_id"):
        read_site(visits)
    assert "day rises within each record_id" in said_of(describe_site(visits, predictors=["age"]))
    unlabelled = ONE.with_columns(id=pl.int_range(200), time="age").drop("label")
    assert "every stay has one row" in said_of(unlabelled)


HABITS = pl.when(smoker=1).then(pl.lit("Yes")).when(stage="ii").then(pl.lit("former"))
CODED = ONE.with_columns(
    smoker=HABITS.otherwise(pl.lit("no")),
    stage=pl.col("stage").replace({"i": "1", "ii": "2", "iii": "3a"}),
    ward=pl.col("age") % 3,
    alone=pl.when(pl.col("pressure") > 130).then(pl.lit("yes")).otherwise(pl.lit("no")),
)


@pytest.mark.parametrize("learner", [secondsite.Regression, secondsite.Trees])
def test_a_patient_is_read_the_same_whoever_else_is_in_the_file(learner):
    site = describe_site(CODED, categorical=["stage", "ward"])
    model = learner().fit(site)
    together = model.predict_risks(site)["risk"]
    alone = [model.predict_risks(CODED[row])["risk"].item() for row in range(12)]
    np.testing.assert_allclose(alone, together[:12], atol=1e-12)
    third = pl.concat([CODED[:12], CODED[:1].with_columns(alone=pl.lit("sometimes"))])
    np.testing.assert_allclose(model.predict_risks(third)["risk"][:12], alone)


@pytest.mark.parametrize("count", [6, 22])
def test_the_names_in_a_small_table_reach_no_shared_file(count, tmp_path, undrawn):
    small, other = (
        cohort(count, seed=seed)
        .drop("site")
        .with_columns(name=pl.format("qzxjvkwy{}", pl.int_range(count) + seed * 50))
        for seed in (1, 2)
    )
    secondsite.train_regression(
        {"a": ONE, "b": small}, tmp_path, external={"c": other}, resamples=0
    )
    assert not any(b"qzxjvkwy" in path.read_bytes() for path in tmp_path.rglob("*.*"))


def test_a_copy_of_one_site_among_many_is_not_external(tmp_path, monkeypatch):
    table = cohort(3000, sites=30)[["site", "age", "smoker", "label"]]
    export, copy = (
        write(tmp_path / "all.csv", table),
        table.filter(site="h007").drop("site").reverse(),
    )
    with pytest.raises(InputError, match="h007"):
        secondsite.train_regression(export, tmp_path / "run", external=copy)
    monkeypatch.chdir(tmp_path)
    run = secondsite.train_regression(export, external="all.csv#h007", resamples=0)
    assert (len(run.metrics["roles"]), run.metrics["roles"]["h007"]) == (30, "external")


def test_a_sorted_cohort_is_still_a_cohort():
    assert (
        len(read_site(ONE.select("stage", *ONE.drop("stage").columns).sort("stage", "age")).data)
        == 200
    )


@pytest.mark.parametrize("settings", [{"at": 24}, {"step": "1h"}, {"columns": {"end": "age"}}])
def test_a_setting_about_time_is_refused(settings):
    with pytest.raises(InputError, match="no use for"):
        read_site(describe_site(ONE, **settings))


def test_a_duration_named_time_is_pointed_out():
    with pytest.raises(InputError, match="list time under ignore"):
        read_site(table := ONE.with_columns(time=pl.col("age") * 3))
    assert len(read_site(describe_site(table, ignore=["time"])).data) == 200


def test_only_the_listed_predictors_are_read(hospitals):
    table = ONE.with_columns(broken=pl.when(pl.int_range(200) < 30).then(pl.lit("x")).otherwise(1))
    settings = {"predictors": ["AGE", "grade"], "rename": {"stage": "grade"}}
    data = read_site(describe_site(table, **settings)).data
    assert data.variables == ("age", "grade=i", "grade=ii", "grade=iii")
    stays = first_stays(records(hospitals[0]), 5)
    assert read_site(describe_site(stays, predictors=["HR"])).data.variables == ("HR",)
    with pytest.raises(InputError, match="Did you mean 'age'"):
        read_site(describe_site(table, predictors=["agee"]))
    with pytest.raises(InputError, match="predictors names 'label'"):
        read_site(describe_site(table, predictors=["age", "label"]))


def test_outcomes_are_joined_by_id():
    table = ONE.with_columns(id=pl.format("p{}", pl.int_range(200)))
    apart = describe_site(table.drop("label"), outcomes=table.select("id", "label").reverse())
    assert read_site(apart).digest == read_site(table).digest
    with pytest.raises(InputError, match="no id by which to join"):
        read_site(describe_site(ONE.drop("label"), outcomes=table.select("id", "label")))


def test_periods_cut_a_cohort_by_its_dates():
    dated = ONE.with_columns(seen=pl.date(2020 + pl.int_range(200) // 150, 6, 1))
    sites = StayReader()(describe_site(dated, columns={"start": "seen"}, periods=["2021-01-01"]))
    assert [len(site.data) for site in sites] == [150, 50]


def test_a_large_cohort_is_read_in_shards_to_the_same_rows(tmp_path, monkeypatch):
    whole = read_site(path := write(tmp_path / "t.csv", ONE)).data
    monkeypatch.setattr(shards, "LARGE_CELLS", 100)
    monkeypatch.setattr(shards, "SHARD_CELLS", 300)
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 1000)
    large = read_site(path).data
    order = np.argsort(large.ids.cast(int).to_numpy())
    assert (type(large), large.values.flags.writeable) == (type(whole), False)
    np.testing.assert_array_equal(large.aligned(whole.variables, order), whole.values)


def test_cohorts_and_time_series_do_not_mix(hospitals):
    with pytest.raises(InputError, match="the model learned from stays over time"):
        secondsite.predict(STORED / "twin.safetensors", ONE)
    with pytest.raises(InputError, match="the sites before it are cohort tables"):
        secondsite.inspect([ONE, hospitals[0]])


def test_a_pattern_names_some_sites_of_an_export_of_2000(tmp_path):
    table = cohort(4000).with_columns(site=pl.format("r{}", pl.int_range(4000) % 2000))
    reader, export = StayReader(), write(tmp_path / "all.csv", table)
    for site in (sites := reader(export))[::97]:
        np.testing.assert_array_equal(site.data.column(0), table.filter(site=site.name)["age"])
    assert len(sites) == 2000
    assert {site.name for site in reader(f"{export}#R19?")} == {f"r19{n}" for n in range(10)}
    with pytest.raises(InputError, match=r"no site 'x\*'"):
        reader(f"{export}#x*")
    with pytest.raises(InputError, match="2,001 sites"):
        StayReader()(table.with_columns(site=pl.int_range(4000) % 2001))


COARSE, MIDDLING = ["age", "stage", "smoker"], ["age", "pressure", "stage", "smoker"]


def shared(first, second):
    return len(read_site(first).data.shared_with(read_site(second).data))


@pytest.mark.parametrize("columns", [["smoker"], COARSE, MIDDLING, ONE.columns])
@pytest.mark.parametrize("sizes", [(1500, 1500), (3000, 40), (3, 2)])
def test_patients_who_are_alike_by_chance_are_not_shared(columns, sizes):
    for seed in range(0, 6, 2):
        first, second = (cohort(n, seed=seed + k)[columns] for k, n in enumerate(sizes))
        assert shared(first, second) == 0


def test_an_overlap_beyond_chance_is_found():
    first, second = cohort(600, seed=0).drop("site"), cohort(600, seed=1).drop("site")
    assert shared(first[COARSE], first[COARSE].reverse()) > 100
    assert shared(first[MIDDLING], pl.concat([second, first[:150]])[MIDDLING]) > 100
    labs = np.random.default_rng(0).normal(size=(6, 1200)).round(3)
    rich = pl.concat([first, second]).with_columns(**{f"lab{k}": lab for k, lab in enumerate(labs)})
    assert shared(rich[:600], rich[599:]) == 1


def test_copies_are_traced_to_their_sites_among_many(tmp_path):
    table = cohort(900, sites=12)
    copies = table.filter(site="h007").with_columns(site=pl.lit("x1"))
    others = cohort(90, seed=1).with_columns(site=pl.col("site").str.replace("h", "x"))
    sites = StayReader()(export := write(tmp_path / "all.csv", pl.concat([table, copies, others])))
    one, other, pairs = max(shared_units(sites[:12], sites[12:]), key=lambda found: len(found[2]))
    assert (one.name, other.name, len(pairs)) == ("h007", "x1", len(copies))
    np.testing.assert_array_equal(one.data.values[pairs[:, 0]], other.data.values[pairs[:, 1]])
    with pytest.raises(InputError, match=r"patient\(s\) of the external site .*#x1 "):
        secondsite.train_regression(export, tmp_path / "run", external=f"{export}#x*")
    with keep_notices(quietly=True):
        note_overlap(sites)
        assert any(said.startswith("h007 and x1 share") for said in kept_notices())
