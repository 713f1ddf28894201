import numpy as np
import pytest
import statsmodels.api as sm
from builders import cohort, read_site, trained_part, write
from sklearn.metrics import roc_curve

import secondsite
from secondsite.calibration.calibrator import refit
from secondsite.learners.calibration import (
    SummedTune,
    TuneRows,
    calibrate_after_training,
    patients_by_label,
)
from secondsite.learners.card import Card
from secondsite.learners.censoring import RIDGE, _cox_of_losses
from secondsite.learners.registry import load
from secondsite.metrics.censoring import CENSORED, FollowUp
from secondsite.metrics.sample import Outcome
from secondsite.metrics.stays import youden_gains


def summed(outcome, labels, logits, cuts, order=1):
    """The card after calibration from the totals of sites that hold these rows between them."""
    card = Card(0, outcome)
    card.reset_calibration()
    sites = [
        TuneRows(
            y, z, youden_gains(y[:, 0]), np.arange(len(y)), patients_by_label(y, np.arange(len(y)))
        )
        for y, z in zip(np.split(labels, cuts), np.split(logits, cuts), strict=True)
    ]
    calibrate_after_training(card, SummedTune.of(sites[::order], card), None)
    return card


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("count", [1, 3])
def test_the_sums_give_the_fit_to_the_pooled_rows_in_any_order(seed, count):
    rng = np.random.default_rng(seed)
    logits = np.sort(rng.normal(-1, 2, (3000, count)), axis=0)  # so that no site is like another
    labels = (0.6 * logits - 0.5 > rng.logistic(size=logits.shape)).astype(float)
    labels[::7, 1:] = np.nan
    outcome = Outcome("labels", tuple("abc")) if count > 1 else Outcome()
    card = summed(outcome, labels, logits, cuts := [0, 1, 20, 900, 2990])
    for y, z, found in zip(labels.T, logits.T, card.calibration, strict=True):
        peer = sm.Logit(y, sm.add_constant(z), missing="drop").fit(disp=0).params
        assert (found.intercept, found.slope) == pytest.approx(peer, abs=1e-6)
    assert summed(outcome, labels, logits, cuts, -1) == card
    if count == 1:
        alarms, event = card.risks(logits)[:, 0] >= card.threshold, labels[:, 0] == 1
        false, true, _ = roc_curve(event, logits[:, 0])
        assert alarms[event].mean() - alarms[~event].mean() > (true - false).max() - 0.01


def test_classes_get_the_fit_to_the_pooled_rows():
    rng = np.random.default_rng(0)
    logits = 6 * rng.normal(size=(2000, 3))
    chosen = (logits / 5 + [0, 1, -1] + rng.gumbel(size=logits.shape)).argmax(1)
    logits, labels = logits[np.argsort(chosen)], np.eye(3)[np.sort(chosen)]  # one class at a site
    card = summed(outcome := Outcome("classes", tuple("abc")), labels, logits, [300, 1500])
    pooled = Card(0, outcome, refit("classes", labels, logits))
    np.testing.assert_allclose(card.risks(logits), pooled.risks(logits), atol=1e-5)
    assert summed(outcome, labels, logits, [300, 1500], -1) == card


def test_the_threshold_has_the_best_utility_of_all_the_tune_parts(trained, hospitals):
    twin = load(trained.model, "cpu")
    tunes = [read_site(site).parts(0)[1] for site in hospitals[:2]]
    gains, risks = (
        np.concatenate([f(t) for t in tunes]) for f in (type(tunes[0]).alarm_gains, twin.risks)
    )
    best = np.cumsum(gains[np.argsort(-risks)]).max()
    assert gains[risks >= twin.card.threshold].sum() > 0.97 * best
    assert risks.sum() == pytest.approx(sum(tune.labels.sum() for tune in tunes), rel=0.005)


@pytest.mark.parametrize("train", [secondsite.train_trees, secondsite.train_twin])
def test_a_chain_that_is_recalibrated_at_all_its_sites_equals_one_run(
    train, rough_fisher, few_paths, tmp_path
):
    sites = {f"h{seed}": cohort(700, seed=seed).drop("site") for seed in range(3)}
    options = {"resamples": 0} | ({"epochs": 2} if train is secondsite.train_twin else {})
    whole, chain = train(sites, **options), None
    for name, rows in sites.items():
        chain = train({name: rows}, from_model=chain, **options)
    for name, run in (("chain", chain), ("whole", whole)):
        write(tmp_path / name, run.file.to_bytes())
    assert trained_part(tmp_path / "chain") == trained_part(tmp_path / "whole")
    backwards = dict(reversed(sites.items()))
    ours, theirs, last = (
        secondsite.predict(model, sites["h0"]).predictions
        for model in (secondsite.recalibrate(chain, backwards, resamples=0), whole, chain)
    )
    np.testing.assert_allclose(ours["risk"], theirs["risk"], atol=1e-6)
    assert ours["alarm"].equals(theirs["alarm"])
    assert (last["risk"] - theirs["risk"]).abs().max() > 0.01


def test_trees_are_not_recalibrated_on_rows_that_they_grew_from():
    rows = cohort(900).drop("site")
    run = secondsite.train_trees(rows, resamples=0)
    again = secondsite.recalibrate(run.learner, rows, resamples=0)
    np.testing.assert_allclose(again.predictions["risk"], run.predictions["risk"], atol=1e-6)


def test_the_cox_model_of_the_losses_equals_statsmodels():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(600, 3))
    time = (rng.exponential(size=600) / np.exp(x @ [0.8, -0.4, 0])).round(1)
    follow_up = FollowUp.of(np.c_[time, 0 * time], 2.0)
    beta = _cox_of_losses(follow_up, x)
    peer = sm.PHReg(follow_up.time, x, follow_up.status == CENSORED, ties="breslow")
    np.testing.assert_allclose(peer.score(beta), RIDGE * beta, atol=0.01)
    assert beta[0] > 0.6
