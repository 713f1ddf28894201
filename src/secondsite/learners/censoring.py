"""Weigh a site's labels so that censoring biases no learner.

A row whose outcome is known weighs the inverse of its probability of being followed for so long,
and a censored row nothing. Who is censored often depends on how the patient is, so that probability
comes from a Cox model of censoring on the site's own variables. With delayed entry, a second one
runs backwards in time, and gives the probability of having entered by then.
"""

import numpy as np
import scipy

from secondsite.metrics.censoring import CENSORED, FollowUp, followed_within, repeated_rows
from secondsite.metrics.newton import newton
from secondsite.sites.cache import blocks
from secondsite.sites.records.stays import Stays
from secondsite.sites.site import Data

RIDGE = 10.0  # on each standardised coefficient, or as many as there are variables if that is more
MOST_CELLS = 2**24  # of the rows to which the Cox model is fitted
LEAST_FOLLOWED = 0.02  # a lower probability counts as this, so that no row outweighs all others
MOST_SPREADS = 4.0  # standard deviations from the mean, at which a predictor is cut off
TOLERANCE = 1e-5  # of a standardised coefficient
FEWEST_TO_SCALE = 50  # known rows of each outcome in the rest, or a part would often have none


def label_weights(data: Data) -> np.ndarray | None:
    """Return each row's (N,) weight, or None for data that has no follow-up."""
    if not isinstance(data, Stays) or data.follow_up is None or data.target.horizon is None:
        return None
    rows = np.flatnonzero(followed_within(data.follow_up, data.target.horizon))
    follow_up = FollowUp.of(data.follow_up[rows], data.target.horizon)
    weights, known = np.zeros(len(data.time)), follow_up.status != CENSORED
    followed = _not_lost(data, rows, follow_up, follow_up.level)
    if follow_up.is_delayed and known.any():
        backwards = follow_up.backwards()
        followed *= _not_lost(data, rows, backwards, backwards.entry_level)
        # The product is right up to a factor, which the typical row's G gives.
        typical = np.median(follow_up.still_followed[known].clip(max=1))
        followed *= typical / np.median(followed[known]).clip(min=1e-300)
    weights[rows] = known / followed.clip(min=LEAST_FOLLOWED)
    return weights * len(rows) / weights.sum() if follow_up.is_delayed and known.any() else weights


def _not_lost(stays: Stays, rows: np.ndarray, follow_up: FollowUp, level: np.ndarray) -> np.ndarray:
    """Return each row's probability of not being lost before the time that has its `level`."""
    if not (follow_up.status == CENSORED).any():
        return np.ones(len(rows))
    rates = _rates_of_loss(stays, rows, follow_up)
    lost, exposed = follow_up.losses(rates)
    # The first to enter may be lost before the others come, which says little about those.
    exposed = exposed.clip(min=lost + 1 if follow_up.is_delayed else 1e-12)
    staying = np.log1p(-(lost / exposed).clip(max=1 - 1e-9))
    return np.exp(rates * np.r_[0.0, staying.cumsum()][level])


def rows_to_learn(data: Data, rest: Data | None = None) -> np.ndarray:
    """Return the labelled rows in order. With follow-up, each is repeated by its weight.

    Losses leave a small part with few known outcomes. Given the `rest` of the site, the weights are
    scaled so that the part has the whole site's observed risk, as if the split had been stratified.
    """
    if (weights := label_weights(data)) is None:
        return np.flatnonzero(~np.isnan(data.label_matrix).all(1))
    labels = data.label_matrix[:, 0]
    if rest is not None and (others := label_weights(rest)) is not None:
        theirs = rest.label_matrix[:, 0]
        part, more = (
            np.array([w[y == 0].sum(), w[y == 1].sum()])
            for w, y in ((weights, labels), (others, theirs))
        )
        rarer = min(np.count_nonzero(others[theirs == label]) for label in (0, 1))
        if rarer >= FEWEST_TO_SCALE and part.all():
            scales = (part + more) / (part + more).sum() / (part / part.sum())
            weights = weights * np.where(labels == 1, scales[1], scales[0])
    return repeated_rows(labels, weights)


def _rates_of_loss(stays: Stays, rows: np.ndarray, follow_up: FollowUp) -> np.ndarray:
    """Return how much likelier than the average each of these rows is to be lost at any time.

    The predictors are each row's values, with the mean for a missing one, and its time.
    """
    stride = 1 + len(rows) * len(stays.variables) // MOST_CELLS
    sample = follow_up.select(np.arange(0, len(rows), stride))
    since = stays.time - stays.time[stays.offsets[:-1]].repeat(stays.lengths)

    def predictors(chosen: np.ndarray | slice) -> np.ma.MaskedArray:
        return np.ma.masked_invalid(np.column_stack([stays.values[chosen], since[chosen]]))

    given = predictors(rows[::stride])
    centre, spread = given.mean(0).filled(0), given.std(0).filled(0)

    def standard(values: np.ma.MaskedArray) -> np.ndarray:
        scaled = (values - centre) / np.where(spread > 0, spread, np.inf)
        return scaled.filled(0).clip(-MOST_SPREADS, MOST_SPREADS)

    beta = _cox_of_losses(sample, standard(given))
    scores = np.concatenate([standard(predictors(block)) @ beta for block in blocks(stays.values)])
    rates = np.exp(scores[rows].clip(-20, 20))
    return rates / rates.mean()


def _cox_of_losses(follow_up: FollowUp, x: np.ndarray) -> np.ndarray:
    """Return the ridge coefficients of (N, P) predictors, with Breslow's rule for tied losses.

    There may be thousands of predictors, so conjugate gradients find each step without the Hessian.
    """
    was_lost, level = follow_up.status == CENSORED, follow_up.level
    ridge, ended = max(RIDGE, x.shape[1]), ~was_lost & (follow_up.time < follow_up.horizon)

    def while_exposed(by_level: np.ndarray) -> np.ndarray:
        return follow_up.while_at_risk(by_level) - ended * by_level[level]

    def derivatives(beta: np.ndarray) -> tuple[float, np.ndarray]:
        rates = np.exp((scores := x @ beta).clip(-20, 20))
        lost, exposed = follow_up.losses(rates)
        hazard = lost / (exposed := exposed.clip(min=1e-12))
        expected = rates * while_exposed(hazard)

        def hessian_times(direction: np.ndarray) -> np.ndarray:
            means = follow_up.losses(rates * (moves := x @ direction))[1] / exposed
            changes = expected * moves - rates * while_exposed(hazard * means)
            return changes @ x + ridge * direction

        linalg = scipy.sparse.linalg
        hessian = linalg.LinearOperator((len(beta),) * 2, hessian_times, dtype=float)
        step, _ = linalg.cg(hessian, (was_lost - expected) @ x - ridge * beta, rtol=0.05)
        return lost @ np.log(exposed) - scores[was_lost].sum() + ridge * beta @ beta / 2, step

    return newton(derivatives, np.zeros(x.shape[1]), TOLERANCE)[0]
