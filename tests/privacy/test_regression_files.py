"""Try to read a planted patient back from a regression's file, as anyone who has it could."""

import re
from itertools import combinations
from pathlib import Path

import lost
import numpy as np
import polars as pl
import pytest
from builders import cohort, read_site

import secondsite
from secondsite import InputError, describe_site, train_regression
from secondsite.storage.model_file import read_model_file

pytestmark = pytest.mark.usefixtures("undrawn")
AGE = 83.25  # of the planted patients; everyone else's is a whole number
FIRST = pl.int_range(pl.len()) == 0
STORED = Path(__file__).parents[1] / "release" / "version1-rare-terms"


def planted(patients=500, seed=0, group=1, **columns):
    """A cohort whose first few patients have the planted age, and are in the training part."""
    rows, marked = cohort(patients, seed=seed).drop("site"), pl.int_range(pl.len()) < group
    part = pl.int_range(pl.len()) % 10
    split = pl.when(marked | (part < 7)).then(pl.lit("train")).when(part < 8).then(pl.lit("tune"))
    return rows.with_columns(
        age=pl.when(marked).then(AGE).otherwise("age"), split=split.otherwise(pl.lit("test"))
    ).with_columns(**columns)


def fit(site, folder, **options):
    return train_regression(site, folder, resamples=0, force=True, **options)


def terms(run):
    return [term["term"] for term in run.metrics["coefficients"]]


def ages_read_back(precision, details):
    """Multiply the sums by each column, each difference of two, and each two less a third. Where
    only some patients have such a combination, the result is their mean row."""
    at = 1
    for one in details["inputs"]:
        if one["feature"]["variable"] == "age":
            break
        at += len(one["scales"]) + one["flags_missing"]
    scales = [1.0]
    for other in details["inputs"]:
        scales += other["scales"] + [0.5] * other["flags_missing"]
    each = list((precision[[0, at]][:, : len(scales)] * scales).T)
    tried = each + [a - b for a, b in combinations(each, 2)]
    tried += [a + b - c for a, b in combinations(each, 2) for c in each]
    tried += list(-np.diff(precision[[0, at]][:, len(scales) :], 2).T)
    return np.array([one["centre"] + x / w * one["scales"][0] for w, x in tried if abs(w) > 1e-9])


def gives_the_age_away(model, before=None):
    file = read_model_file(model)
    if "precision" not in file.tensors:
        return False
    sums = file.tensors["precision"]
    if before:
        sums = sums - read_model_file(before).tensors["precision"]
    else:
        sums = sums - np.diag(np.r_[0.01, np.ones(len(sums) - 1)])
    return bool(np.isclose(ages_read_back(sums, file.details), AGE, rtol=0, atol=1e-6).any())


def flag(seed, share=0.3, patients=500):
    return pl.lit(pl.Series(np.random.default_rng(seed).random(patients) < share))


def few(count):
    return pl.int_range(pl.len()) < count


LONE = {
    "a missing value": {"pressure": pl.when(~FIRST).then("pressure")},
    "a missing category": {"stage": pl.when(~FIRST).then("stage")},
    "a flag": {"rare": FIRST.cast(int)},
    "two flags that differ": {"x": (flag(1) | FIRST).cast(int), "y": (flag(1) & ~FIRST).cast(int)},
    "a flag that is the sum of two but once": {
        "x": (flag(1) & ~FIRST).cast(int),
        "y": (flag(2) & ~flag(1) & ~FIRST).cast(int),
        "z": (flag(1) | flag(2) | FIRST).cast(int),
    },
    "two missing values that go together": {
        "marker": pl.when(~FIRST).then("marker"),
        "other": pl.when(FIRST | pl.col("marker").is_not_null()).then(pl.int_range(pl.len()) % 3),
    },
    "a dose": {"dose": FIRST * 37.5},
    "two numbers that differ": {
        "x": pl.int_range(pl.len()) % 5,
        "y": pl.when(FIRST).then(1).otherwise(pl.int_range(pl.len()) % 5),
    },
}


@pytest.mark.parametrize("case", LONE)
def test_what_one_patient_alone_has_gets_no_term(case, tmp_path):
    rows = planted(**LONE[case])
    run = fit(rows, tmp_path / "run")
    assert not gives_the_age_away(run.model)
    assert "precision" in read_model_file(run.model).tensors
    # No coefficient tells that patient's outcome: the other outcome hardly changes their risk.
    other = fit(rows.with_columns(label=pl.col("label") ^ FIRST.cast(int)), tmp_path / "other")
    risks = [secondsite.predict(r.model, rows[:1]).predictions["risk"][0] for r in (run, other)]
    assert abs(np.diff(np.log(risks) - np.log1p(-np.array(risks)))[0]) < 0.6


@pytest.mark.parametrize(
    ("count", "settings", "kept"), [(4, {}, False), (5, {}, True), (9, {"min_patients": 10}, False)]
)
def test_the_limit_is_five_patients_or_the_site_s_own(count, settings, kept, tmp_path):
    columns = {"rare": few(count).cast(int), "pressure": pl.when(~few(count)).then("pressure")}
    columns["stage"] = pl.when(few(count)).then(pl.lit("qzxjvkwy")).otherwise("stage")
    for name, column in columns.items():
        run = fit(describe_site(planted(group=count, **{name: column}), **settings), tmp_path)
        assert len(read_model_file(run.model).tensors["parameters"]) == 14 + kept
        assert kept or not gives_the_age_away(run.model)
        assert kept or b"qzxjvkwy" not in run.model.read_bytes()


def test_a_site_cannot_lower_the_limit():
    with pytest.raises(InputError, match=r"min_patients.*greater than or equal to 5"):
        describe_site(planted(), min_patients=4)


def test_a_patient_s_many_rows_count_once(tmp_path):
    rows = planted(rare=FIRST.cast(int), patient=pl.int_range(pl.len()))
    run = fit(pl.concat([rows, *[rows[:1]] * 9]), tmp_path)
    assert "rare" not in terms(run)


def test_two_common_groups_that_share_one_patient_do_not_give_that_patient_s_risk(tmp_path):
    rows = planted(x=(flag(1) | FIRST).cast(int), y=(flag(2) & ~flag(1) | FIRST).cast(int))
    run = fit(rows, tmp_path)
    risk = secondsite.predict(run.model, rows[:1]).predictions["risk"][0]
    sums = read_model_file(run.model).tensors["precision"]
    weight = sums[terms(run).index("x"), terms(run).index("y")] / 4
    assert 4 * weight == round(4 * risk * (1 - risk), 2)


def test_sums_that_hold_one_patient_s_measurement_are_not_stored(tmp_path):
    measured = pl.when(flag(2) & ~flag(1) | FIRST).then(pl.int_range(pl.len()) % 50 + 0.5)
    run = fit(planted(x=(flag(1) | FIRST).cast(int), test=measured), tmp_path)
    assert {"x", "test", "test missing"} <= set(terms(run))
    assert set(read_model_file(run.model).tensors) == {"parameters", "covariance"}


@pytest.mark.parametrize("seed", range(3))
def test_the_threshold_is_not_halfway_between_two_patients_risks(seed, tmp_path):
    run = fit(rows := planted(seed=seed), tmp_path)
    risks = secondsite.predict(run.model, rows).predictions["risk"].to_numpy()
    assert run.metrics["threshold"] != 0.5
    assert np.abs((risks + risks[:, None]) / 2 - run.metrics["threshold"]).min() > 1e-12


@pytest.mark.parametrize("seed", range(4))
def test_a_dose_that_a_dozen_patients_have_keeps_its_term(seed, tmp_path):
    doses = np.r_[np.random.default_rng(seed).lognormal(1, 1, 12), np.zeros(488)]
    assert "dose" in terms(fit(planted(group=12, dose=pl.lit(pl.Series(doses))), tmp_path))


def test_the_few_who_have_the_event_are_not_described(tmp_path):
    run = fit(planted(group=2, label=few(2).cast(int)), tmp_path)
    assert terms(run) == ["Intercept"]
    assert "information" not in read_model_file(run.model).tensors
    assert any("placeholder" in said for said in run.metrics["notices"])


def test_a_test_that_few_patients_had_leaves_no_value(tmp_path):
    run = fit(planted(group=3, test=pl.when(few(3)).then(7351 + pl.int_range(pl.len()))), tmp_path)
    assert "test" not in run.metrics["settings"]["inputs"]
    assert b"735" not in str(read_model_file(run.model).details["inputs"]).encode()


def test_a_tiny_site_has_no_count_and_no_hash_in_the_file(tmp_path):
    tiny = planted(1, seed=1)
    run = fit({"large": planted(), "tiny": tiny, "other": planted(seed=2)}, tmp_path)
    assert read_site(tiny).digest.encode() not in run.model.read_bytes()
    assert read_site(tiny).digest not in run.metrics["data_hashes"]
    assert b'patients\\": 1,' not in run.model.read_bytes()


@pytest.mark.parametrize("case", ["a missing value", "a flag"])
def test_a_site_that_is_added_does_not_show_in_the_difference_of_two_files(case, tmp_path):
    usual = {"pressure": pl.when(~flag(1, 0.1)).then("pressure"), "rare": flag(2).cast(int)}
    first = fit({"north": planted(seed=1, group=0, **usual)}, tmp_path / "first")
    rows = planted(**usual | {"pressure": pl.col("pressure")} | LONE[case])
    second = fit({"south": rows}, tmp_path / "second", from_model=first.model)
    assert not gives_the_age_away(second.model, first.model)
    added = second.metrics["settings"]["training_patients"] - 400
    assert added == 399
    assert any("single them out" in said for said in second.metrics["notices"])


def followed(seed, longest):
    rows = lost.patients(1500, seed)[0].drop("site").with_columns(split=pl.lit("train"))
    rows = rows.with_columns(id=pl.int_range(pl.len()), follow_up=pl.col("follow_up").clip(0, 500))
    if not longest:
        return rows
    changes = {"age": AGE, "follow_up": 4000.0, "split": pl.lit("train")}
    rows = rows.with_columns(**{k: pl.when(FIRST).then(v).otherwise(k) for k, v in changes.items()})
    return rows.with_columns(
        split=pl.when(FIRST | (pl.col("id") < 1400)).then("split").otherwise(pl.lit("tune"))
    )


def age_in_the_last_period(sums, details):
    (age,) = (one for one in details["inputs"] if one["feature"]["variable"] == "age")
    steps = sums[:2, 5:]
    return age["centre"] + age["scales"][0] * steps[1, steps[0] > 0] / steps[0, steps[0] > 0]


def test_the_sums_of_a_period_are_not_those_of_the_longest_follow_up(tmp_path):
    file = read_model_file(fit(lost.site(followed(0, True)), tmp_path).model)
    assert np.abs(age_in_the_last_period(file.tensors["precision"], file.details) - AGE).min() > 5
    with pytest.raises(InputError, match="about 5.. days at most"):  # noqa: RUF043
        secondsite.predict(tmp_path, followed(0, False), horizon="3000d")


def test_nor_are_they_at_a_site_that_is_added(tmp_path):
    rows = lost.patients(4000, 1)[0].drop("site")
    first = fit(lost.site(rows, name="north"), tmp_path / "first")
    later = fit(
        lost.site(followed(2, True), name="south"), tmp_path / "later", from_model=first.model
    )
    before, after = (read_model_file(run.model) for run in (first, later))
    added = after.tensors["precision"] - before.tensors["precision"]
    assert np.abs(age_in_the_last_period(added, after.details) - AGE).min() > 5


def test_one_competing_event_gets_no_hazard(tmp_path):
    rows = followed(0, True).with_columns(label=pl.when(FIRST).then(2).otherwise("label"))
    assert len(fit(lost.site(rows), tmp_path).metrics["hazards"]) == 1


def test_the_report_names_no_category_that_table_1_hides(tmp_path):
    columns = {"stage": pl.when(few(7)).then(pl.lit("qzxjvkwy")).otherwise("stage")}
    rows = planted(**columns, rare=pl.int_range(pl.len()).is_between(20, 26).cast(int))
    run = fit(rows, tmp_path / "run")
    shared = [
        run.report,
        tmp_path / "run" / "metrics.json",
        *(tmp_path / "run" / "tables").iterdir(),
    ]
    assert not [path.name for path in shared if b"qzxjvkwy" in path.read_bytes()]
    assert run.metrics["coefficients"][terms(run).index("rare")]["standard_error"] is None
    whole = fit(describe_site(rows, min_cell_count=1), tmp_path / "whole")
    assert "stage=qzxjvkwy" in terms(whole)
    assert all(term["standard_error"] for term in whole.metrics["coefficients"])


def test_an_old_file_keeps_its_risks_and_what_is_written_from_it_keeps_the_rule(tmp_path):
    model, site = (STORED / name for name in ("regression.safetensors", "cohort.csv"))
    assert gives_the_age_away(model)
    before = secondsite.predict(model, site).predictions["risk"]
    np.testing.assert_allclose(
        before[:50], pl.read_csv(STORED / "regression.csv")["risk"], rtol=1e-6
    )

    run = secondsite.recalibrate(
        model,
        cohort(600, seed=3).drop("site").with_columns(x=flag(3, patients=600).cast(int), common=0),
        tmp_path / "moved",
        resamples=0,
    )
    assert set(read_model_file(run.model).tensors) == {"parameters", "covariance"}
    assert {"x", "common", "marker missing", "stage=iii"} <= set(terms(run))
    assert not {"rare", "y", "pressure missing", "test", "test missing"} & set(terms(run))
    assert b"7351" not in str(read_model_file(run.model).details["variables"]).encode()
    after = secondsite.predict(run.model, site).predictions["risk"]
    assert np.corrcoef(before[2:], after[2:])[0, 1] > 0.995
    assert b'"rare"' not in secondsite.export(model, tmp_path / "model.onnx").path.read_bytes()

    with pytest.raises(InputError, match=r"without the sums.*0\.2\.0"):
        fit({"south": planted(seed=5)}, tmp_path / "next", from_model=model)
    again = fit(site, tmp_path / "again", from_model=model)
    assert not gives_the_age_away(again.model)
    assert terms(again) == terms(fit(site, tmp_path / "afresh"))


@pytest.mark.parametrize("kind", ["regression", "trees", "twin"])
def test_no_report_names_a_category_of_seven_patients(kind, tmp_path):
    def site(seed, word):
        rare = pl.when(few(7)).then(pl.lit(word)).otherwise("stage")
        return planted(seed=seed, group=7, stage=rare)

    sites, more = (
        {"a": planted(), "b": site(1, "qzxjvkwy")},
        {"epochs": 1} if kind == "twin" else {},
    )
    train = getattr(secondsite, f"train_{kind}")
    run = train(sites, tmp_path, external={"c": site(2, "qzy")}, resamples=0, **more)
    shared = [run.report, tmp_path / "metrics.json", *(tmp_path / "tables").iterdir()]
    assert b"qzxjvkwy" in run.model.read_bytes()
    assert not [path.name for path in shared if re.search(b"qz[xy]\\b", path.read_bytes())]
