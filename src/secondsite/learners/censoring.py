"""Weigh a site's labels so that those who were lost to follow-up bias no learner.

A row whose outcome is known weighs the inverse of its probability of being followed for so long,
and a lost row weighs nothing. Who is lost often depends on how the patient is, so that probability
comes from a Cox model of the losses on the site's own variables.
"""

import numpy as np

from secondsite.metrics.censoring import CENSORED, FollowUp, repeated_rows
from secondsite.sites.records.mapped import blocks
from secondsite.sites.records.stays import Stays
from secondsite.sites.site import Data

RIDGE = 10.0  # on each standardised coefficient, or as many as there are variables if that is more
MOST_CELLS = 2**24  # of the rows to which the Cox model is fitted
LEAST_FOLLOWED = 0.02  # a lower probability counts as this, so that no row outweighs all others
MOST_SPREADS = 4.0
FEWEST_TO_SCALE = 50  # known rows of each outcome in the rest, or a part would often have none


def label_weights(data: Data) -> np.ndarray | None:
    """Return each row's (N,) weight, or None for data that has no follow-up."""
    if not isinstance(data, Stays) or data.follow_up is None or data.target.horizon is None:
        return None
    weights, rows = np.zeros(len(data.time)), np.flatnonzero(~np.isnan(data.follow_up[:, 0]))
    follow_up = FollowUp.of(data.follow_up[rows], data.target.horizon)
    if not (follow_up.status == CENSORED).any():
        weights[rows] = 1
        return weights
    rates = _rates_of_loss(data, rows, follow_up)
    lost, exposed = follow_up.losses(rates)
    staying = np.log1p(-(lost / exposed.clip(min=1e-12)).clip(max=1 - 1e-9))
    followed = np.exp(rates * np.r_[0.0, staying.cumsum()][follow_up.level])
    weights[rows] = (follow_up.status != CENSORED) / followed.clip(min=LEAST_FOLLOWED)
    return weights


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
        own, more = (
            np.array([w[y == 0].sum(), w[y == 1].sum()])
            for w, y in ((weights, labels), (others, theirs))
        )
        rarer = min(np.count_nonzero(others[theirs == label]) for label in (0, 1))
        if rarer >= FEWEST_TO_SCALE and own.all():
            scales = (own + more) / (own + more).sum() / (own / own.sum())
            weights = weights * np.where(labels == 1, scales[1], scales[0])
    return repeated_rows(labels, weights)


def _rates_of_loss(stays: Stays, rows: np.ndarray, follow_up: FollowUp) -> np.ndarray:
    """Return how much likelier than the average each of these rows is to be lost at any time.

    The predictors are each row's values, with the mean for a missing one, and its time.
    """
    from scipy.optimize import minimize  # slow to import, and prediction does not need it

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

    x, was_lost = standard(given), sample.status == CENSORED
    ridge, ended = max(RIDGE, x.shape[1]), ~was_lost & (sample.time < sample.horizon)

    def loss(beta: np.ndarray) -> tuple[float, np.ndarray]:
        rates = np.exp((x @ beta).clip(-20, 20))
        lost, exposed = sample.losses(rates)
        hazard = lost / (exposed := exposed.clip(min=1e-12))
        expected = rates * (hazard.cumsum()[sample.level] - ended * hazard[sample.level])
        value = lost @ np.log(exposed) - (x @ beta)[was_lost].sum() + ridge * beta @ beta / 2
        return value, (expected - was_lost) @ x + ridge * beta

    beta = minimize(loss, np.zeros(x.shape[1]), jac=True, method="L-BFGS-B").x
    scores = np.concatenate([standard(predictors(own)) @ beta for own in blocks(stays.values)])
    rates = np.exp(scores[rows].clip(-20, 20))
    return rates / rates.mean()
