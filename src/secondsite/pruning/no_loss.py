"""The default rule of `prune`, which drops features only where held-out patients show no loss.

The candidates come from the training rows alone. Each is compared with the unpruned model on the
same resamples of the tune patients. The bounds hold for all the candidates at once, so they still
hold for the one that is chosen.
"""

from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

from secondsite.metrics.bootstrap import LEVEL, Statistic, resample, weighted_sums
from secondsite.metrics.discrimination import discrimination_statistic
from secondsite.pruning.criterion import DECIMALS
from secondsite.pruning.search import fewest_groups

SHARES = (0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
# Both limits are multiplied by the share of features dropped: a small saving earns a small risk.
MARGIN = 0.005  # the loss of M that the lower bound may leave open
MOST_MOVEMENT = 0.04  # noise with this variance costs normal logits at most 0.005 of AUROC
TOLERANCE = 0.001  # by which the tune score itself may fall
# Logits that separate the tune patients have the same score in every resample. So the standard
# error of a change is taken as at least this times √(movement / patients with the rarer label).
LEAST_ERROR = 0.1
FEWEST_PATIENTS = 10  # with an outcome and without it; the resamples of fewer give no bound
RESAMPLES = 255


def candidates(ranked: np.ndarray, mask: np.ndarray, weight: np.ndarray) -> list[np.ndarray]:
    """Return masks that keep growing shares of the features in `mask`, the best `ranked` first.

    The best features may all serve one output of the (K, L) `weight`. So each feature is given to
    the output that weighs it most, and every output keeps the same share of its own.
    """
    ranked = ranked[mask[ranked]]
    served, place = np.abs(weight[:, ranked]).argmax(0), np.empty(len(ranked))
    for own in (served == output for output in np.unique(served)):
        place[own] = (np.arange(own.sum()) + 0.5) / own.sum()
    ranked = ranked[np.argsort(place, kind="stable")]
    counts = sorted({fewest_groups(share, len(ranked), 1) for share in SHARES} - {len(ranked)})
    return [np.isin(np.arange(len(mask)), ranked[:count]) for count in counts]


def shown_gains(
    labels: np.ndarray,
    patient: np.ndarray,
    unpruned: np.ndarray,
    pruned: Sequence[np.ndarray],
    dropped: np.ndarray,
    min_cell_count: int,
) -> np.ndarray | None:
    """Return the gain in M that these patients show for each of C candidates.

    It is the lower bound of the gain if that is positive, 0 if they only show no loss, and −∞ if
    they do not. The result is None if the patients are too few to show anything.

    Args:
        labels: The (N, K) labels. Scores and movements are averaged over the outcomes that enough
            patients have and lack. Nothing shows a loss for any other, so each may barely move.
        patient: A number for each row's patient.
        unpruned: The (N, K) log odds of the unpruned model.
        pruned: The log odds of each candidate.
        dropped: The (C,) share of the features that each candidate drops.
        min_cell_count: Fewer patients are too few as well, or the result would tell their count.
    """
    patient = np.unique(patient, return_inverse=True)[1]
    rarer = np.array([min(len(np.unique(patient[y == v])) for v in (0, 1)) for y in labels.T])
    if not (enough := rarer >= max(FEWEST_PATIENTS, min_cell_count)).any():
        return None

    def measured(logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return M and the movement, on the data and then in each resample."""
        each = []
        for k in np.flatnonzero(enough):
            y, z = labels[:, k], logits[:, k]
            both = discrimination_statistic(y, z, patient), _movement(y, unpruned[:, k], z, patient)
            draws = resample(both, patient.max() + 1, RESAMPLES)
            each.append([draws[key].values for key in ("auroc", "auprc", "movement")])
        auroc, auprc, movement = np.ma.masked_invalid(each).mean(0).filled(np.nan)
        return (auroc + auprc) / 2, movement

    scores, movement = np.array([measured(logits) for logits in pruned]).transpose(1, 0, 2)
    change = (scores - measured(unpruned)[0]).round(DECIMALS)
    movement = movement.clip(10.0**-DECIMALS)
    lower = _lower_bounds(change, LEAST_ERROR * np.sqrt(movement[:, 0] / rarer[enough].sum()))
    moved = np.exp(-_lower_bounds(-np.log(movement), 10.0**-DECIMALS))
    bounded = (lower >= -MARGIN * dropped) | (moved <= MOST_MOVEMENT * dropped)
    everyone = np.ones((patient.max() + 1, 1))
    for k in np.flatnonzero(~enough):
        each = (_movement(labels[:, k], unpruned[:, k], z[:, k], patient) for z in pruned)
        bounded &= (
            np.ravel([one.compute(everyone)["movement"] for one in each]) <= MOST_MOVEMENT * dropped
        )
    return np.where(bounded & (change[:, 0] >= -TOLERANCE), lower.clip(0), -np.inf)


def _movement(
    labels: np.ndarray, before: np.ndarray, after: np.ndarray, patient: np.ndarray
) -> Statistic:
    """Return the statistic for `movement`: the variance of the logits `before` that no rising line
    in those `after` explains, over their variance among rows with the same label."""
    x, z = after - after.mean(), before - before.mean()
    sums = weighted_sums(patient, [np.ones(len(z)), labels, x, z, x * x, x * z, z * z, labels * z])

    def compute(counts: np.ndarray) -> dict[str, np.ndarray]:
        rows, *totals = sums(counts)[:, 0]
        y, x, z, xx, xz, zz, yz = totals / rows
        variance = zz - z * z
        explained = (xz - x * z).clip(0) ** 2 / (xx - x * x).clip(np.finfo(float).tiny)
        between = (yz - y * z) ** 2 / (y - y * y).clip(10.0**-DECIMALS)
        return {"movement": (variance - explained) / (variance - between)}

    return Statistic(compute)


def _lower_bounds(draws: np.ndarray, least_error: np.ndarray | float) -> np.ndarray:
    """Return 95 % lower bounds of C measures that hold together, from (C, 1 + resamples) draws.

    The critical value is that of the largest standardised error among the measures.
    """
    errors = np.nan_to_num(draws[:, 1:] - draws[:, :1])
    spread = errors.std(1)
    largest = np.abs(errors / spread.clip(10.0**-DECIMALS)[:, None]).max(0)
    critical = max(np.quantile(largest, 2 * LEVEL - 1), NormalDist().inv_cdf(LEVEL))
    return draws[:, 0] - critical * np.maximum(spread, least_error)
