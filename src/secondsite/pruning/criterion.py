"""The pruning score M = (AUROC + AUPRC) / 2, computed for many sets of logits on the same rows."""

import math

import numpy as np

from secondsite.errors import InputError, listed
from secondsite.metrics.discrimination import auroc_and_auprc
from secondsite.metrics.sample import Outcome
from secondsite.notices import notice
from secondsite.parallel import kernel
from secondsite.pruning.heads import LabelledFeatures

DECIMALS = 12  # scores are rounded before any comparison, or noise would break ties near 1


class Criterion:
    """The mean of M over the classes or labels, or with `by_site` that of the worst site.

    Each output's scores are arranged site by site, with the events first. NumPy's fast sort then
    orders each of these runs in place, and one merge of the runs gives AUROC and AUPRC.
    """

    def __init__(self, part: LabelledFeatures, outcome: Outcome, *, by_site: bool = False) -> None:
        rows, outputs = part.labels.shape
        names, site = np.array([""]), np.zeros(rows, np.int64)
        if by_site and part.sites is not None:
            names, site = np.unique(part.sites, return_inverse=True)
        self.softmax = outcome.task == "classes"
        self.place = np.empty((outputs, rows), np.uint32)  # where each row's score goes
        runs, skipped = [], []
        for output, name in enumerate(outcome.names):
            run = 2 * site + ~part.labels[:, output]
            self.place[output, np.argsort(run, kind="stable")] = np.arange(rows)
            ends = np.r_[0, np.cumsum(np.bincount(run, minlength=2 * len(names)))]
            for index, where in enumerate(names):
                start, middle, end = ends[2 * index : 2 * index + 3]
                if start < middle < end:
                    runs.append((output, start, middle, end, index))
                else:
                    skipped.append(f"{name} at {where}" if len(names) > 1 else name)
        if not runs:
            raise InputError(
                f"No site has both outcomes in its {part.name} rows, so none can be the worst. "
                "Pool the sites."
            )
        if skipped:
            notice(
                f"Left out of the {part.name} score, because only one outcome occurs: "
                f"{listed(skipped)}."
            )
        self.runs = np.array(runs, np.int64)
        sites = self.runs[:, 4] == np.unique(self.runs[:, 4])[:, None]
        self._means = (sites / sites.sum(1, keepdims=True)).T  # (runs, sites)

    def of_logits(self, logits: np.ndarray) -> float:
        """Return M for one (N, K) set of logits."""
        arranged = np.empty((1, *self.place.shape))
        bias = np.zeros(len(self.place))
        arrange(np.ascontiguousarray(logits.T), bias, self.softmax, self.place, arranged[0])
        return float(self.of_arranged(arranged)[0])

    def of_arranged(self, arranged: np.ndarray) -> np.ndarray:
        """Return M for each of (B, K, N) sets of scores from `arrange`, sorting them in place."""
        for output, start, middle, end, _ in self.runs.tolist():
            arranged[:, output, start:middle].sort()
            arranged[:, output, middle:end].sort()
        each = _merge_runs(arranged, self.runs)
        return (each[:, :, None] * self._means).sum(1).min(1).round(DECIMALS)


@kernel
def _merge_runs(arranged: np.ndarray, runs: np.ndarray) -> np.ndarray:
    """Return M for each set of scores and each pair of sorted runs, as (B, runs)."""
    scores = np.empty((len(arranged), len(runs)))
    for b in range(len(arranged)):
        for r in range(len(runs)):
            row, start, middle, end = arranged[b, runs[r, 0]], runs[r, 1], runs[r, 2], runs[r, 3]
            auroc, auprc = auroc_and_auprc(row[start:middle], row[middle:end])
            scores[b, r] = (auroc + auprc) / 2
    return scores


@kernel
def arrange(
    total: np.ndarray, bias: np.ndarray, softmax: bool, place: np.ndarray, out: np.ndarray
) -> None:
    """Write each row's score to its place in `out` (K, N).

    The score is the logit `total + bias`, or with `softmax` the log odds of the class.
    """
    if softmax:
        _arrange_log_odds(total, bias, place, out)
        return
    for k in range(len(total)):
        for i in range(total.shape[1]):
            out[k, place[k, i]] = total[k, i] + bias[k]


@kernel
def _arrange_log_odds(
    total: np.ndarray, bias: np.ndarray, place: np.ndarray, out: np.ndarray
) -> None:
    """Write z_k − log Σ_{j≠k} exp z_j, which orders rows like the softmax but never saturates."""
    classes = len(total)
    z, e = np.empty(classes), np.empty(classes)
    for i in range(total.shape[1]):
        top, first, second = 0, -np.inf, -np.inf
        for k in range(classes):
            z[k] = total[k, i] + bias[k]
            top = k if z[k] > first else top
            first, second = max(first, z[k]), max(second, min(first, z[k]))
        # The sum is compensated, so that rows which differ only in the order of classes tie.
        rest, lost = 0.0, 0.0
        for k in range(classes):
            e[k] = 0.0 if k == top else 1.0 if z[k] == second else math.exp(z[k] - second)
            larger, smaller = max(rest, e[k]), min(rest, e[k])
            rest += e[k]
            lost += (larger - rest) + smaller
        rest += lost
        gap = math.exp(second - first)
        for k in range(classes):
            if k == top:
                out[k, place[k, i]] = (first - second) - math.log(rest)
            else:
                out[k, place[k, i]] = (z[k] - first) - math.log(1.0 + gap * (rest - e[k]))
