"""Patients who enter follow-up late, and are seen only if they have had no event by then."""

import lost
import numpy as np
import pandas as pd
import polars as pl
import pytest
from builders import read_site, write
from consortium import Consortium
from lifelines import CoxPHFitter, KaplanMeierFitter
from lost import HORIZON, entrants

import secondsite
from secondsite import InputError, describe_site
from secondsite.learners.censoring import label_weights
from secondsite.metrics.censored_measures import cloglog, concordances, slope_fit
from secondsite.metrics.censoring import NO_WEIGHTS, FollowUp, redistribute


def in_weeks(count):
    table = entrants(count)[0].with_columns((pl.col("follow_up", "entry") / 7).ceil() * 7)
    table = table.filter(pl.col("entry") < pl.col("follow_up"))
    return table, FollowUp.of(table["follow_up", "label", "entry"].to_numpy(), HORIZON)


def kaplan_meier(table, times):
    time, label, entry = table["follow_up", "label", "entry"].to_numpy().T
    return 1 - np.array(KaplanMeierFitter().fit(time, label, entry=entry).predict(times))


def test_the_observed_risk_is_that_of_lifelines_also_in_a_resample():
    table, follow_up = in_weeks(600)
    times = np.array([7, 100, HORIZON])
    assert follow_up.observed_by(times) == pytest.approx(kaplan_meier(table, times))
    old = table["age"].to_numpy() > 65
    assert follow_up.observed_in(old) == pytest.approx(kaplan_meier(table.filter(old), HORIZON))
    drawn = np.random.default_rng(0).integers(len(table), size=len(table))
    counts = np.bincount(drawn, minlength=len(table)).astype(np.uint8)[:, None]
    rows, status = follow_up.history
    events, total, _ = redistribute(rows.astype(np.uint32), status, counts, NO_WEIGHTS)
    assert events / total == pytest.approx(kaplan_meier(table[drawn], HORIZON))


def test_the_slope_is_that_of_lifelines():
    table, follow_up = in_weeks(400)
    risks = table["risk"].to_numpy()
    cut = {"time": follow_up.time, "event": follow_up.status == 1, "entry": follow_up.entry}
    frame = pd.DataFrame(cut | {"x": cloglog(risks)})
    theirs = CoxPHFitter().fit(frame, "time", "event", entry_col="entry").params_["x"]
    assert slope_fit(follow_up, risks)[0] == pytest.approx(theirs, abs=1e-4)


def test_a_pair_counts_only_if_both_are_at_risk_at_the_event():
    table, follow_up = in_weeks(300)
    time, entry, risk = follow_up.time, follow_up.entry, table["risk"].to_numpy()
    event = follow_up.status == 1
    outlasts = (time > time[:, None]) | ((time == time[:, None]) & ~event)
    pairs = event[:, None] & outlasts & (entry < time[:, None])
    agree = (np.sign(risk[:, None] - risk) + 1) / 2
    at_risk = ((entry < time[:, None]) & (time >= time[:, None])).sum(1)
    uno = pairs * ((1 - kaplan_meier(table, time - 0.5)) / at_risk)[:, None] ** 2
    found = concordances(follow_up, risk)
    assert found["harrell_c"][0] == pytest.approx(agree[pairs].mean())
    assert found["uno_c"][0] == pytest.approx(np.average(agree, weights=uno))


@pytest.mark.parametrize("competing", [False, True])
def test_true_risks_are_found_to_be_calibrated(competing, undrawn):
    table, truth = entrants(20_000, competing=competing)
    options = {"follow_up": "follow_up", "horizon": HORIZON, "competing": [2] * competing}
    found, blind = (
        secondsite.validate(table, entry=entry, resamples=0, **options).metrics["sites"]["all"]
        for entry in ("entry", None)
    )
    assert found["observed_risk"]["value"] == pytest.approx(truth, abs=0.012)
    for key, right in {"observed_expected": 1, "slope": 1, "intercept": 0}.items():
        assert found[key]["value"] == pytest.approx(right, abs=0.05)
    assert blind["observed_expected"]["value"] < 0.85


def test_the_weights_undo_an_entry_that_depends_on_the_patient():
    table = entrants(20_000, smokers_later=True)[0]
    data = read_site(lost.site(table.drop("risk"), columns={"entry": "entry"})).data
    weights, everybody = label_weights(data), lost.patients(20_000)
    for smoker in (0, 1):
        rows = table["smoker"].to_numpy() == smoker
        truth = everybody[1]()[everybody[0]["smoker"].to_numpy() == smoker].mean()
        assert np.average(data.labels[rows], weights=weights[rows]) == pytest.approx(
            truth, abs=0.025
        )


def test_a_regression_honours_it_beside_a_site_that_has_none(tmp_path, undrawn):
    late, early = entrants(6000)[0], lost.patients(300, 5)[0].drop("site")
    sites = {
        "late": lost.site(late.drop("risk"), columns={"entry": "entry"}),
        "early": lost.site(early),
    }
    run = secondsite.train_regression(sites, tmp_path / "run", resamples=0)
    scored = secondsite.predict(run, lost.site(late.drop("risk", "entry"))).predictions
    assert scored["risk"].mean() == pytest.approx(late["risk"].mean(), abs=0.02)
    again = secondsite.validate(tmp_path / "run", resamples=0).metrics["sites"]
    assert run.predictions["delayed_entry"].max() > 200
    for name, measures in again.items():
        assert measures["observed_risk"] == pytest.approx(
            run.metrics["sites"][name]["observed_risk"]
        )


def test_a_visit_before_the_entry_is_at_risk_from_the_entry():
    table = pl.DataFrame(
        {"id": "a", "time": [0, 100, 300], "x": 1, "follow_up": 400, "label": 1, "enrolled": 250}
    )
    site = describe_site(
        table, step="visit", time_unit="days", horizon=200, columns={"entry": "enrolled"}
    )
    data = read_site(site).data
    assert data.followed()[0].tolist() == [[400, 1, 250], [300, 1, 150], [100, 1, 0]]
    np.testing.assert_equal(data.labels, [np.nan, 0, 1])


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (pl.col("follow_up") + 1, "the entry is after the end of follow-up"),
        (pl.when(pl.col("entry") > 0).then("entry"), "the entry is blank for"),
        (pl.min_horizontal("follow_up", 100), "Too few patients are at risk soon after the time 0"),
    ],
)
def test_an_entry_that_cannot_be_honoured_is_refused(entry, message):
    table = entrants(300)[0].with_columns(entry=entry)
    with pytest.raises(InputError, match=message):
        secondsite.validate(table, follow_up="follow_up", horizon=HORIZON, entry="entry")


def test_a_consortium_has_the_pooled_fit(tmp_path, undrawn):
    sites = {}
    for seed, columns in enumerate(['entry = "entry"', 'entry = "entry"', ""]):
        rows = entrants(400, 2 * seed)[0].drop("risk", *([] if columns else ["entry"]))
        write(tmp_path / f"h{seed}" / "rows.csv", rows)
        text = f'data = "rows.csv"\ntime_unit = "days"\nhorizon = 365\n[columns]\n{columns}'
        sites[f"h{seed}"] = write(tmp_path / f"h{seed}" / "site.toml", text).parent
    ours = Consortium(sites, tmp_path).run().metrics["coefficients"]
    theirs = secondsite.train_regression(sites, pooled=True, resamples=0).metrics["coefficients"]
    np.testing.assert_allclose(*([c["value"] for c in each] for each in (ours, theirs)), atol=1e-7)
