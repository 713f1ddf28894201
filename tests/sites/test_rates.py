"""A rate runs until it is changed, in every layout, and a model remembers which are rates."""

import re
import tomllib
from dataclasses import replace
from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
from builders import NAN, make_stays, read_site, write
from numpy.testing import assert_allclose, assert_array_equal

from secondsite import InputError, describe_site, inspect
from secondsite.learners.variables import MIN_DOSE_DRIFT, updated_variables
from secondsite.sites.records import shards
from secondsite.sites.records.dictionary import DOSE, EITHER, RATE
from secondsite.sites.records.levels import Level
from secondsite.sites.records.reader import StayReader
from secondsite.sites.records.units import declared_conversion

HOURS, START = 12, datetime(2024, 3, 1)


def rate(site, name="drug", reader=None):
    stays = (reader or StayReader())(site)[0].data
    assert name in stays.treatments
    return np.nan_to_num(stays.column(stays.columns([name])[0]))


def wide(values, name="drug"):
    return pl.DataFrame({"id": "a", "time": range(1, len(values) + 1), "HR": 80, name: values})


def chartings(stays=40):
    """Rates at random quarters of an hour, a fifth of which are 0."""
    rng = np.random.default_rng(0)
    return [
        (f"s{stay:02}", quarter / 4, float(rng.integers(5)) * 1.5)
        for stay in range(stays)
        for quarter in np.sort(rng.choice(4 * HOURS, rng.integers(1, 7), replace=False))
    ]


def literally(rows, lasts):
    """At each hour, the last value charted by then, unless its step is too long ago."""
    found = []
    for stay in sorted({row[0] for row in rows}):
        for hour in range(HOURS + 1):
            past = [(t, value) for s, t, value in rows if s == stay and t <= hour]
            found.append(max(past)[1] if past and hour - np.ceil(max(past)[0]) <= lasts else 0)
    return found


@pytest.mark.parametrize("lasts", ["until changed", "3h"])
@pytest.mark.parametrize("layout", ["wide", "long", "shards", "linked", "meds"])
def test_each_step_has_the_rate_in_force_at_its_end(layout, lasts, tmp_path, monkeypatch):
    rows, settings = chartings(), {"rates": {"drug": lasts}, "length": HOURS}
    table = pl.DataFrame(rows, ["id", "time", "drug"], orient="row")
    data = table.with_columns(pl.col("drug").cast(str).replace("0.0", "Off"))
    if layout in ("long", "shards"):
        data = data.select("id", "time", variable=pl.lit("drug"), value="drug")
    if layout == "shards":
        monkeypatch.setenv("SECONDSITE_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(shards, "LARGE_CELLS", 100)
        monkeypatch.setattr(shards, "SHARD_CELLS", 300)
        data = write(tmp_path / "events.csv", data)
    if layout == "linked":
        settings["stays"] = {"file": table.select("id").unique()}
        settings["measurements"], data = [{"file": data, "key": "id", "time": "time"}], tmp_path
    if layout == "meds":
        events = [(stay, hour, "drug", value, None) for stay, hour, value in rows]
        data = meds(tmp_path, events, HOURS)
    expected = literally(rows, 3 if lasts == "3h" else np.inf)
    assert_array_equal(rate(describe_site(data, **settings)), expected)


def meds(folder, events, end):
    columns = ["subject_id", "time", "code", "numeric_value", "unit"]
    rows = [(stay, START + timedelta(hours=hour), *rest) for stay, hour, *rest in events]
    (folder / "data").mkdir()
    (frame := pl.DataFrame(rows, columns, orient="row")).write_parquet(folder / "data/0.parquet")
    labels = frame.select("subject_id").unique()
    labels.with_columns(
        prediction_time=START + timedelta(hours=end), boolean_value=True
    ).write_parquet(folder / "labels.parquet")
    return folder


def test_in_meds_an_end_stops_a_rate_that_may_have_started_before_the_window(tmp_path):
    start, end, vent = "INFUSION_START//7", "INFUSION_END//7", "PROCEDURE//START//9"
    events = [(-9, start, 0.1), (1.5, end, 40), (1.5, start, 0.2), (2.5, start, 0.3)]
    events += [(2.6, end, 9), (4.5, end, 7), (-2, vent, None), (3, "PROCEDURE//END//9", None)]
    units = {start: "mcg/kg/min", end: "mg"}
    folder = meds(tmp_path, [("a", *event, units.get(event[1])) for event in events], 6)
    site = describe_site(folder, treatments=[start, f"{vent} (seen)"], length=6)
    assert_allclose(rate(site, start), [0.1, 0.1, 0.2, 0.3, 0.3, 0, 0])
    assert_array_equal(rate(site, f"{vent} (seen)"), [1, 1, 1, 0, 0, 0, 0])


def test_between_visits_a_rate_lasts_for_a_time_and_not_for_a_number_of_visits():
    rows = wide([20, None, None, None, 40, None]).with_columns(time=pl.Series([0, 1, 2, 9, 10, 20]))
    settings = {"step": "visit", "time_unit": "months"}
    assert_array_equal(rate(describe_site(rows, rates="drug", **settings)), [20] * 4 + [40] * 2)
    limited = describe_site(rows, rates={"drug": "6mo"}, **settings)
    assert_array_equal(rate(limited), [20, 20, 20, 0, 40, 0])


def test_a_setting_in_words_runs_on_too():
    site = describe_site(wide(["simv", None, "cpap", None, None], "mode"), rates={"mode": "1h"})
    levels = [Level("mode", "simv"), Level("mode", "cpap")]
    found = read_site(site).data.aligned(levels, np.arange(5))
    assert_array_equal(found.T, [[1, 1, 0, 0, NAN], [0, 0, 1, 1, NAN]])


def pumps(folder, rows, columns, length=HOURS, rates="drug", units=None, **table):
    frame = pl.DataFrame(rows, ["id", "time", *columns], orient="row")
    stays = frame.select("id").unique().with_columns(kg=50)
    table = {"file": frame, "key": "id", "time": "time", "variables": "drug"} | table
    settings = {"rates": rates, "length": length, "units": units or {}}
    return describe_site(folder, stays={"file": stays}, measurements=[table], **settings)


def test_a_rate_with_an_end_runs_until_then_however_long_that_is(tmp_path):
    rng = np.random.default_rng(0)
    rows = [(s, t - 3, t - 3 + rng.integers(40) / 4, v + 1) for s, t, v in chartings()]
    expected = [
        max((v for s, start, end, v in rows if s == stay and start <= hour < end), default=0)
        for stay in sorted({row[0] for row in rows})
        for hour in range(HOURS + 1)
    ]
    site = pumps(tmp_path, rows, ["until", "drug"], rates={"drug": "2h"}, end="until")
    assert_array_equal(rate(site), expected)


def test_a_blank_end_leaves_a_rate_running_and_a_wrong_one_is_refused(tmp_path):
    rows, columns = [("a", -5, None, 9), ("a", 1, "2", 3), ("a", 3, None, 4)], ["until", "drug"]
    assert_array_equal(rate(pumps(tmp_path, rows, columns, 5, end="until")), [9, 3, 0, 4, 4, 4])
    with pytest.raises(InputError, match="until is 'soon'"):
        rate(pumps(tmp_path, [*rows, ("a", 4, "soon", 1)], columns, end="until"))
    with pytest.raises(InputError, match="drug comes from a table with an end"):
        rate(pumps(tmp_path, rows, columns, rates=(), end="until"))


def test_an_end_makes_no_visit_of_its_own(tmp_path):
    rows = [("a", 0, 3, 5), ("a", 1, 2, 7), ("a", 2.5, 2.6, 1), ("a", 9, 9, 4)]
    site = pumps(tmp_path, rows, ["until", "drug"], None, end="until")
    assert_array_equal(rate(site, reader=StayReader(step="visit")), [5, 7, 5, 0])


def test_a_marker_stops_a_rate_whatever_its_row_holds(tmp_path):
    rows = [("a", 0, 5, None), ("a", 2, 5, "D/C'd"), ("a", 3, 7, "New"), ("a", 5, None, "Stopped")]
    site = pumps(tmp_path, rows, ["drug", "note"], 6, stopped={"note": ["stopped", "D/C'd"]})
    assert_array_equal(rate(site), [5, 5, 0, 7, 7, 0, 0])


def test_rates_are_brought_to_one_unit_by_the_weight(tmp_path):
    rows = [
        ("a", 0, "x", 0.2, None),
        ("a", 1, "y", 8, 80),
        ("a", 2, "y", 8, 0),
        ("a", 3, "z", 15, None),
    ]
    items = {"drug": {"mcg/kg/min": "x", "mcg/min": "y", "32 mcg/hr": "z"}}
    long = {"item": "item", "value": "value", "variables": items}
    columns = ["item", "value", "weighed"]
    site = pumps(tmp_path, rows, columns, 3, weight=["weighed", "kg"], **long)
    assert_allclose(rate(site), [0.2, 8 / 80, 8 / 50, 15 * 32 / 60 / 50])
    with pytest.raises(InputError, match="drug needs each patient's weight"):
        rate(pumps(tmp_path, rows, columns, **long))
    with pytest.raises(InputError, match="has no column 'mass'"):
        rate(pumps(tmp_path, rows, columns, weight="mass", **long))


def test_a_rate_in_a_unit_that_needs_a_weight_is_not_taken_as_it_stands():
    rows = wide([0.1, 8]).with_columns(drug_unit=pl.Series(["mcg/kg/min", "mcg/min"]))
    with pytest.raises(InputError, match="of drug cannot be converted to mcg/kg/min"):
        rate(describe_site(rows, treatments="drug", units={"drug": "mcg/kg/min"}))


def test_units_of_rates_convert_only_within_their_kind():
    factors = {"mg/h to mcg/min": 1000 / 60, "Uhr to units/min": 1 / 60, "µg/min/kg to mcgkgmin": 1}
    for change, factor in factors.items():
        assert declared_conversion("drug", change).factor == pytest.approx(factor)
    for change in ("mL/h to mcg/min", "mcg/min to mcg/kg/min", "mg to mg/h"):
        with pytest.raises(ValueError, match="no conversion"):
            declared_conversion("drug", change)


@pytest.mark.parametrize("others", [{}, {"rates": {"O2 flow": "4h"}, "amounts": ["urine"]}])
def test_each_answer_to_the_question_can_be_pasted_as_it_stands(others):
    rows = wide([5, None, 2, None]).with_columns(pl.lit(3).alias("O2 flow"), urine=9)
    with pytest.raises(InputError, match="drug has steps with no value") as asked:
        rate(describe_site(rows, treatments="drug", **others))
    lines = re.findall(r"^  (\w+ = .*)\n  describe_site\(\.\.\., (.*)\)$", str(asked.value), re.M)
    for (line, argument), expected in zip(lines, ([5, 5, 2, 2], [5, 0, 2, 0]), strict=True):
        answer = tomllib.loads(line)
        assert answer == eval(f"dict({argument})")
        assert all(set(others.get(key, ())) < set(names) for key, names in answer.items())
        assert_array_equal(
            rate(describe_site(rows, treatments="drug", **others | answer)), expected
        )


@pytest.mark.parametrize(
    ("name", "values", "unit", "given", "expected"),
    [
        ("drug", [5, 0, 2], None, EITHER, [5, 0, 2]),
        ("drug", [None, 5, 0, None], None, EITHER, [0, 5, 0, 0]),
        ("drug", [1, None, 1], None, DOSE, [1, 0, 1]),
        ("drug", [5, None], "mg", DOSE, [5, 0]),
        ("saline_bolus", [5, None], None, DOSE, [5, 0]),
        ("drug", [5, None], "mcg/kg/min", RATE, [5, 5]),
        ("Norepinephrine (mcg/min)", [5, None], None, RATE, [5, 5]),
        ("insulin_rate", [1, None], None, RATE, [1, 1]),
    ],
)
def test_plain_data_gets_no_question(name, values, unit, given, expected):
    site = describe_site(wide(values, name), treatments=name, units={name: unit} if unit else {})
    assert_array_equal(rate(site, name), expected)
    assert [e.given for e in read_site(site).dictionary if e.variable == name] == [given]


def test_a_rate_that_is_never_stopped_gets_a_notice():
    rows = wide([5] + [None] * 30)
    for lasts, noted in (("until changed", True), ("12h", False)):
        (notices,) = inspect(describe_site(rows, rates={"drug": lasts})).notices.values()
        assert any('rates = { drug = "12h" }' in notice for notice in notices) == noted


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rates": "drug", "amounts": "DRUG"}, "under both rates and amounts"),
        ({"rates": {"drug": 4}}, "give the time of drug a unit"),
        ({"rates": {"drug": "0h"}}, "greater than 0"),
        ({"rates": "drugs"}, "Did you mean 'drug'"),
        ({"rates": "drug", "ignore": "time"}, "no use for rates"),
    ],
)
def test_settings_that_cannot_apply_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        rate(describe_site(wide([5]), **settings))


def test_a_later_site_is_read_as_the_first_and_may_not_say_the_opposite():
    rows = wide([5, None, None])

    def after(first, **settings):
        (reader := StayReader())(first)
        return rate(describe_site(rows, **settings), reader=reader)

    rates = describe_site(wide([5], "pump"), rates={"pump": "1h"}, rename={"pump": "drug"})
    assert_array_equal(after(rates), [5, 5, 0])
    assert_array_equal(after(rates, rates="drug"), [5, 5, 5])
    with pytest.raises(InputError, match=r"lists drug under amounts, but .* is a rate"):
        after(rates, amounts="drug")
    doses = describe_site(rows, treatments="drug", amounts="drug")
    assert_array_equal(after(doses, treatments="drug"), [5, 0, 0])
    with pytest.raises(InputError, match=r"lists drug under rates, but .* was no rate"):
        after(doses, rates="drug")
    complete = describe_site(wide([5, 0]), treatments="drug")
    assert_array_equal(after(complete, rates="drug"), [5, 5, 5])
    with pytest.raises(InputError, match="drug has steps with no value"):
        after(complete)


def test_a_model_that_does_not_say_how_a_treatment_is_given_reads_blanks_as_none():
    site = describe_site(wide([5, None]), treatments="drug", units={"drug": "mg/h"})
    entries = [replace(entry, given="") for entry in read_site(site).dictionary]
    for dictionary in (entries, ()):
        reader = StayReader(known=["HR", "drug"], dictionary=dictionary)
        assert_array_equal(rate(site, reader=reader), [5, 0])


@pytest.mark.parametrize(("stopping", "stops"), [(0, 5 / 100), (1, 5 / 100), (20, 20 / 100)])
def test_how_often_a_rate_is_stopped_rests_on_several_patients(stopping, stops):
    """Each of 100 patients has it for one step or two, and the last has a great change."""
    first = np.linspace(1, 3, 100)
    second = np.r_[np.zeros(stopping), first[stopping:-1], 900]
    stays = make_stays(*np.c_[first, second], variables=["drug"], treatments=["drug"])
    (drug,) = updated_variables((), replace(stays, rates=frozenset({"drug"})), "ward")
    assert (drug.stops, drug.drift) == (pytest.approx(stops), MIN_DOSE_DRIFT)
