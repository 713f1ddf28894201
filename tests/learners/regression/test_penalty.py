"""The penalty that the data choose, against its formula and against simulated truths."""

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from builders import cohort
from scipy.special import expit, logit

import secondsite
from secondsite import InputError, Regression, describe_site
from secondsite.learners.regression.design import spline_terms


def noisy(count, seed, columns=25):
    """Five of the predictors have an effect, of which the first is curved."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(count, columns))
    truth = 0.4 * x[:, :5].sum(1) + 0.3 * x[:, 0] ** 2 - 1.5
    return x, truth, (rng.random(count) < expit(truth)).astype(int)


def test_each_weight_is_the_fixed_point_of_the_marginal_likelihood():
    x, _, y = noisy(2000, 0, 5)
    model = (learner := Regression().fit(x, y)).model_
    p = learner.predict_proba(x)[:, 1]
    root, columns = np.sqrt(p * (1 - p))[:, None], [np.ones((len(x), 1))]
    for one, values in zip(model.design.inputs, x.T, strict=True):
        line = (values - one.centre) / one.scales[0]
        q, _ = np.linalg.qr(root * np.c_[columns[0], line, spline_terms(values, one.knots)])
        columns += [line[:, None], q[:, 2:] * np.linalg.norm(root) / root]
    z, bends = np.hstack(columns), np.r_[-1, [0, 1, 1] * 5]
    weights = np.r_[model.chosen["lines"], model.chosen["bends"], 0][bends]
    gamma = np.linalg.lstsq(z, logit(p))[0]
    inverse = np.linalg.inv((root * z).T @ (root * z) + np.diag(weights))
    for at, kind in enumerate(("lines", "bends")):
        used = (1 - weights * inverse.diagonal())[bends == at].sum()
        assert model.chosen[kind] == pytest.approx(used / (gamma**2)[bends == at].sum(), rel=0.1)
    score = z.T @ (y - p)
    np.testing.assert_allclose(score[1:], (weights * gamma)[1:], rtol=0.1, atol=0.3)


def test_a_small_sample_is_calibrated_elsewhere():
    elsewhere, truth, _ = noisy(4000, 99)

    def slope(penalty, seed):
        x, _, y = noisy(400, seed)
        logits = Regression(penalty=penalty).fit(x, y).decision_function(elsewhere)
        return sm.GLM(expit(truth), sm.add_constant(logits), sm.families.Binomial()).fit().params[1]

    chosen, fixed = (np.median([slope(p, seed) for seed in range(7)]) for p in ("auto", 1))
    assert fixed < 0.6 < 0.8 < chosen < 1.25


def test_a_small_sample_with_follow_up_is_calibrated_elsewhere():
    def site(count, seed):
        x, truth, _ = noisy(count, seed)
        rng = np.random.default_rng(seed + 100)
        time, lost = rng.exponential(np.exp(-truth)), rng.uniform(0, 5, count)
        rows = pl.DataFrame(x, [f"x{at}" for at in range(25)])
        rows = rows.with_columns(follow_up=np.minimum(time, lost), label=1 * (time < lost))
        return describe_site(rows, horizon=2, columns={"follow_up": "follow_up"}), truth

    elsewhere, truth = site(3000, 99)

    def slope(penalty, seed):
        risks = Regression(penalty=penalty).fit(site(300, seed)[0]).predict_risks(elsewhere)["risk"]
        return np.polyfit(np.log(-np.log1p(-risks.to_numpy())), truth, 1)[0]

    chosen, fixed = (np.median([slope(p, seed) for seed in range(3)]) for p in ("auto", 1))
    assert fixed < 0.65 < 0.8 < chosen < 1.2


def test_the_risks_do_not_depend_on_which_level_is_the_reference():
    rows = cohort(300).drop("site")
    x, y = rows.drop("label"), rows["label"]
    first, other = (
        Regression(formula=f"age + C(stage, ref='{level}')").fit(x, y).predict_proba(x)
        for level in ("i", "iii")
    )
    np.testing.assert_allclose(first, other, atol=2e-4)


def test_adding_sites_chooses_the_penalty_anew():
    def site(count, seed):
        x, _, y = noisy(count, seed, 8)
        y = np.roll(y, int(seed > 1))  # so that the first site shows no effect
        return {f"h{seed}": pl.DataFrame(x).with_columns(label=y)}

    formula, small, large = "+".join(f"column_{n}" for n in range(8)), site(600, 3), site(3000, 1)
    first = secondsite.train_regression(small, formula=formula, resamples=0)
    both = secondsite.train_regression(large, from_model=first, resamples=0)
    together = Regression(formula=formula).fit(small | large).model_.chosen["lines"]
    assert both.metrics["penalties"]["lines"] == pytest.approx(together, rel=0.15)
    assert first.metrics["penalties"]["lines"] > 5 * together


def test_many_numbers_get_no_splines_unless_the_patients_allow():
    x, _, y = noisy(500, 0, 101)
    learner = Regression().fit(x, y)
    assert len(learner.model_.coefficients) == 102
    assert any("too few patients for 101 splines" in text for text in learner.notices_)


@pytest.mark.parametrize("penalty", [-1, "none", float("nan"), "inf"])
def test_a_penalty_that_is_no_weight_is_refused(penalty):
    with pytest.raises(InputError, match="`penalty` must be"):
        Regression(penalty=penalty).fit(cohort(50))
