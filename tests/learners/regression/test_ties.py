"""Follow-up that is recorded coarsely gives the right risk by each recorded time."""

import lost
import numpy as np
import polars as pl
import pytest
from builders import read_site, write
from consortium import Consortium

import secondsite
from secondsite import InputError
from secondsite.learners.regression.likelihood import Hazards, Rows
from secondsite.storage.model_file import read_model_file

pytestmark = pytest.mark.usefixtures("undrawn")
DAYS, MONTH = pl.col("follow_up"), 30.4375
MONTHS = (DAYS / MONTH).ceil()
RECORDED = {
    "weeks": ((DAYS / 7).ceil(), "weeks", [1, 2, 4, 26, 52]),
    "months": (MONTHS, "months", [1, 2, 3, 7, 12, 24]),
    "months as days": ((MONTHS * MONTH).round(), "days", [30, 61, 91, 365]),
    "float32": ((MONTHS / 12).cast(pl.Float32), "years", [1 / 12, 1 / 6, 1]),
    "years": ((DAYS / 365.25).ceil(), "years", [1, 2, 3]),
    "years from 0": ((DAYS / 365.25).floor(), "years", [1, 2, 3]),
}


def recorded(time, count=5000, seed=1, **truth):
    return lost.patients(count, seed, **truth)[0].drop("site").with_columns(time)


def aalen_johansen(rows, by):
    time, label = rows["follow_up"].to_numpy(), rows["label"].to_numpy()
    free, risk = 1.0, 0.0
    for now in np.unique(time[time <= by * (1 + 1e-6)]):
        at_risk, ending = (time >= now).sum(), label[time == now]
        risk += free * (ending == 1).sum() / at_risk
        free *= 1 - (ending > 0).sum() / at_risk
    return risk


def fitted(rows, unit, horizon="1y"):
    site = lost.site(rows.with_columns(split=pl.lit("train")), time_unit=unit, horizon=horizon)
    return secondsite.Regression().fit(site)


@pytest.mark.parametrize("competing", [False, True])
@pytest.mark.parametrize("kind", RECORDED)
def test_the_mean_risk_by_each_recorded_time_is_aalen_and_johansens(kind, competing):
    time, unit, times = RECORDED[kind]
    rows = recorded(time, competing=competing)
    model, new = fitted(rows, unit), rows.select("age", "smoker")
    for by in times:
        risks = secondsite.predict(model, new, horizon=by).predictions["risk"]
        assert risks.mean() == pytest.approx(aalen_johansen(rows, by), rel=0.05, abs=0.001)


def test_whole_years_do_not_shrink_a_hazard_ratio():
    rows = lost.patients(12_000, 3)[0].drop("site")
    # Everyone is seen at the end of each of three years, and nobody leaves between those.
    rng, score = np.random.default_rng(0), rows.select(1.5 * pl.col("smoker")).to_numpy()[:, 0]
    years = np.ceil(rng.exponential(size=len(rows)) / (0.4 * np.exp(score)))
    rows = rows.select(
        "smoker", follow_up=pl.Series(years.clip(max=3)), label=pl.Series(1 * (years <= 3))
    )
    risks = secondsite.predict(fitted(rows, "years"), pl.DataFrame({"smoker": [0, 1]})).predictions
    np.testing.assert_allclose(risks["risk"], -np.expm1(-0.4 * np.exp([0, 1.5])), atol=0.012)


@pytest.mark.parametrize("competing", [False, True])
def test_the_likelihood_is_that_of_the_intervals(competing):
    rng, hazards = (
        np.random.default_rng(0),
        Hazards(2.0, 2, competing, False, (0, 0.5), ties=(0.5, 1)),
    )
    x, time = np.c_[np.ones(40), rng.normal(size=40)], rng.integers(1, 3, 40) * 1.0
    ending = rng.integers(0, 2 + competing, 40)
    rows, beta = (
        Rows(x, np.c_[time, ending, time], np.arange(40)),
        rng.normal(size=3 + 3 * competing),
    )

    def by_hand(beta):
        each = [np.exp((x @ b[:2])[:, None] + [0, b[2]]) / 2 for b in beta.reshape(-1, 3)]
        total, row, last = sum(each), np.arange(40), time.astype(int) - 1
        own = np.array(each)[(ending - 1).clip(0), row, last] / total[row, last]
        ends = np.where(ending, own * -np.expm1(-total[row, last]), np.exp(-total[row, last]))
        return (last * total[:, 0] - np.log(ends)).sum()

    def score(beta):
        term = hazards.term_at([rows], beta, 0)[1]
        return term.information - term.precision @ beta

    (loss, term), steps = hazards.term_at([rows], beta, 0), 1e-5 * np.eye(len(beta))
    assert loss - hazards.term_at([rows], 0 * beta, 0)[0] == pytest.approx(
        by_hand(beta) - by_hand(0 * beta)
    )
    slopes = [(by_hand(beta - step) - by_hand(beta + step)) / 2e-5 for step in steps]
    np.testing.assert_allclose(score(beta), slopes, atol=1e-5)
    if not competing:
        curvature = [(score(beta - step) - score(beta + step)) / 2e-5 for step in steps]
        np.testing.assert_allclose(term.precision, curvature, atol=1e-5)


def test_only_a_time_that_enough_patients_share_is_stored(tmp_path):
    place = pl.int_range(pl.len())
    time = pl.when(place < 4).then(40).when(place < 9).then(100).otherwise(DAYS).alias("follow_up")
    fitted(recorded(time, 400), "days", 365).save(path := tmp_path / "model.safetensors")
    assert read_model_file(path).details["hazards"]["ties"] == pytest.approx([100 / 365])
    assert fitted(recorded(DAYS, 400), "days").model_.hazards.ties == ()


def test_a_consortium_finds_the_same_ties_and_fit(tmp_path):
    sites = {}
    for size in (400, 60, 3):
        rows = recorded((DAYS / MONTH / 3).floor() * 3, size, size, competing=True)
        write(tmp_path / f"h{size}" / "rows.csv", rows)
        text = 'data = "rows.csv"\ntime_unit = "months"\nhorizon = "1y"\ncompeting = 2'
        sites[f"h{size}"] = write(tmp_path / f"h{size}" / "site.toml", text).parent
    ours = Consortium(sites, tmp_path).run().metrics["hazards"]
    theirs = secondsite.train_regression(sites, pooled=True, resamples=0).metrics["hazards"]
    assert ours[0]["period_starts"][:4] == pytest.approx([0, 1.5, 3, 6])
    for one, other in zip(ours, theirs, strict=True):
        for key in ("period_starts", "baseline", "coefficients"):
            np.testing.assert_allclose(one[key], other[key], atol=1e-6)


def test_a_site_that_returns_replaces_its_term_with_ties_too(tmp_path):
    north, south = (
        lost.site(recorded(MONTHS, 1200, seed), time_unit="months", horizon=12, name=name)
        for seed, name in enumerate(("north", "south"))
    )
    model = None
    for site in (north, south, north, south):
        model = secondsite.train_regression(site, from_model=model, resamples=0)
    rows = recorded(MONTHS, 20_000, 5)
    risks = secondsite.predict(model, rows.select("age", "smoker"), horizon="1mo").predictions
    assert risks["risk"].mean() == pytest.approx(aalen_johansen(rows, 1), rel=0.2)


@pytest.mark.parametrize(
    ("times", "unit", "horizon"),
    [
        ([11, 12, 13], "months", "365d"),
        ([0, 1, 2], "months", "30d"),
        ([364, 365, 366], "days", "1y"),
        ([51, 52, 53], "weeks", "1y"),
        (np.float32([1, 2, 3]) / 12, "years", "2mo"),
        (np.float32([4, 5, 6]) / 12, "years", "5mo"),
    ],
)
def test_a_time_that_stands_for_the_horizon_is_at_it(times, unit, horizon):
    rows = pl.DataFrame({"x": range(6), "follow_up": np.repeat(times, 2), "label": [1, 0] * 3})
    stays = read_site(secondsite.describe_site(rows, time_unit=unit, horizon=horizon)).data
    assert stays.labels.tolist() == [1, 0, 1, 0, 0, 0]
    assert stays.lost_units().tolist() == [False, True, False, False, False, False]


def test_a_bare_horizon_is_refused_at_a_site_with_another_unit():
    model, rows = fitted(recorded(DAYS, 400), "days"), recorded(MONTHS, 100)
    site = secondsite.describe_site(rows, time_unit="months")
    with pytest.raises(InputError, match="could mean 6 days or 6 months"):
        secondsite.predict(model, site, horizon=6)
    assert len(secondsite.predict(model, site, horizon="6mo").predictions) == 100


def test_a_calibrated_model_of_visits_gives_the_right_risks_at_other_horizons():
    rng, count = np.random.default_rng(2), 3000
    x, seen = rng.normal(size=count), rng.integers(1, 60, count)
    event = np.ceil(30 * rng.exponential(size=count) / np.exp(0.5 * x))
    ends = {"follow_up": np.minimum(event, seen), "label": 1 * (event <= seen)}
    rows = pl.DataFrame({"id": range(count), "x": x, **ends})
    rows = rows.join(pl.DataFrame({"time": [0, 3, 6, 12, 24]}), how="cross").filter(
        pl.col("time") < DAYS
    )
    site = secondsite.describe_site(rows, step="visit", time_unit="months", horizon="1y")
    model, left = secondsite.Regression().fit(site), rows.with_columns(DAYS - pl.col("time"))
    assert model.model_.card.calibration[0].slope > 1.2
    for by in (1, 3, 12, 24):
        risks = secondsite.predict(model, site, horizon=by).predictions["risk"]
        assert risks.mean() == pytest.approx(aalen_johansen(left, by), rel=0.2 if by < 12 else 0.05)
