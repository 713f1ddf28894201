"""A column that gives away the label or the follow-up is refused, and an honest one is not."""

import re
import tomllib

import numpy as np
import polars as pl
import pytest
from builders import cohort, read_site, records

import secondsite
from secondsite import InputError, describe_site
from secondsite.notices import keep_notices, kept_notices
from secondsite.sites.records.giveaways import label_signs
from secondsite.sites.records.leaks import check_leaks, find_leaks
from secondsite.sites.records.reader import StayReader

N, RNG = 900, np.random.default_rng(0)
ROWS = cohort(N, sites=1).drop("site")
DIED, DRAW = ROWS["label"].to_numpy() == 1, RNG.random(N)


def refused(*sources):
    reader = StayReader()
    found = find_leaks([site for source in sources for site in reader(source)])
    return {leak.column: leak.of for leak in found.values() if leak.sign.firm}


def either(mask, some, others):
    return pl.Series(np.where(mask, RNG.choice(some, N), RNG.choice(others, N)).tolist())


DISCHARGE = either(DIED, ["died in ICU", "died on ward"], ["home", "rehab"])
OF_THE_LABEL = {
    "levels together": DISCHARGE,
    "codes in no order": either(DIED, [2, 5], [1, 3, 6]),
    "a copy with errors": pl.Series(DIED ^ (DRAW < 0.02)).cast(int),
    "a copy with blanks": pl.Series(np.where(DRAW < 0.6, np.nan, DIED), nan_to_null=True),
    "a cause of death": either(DIED, ["heart", "lung", "other"], [None]),
    "filled for half the dead": pl.Series(np.where(DIED & (DRAW < 0.5), DRAW, np.nan)),
    "filled for survivors": pl.Series(np.where(DIED, np.nan, DRAW), nan_to_null=True),
    "certain for some": either(DIED & (DRAW < 0.6), ["morgue"], ["home", "rehab", "hospice"]),
    "the number that defines it": pl.Series(37 + np.where(DIED, -9, 4) * DRAW),
}


@pytest.mark.parametrize("column", OF_THE_LABEL.values(), ids=OF_THE_LABEL)
@pytest.mark.parametrize("sites", [1, 50])
def test_a_column_that_gives_the_label_away_is_found_over_all_sites(column, sites):
    rows = ROWS.with_columns(x=column, site=pl.int_range(N) % sites)
    assert refused(rows) == {"x": "the label"}


def test_a_leak_at_one_large_site_is_found():
    rows = ROWS.with_columns(site=pl.int_range(N) % 3)
    x = pl.when(site=0).then("label").otherwise(pl.Series(DRAW < 0.5).cast(int))
    assert refused(rows.with_columns(x=x)) == {"x": "the label at 0"}


def test_both_ways_out_can_be_pasted_from_the_refusal():
    rows = ROWS.with_columns(discharge=DISCHARGE, again="label")
    with pytest.raises(InputError, match="copy gives away the label") as error:
        secondsite.Regression().fit(describe_site(rows, rename={"again": "copy"}))
    assert (
        f"died in icu, died on ward in {DIED.sum()} of {DIED.sum()} patients with the event, and "
        f"in 0 of {(~DIED).sum()} without"
    ) in str(error.value).lower()
    for way, used in (("ignore", False), ("predictors", True)):
        pasted = tomllib.loads(re.search(rf"{way} = \[.*?\]", str(error.value))[0])
        pasted["rename"] = {"again": "copy"} if used else {}
        model = secondsite.Regression().fit(describe_site(rows, **pasted))
        assert any("may give away" in said for said in model.notices_) == used
        assert ("copy" in read_site(describe_site(rows, **pasted)).data.variables) == used


def test_a_column_must_be_listed_at_every_site_that_has_it():
    north, south = ROWS.with_columns(x="label").iter_slices(N // 2)
    sites = [describe_site(north, predictors=["age", "x"], name="north"), south]
    with pytest.raises(InputError, match="x gives away"):
        secondsite.crossvalidate("regression", sites)


def test_inspect_only_says_so_and_arrays_are_taken_as_they_are():
    rows = ROWS.with_columns(x="label")
    (said,) = secondsite.inspect(rows).notices.values()
    assert any("would be refused. x gives away the label" in text for text in said)
    table = rows.select("age", "x").to_numpy()
    assert secondsite.Regression().fit(table, DIED).score(table, DIED) == 1


def test_too_few_patients_for_a_refusal_get_a_notice_with_no_figure():
    rows = pl.DataFrame({"x": [0, 1] * 12, "label": [0, 1] * 12})
    with keep_notices(quietly=True):
        check_leaks(StayReader()(rows), refuse=True)
        (said,) = [text for text in kept_notices() if "x may give away" in text]
    assert not re.search(r"\d", said)


def test_a_level_that_is_only_nearly_certain_gets_a_notice():
    counts = {(1, 1): 75, (1, 0): 4, (0, 1): 66, (0, 0): 1461}
    values, truth = np.repeat([*counts], [*counts.values()], axis=0).T * 1.0
    (sign,) = label_signs(values, (), truth, np.arange(len(truth)), ("", "", ""))
    assert not sign.firm


@pytest.mark.parametrize(("size", "share"), [(30, 0.4), (200, 0.5), (400, 0.04), (3000, 0.3)])
def test_neither_a_strong_predictor_nor_chance_is_refused(size, share):
    rng = np.random.default_rng(size)
    for _ in range(25):
        truth = rng.random(size) < share
        marker = rng.normal(size=size) + 2.33 * truth  # an AUROC of 0.95
        test = rng.random(size) < np.where(truth, 0.85, 0.1)
        rules_out = rng.random(size) < np.where(truth, 1, 0.5)
        for values in (marker, marker.round(), test, rules_out, rng.integers(30, size=size)):
            signs = label_signs(values * 1.0, (), truth * 1.0, np.arange(size), ("", "", ""))
            assert not any(sign.firm for sign in signs)


AGE, ENTRY = RNG.uniform(40, 85, N), RNG.uniform(0, 1500, N)
TO_DEATH = np.ceil(RNG.exponential(1500, N) * np.exp(-(AGE - 60) / 8))
TO_RELAPSE, POSSIBLE = np.ceil(RNG.exponential(2500, N)), np.ceil(1830 - ENTRY)
DAYS, DEAD = np.minimum(TO_DEATH, POSSIBLE), TO_DEATH <= POSSIBLE
FOLLOWED = pl.DataFrame({"age": np.floor(AGE), "follow_up": DAYS, "label": DEAD.astype(int)})
OF_THE_FOLLOW_UP = {
    "months": (DAYS / 30.44).round(),
    "whole years": DAYS // 365,
    "a logarithm": -np.log(DAYS),
    "bands": np.array(["short", "middling", "long"])[np.digitize(DAYS, [100, 500])],
    "age at the end": np.floor(AGE + DAYS / 365.25),
    "time to relapse": np.minimum(DAYS, TO_RELAPSE / 4) / 7,
    "days to death": np.where(DEAD, DAYS, np.nan),
    "vital status": np.where(DEAD, "dead", "alive"),
    "relapse or death": np.where(DEAD | (TO_RELAPSE < DAYS), "yes", "no"),
}


def followed(**columns):
    return describe_site(FOLLOWED.with_columns(**columns), time_unit="days", horizon=180)


@pytest.mark.parametrize("column", OF_THE_FOLLOW_UP.values(), ids=OF_THE_FOLLOW_UP)
def test_a_column_that_gives_the_follow_up_away_is_found(column):
    assert list(refused(followed(x=pl.Series(column)))) == ["x"]


def test_the_date_of_entry_is_honest_although_it_decides_who_is_censored_when():
    year = pl.Series(2015 + ENTRY // 365)
    assert not refused(followed(entry=ENTRY, year=year, possible=POSSIBLE, born=year - AGE // 1))


def test_stays_are_judged_by_step_and_by_stay_up_to_the_prediction_time(hospitals):
    rows = records(hospitals[0])
    ever, onset = (
        pl.col("label").max().over("id"),
        pl.col("time").filter(pl.col("label") == 1).min().over("id"),
    )
    planted = {
        "now": pl.col("label"),
        "ever": ever,
        "culture": pl.when(label=1).then(1),
        "stay": onset.fill_null(pl.col("time").max().over("id")) / 24,
    }
    assert not refused(rows)
    assert refused(rows.with_columns(**planted)).keys() == planted.keys()
    late = rows.with_columns(label=ever, x=ever * (pl.col("time") > 5))
    outcomes = late.select("id", "label").unique()
    for at, leaks in ((5, []), (8, ["x"])):
        assert list(refused(describe_site(late.drop("label"), outcomes=outcomes, at=at))) == leaks


def test_the_time_that_is_left_is_found_in_visits():
    visits = FOLLOWED.with_row_index("id").join(pl.DataFrame({"time": [0, 90, 400]}), how="cross")
    visits = visits.filter(pl.col("time") < pl.col("follow_up"))
    left = (pl.col("follow_up") - pl.col("time")) / 7
    for rows, leaks in ((visits, []), (visits.with_columns(x=left), ["x"])):
        site = describe_site(rows, time_unit="days", horizon=180, step="visit")
        assert list(refused(site)) == leaks
