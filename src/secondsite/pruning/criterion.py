"""The pruning score M = (AUROC + AUPRC) / 2, computed for many sets of logits on the same rows."""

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
        """Return M for each of (B, K, N) sets of scores from `arrange`, which it overwrites."""
        if self.softmax:
            _arrange_log_odds(arranged, self.place)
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
    """Write each row's logit `total + bias` to its place in `out` (K, N).

    With `softmax` the rows stay in their order, since a class's score needs the row's other logits.
    """
    for k in range(len(total)):
        row, target, places, shift = total[k], out[k], place[k], bias[k]
        if softmax:
            for i in range(len(row)):
                target[i] = row[i] + shift
        else:
            for i in range(len(row)):
                target[places[i]] = row[i] + shift


def _arrange_log_odds(logits: np.ndarray, place: np.ndarray) -> None:
    """Replace (B, K, N) logits by z_k − log Σ_{j≠k} exp z_j, each in its row's place.

    That orders rows like the softmax, but never saturates. The exponentials and logarithms are left
    to NumPy, which takes several at a time where a compiled loop takes one.
    """
    terms, top = np.empty_like(logits), np.zeros(logits.shape[::2], np.int64)
    _leads_and_exponents(logits, terms, top)
    _sums_of_others(np.exp(terms, out=terms), top)
    _subtract_to_places(logits, np.log(terms, out=terms), place)


@kernel
def _leads_and_exponents(logits: np.ndarray, exponents: np.ndarray, tops: np.ndarray) -> None:
    """Find each row's top class, and replace each logit by its lead over the highest other one.

    Its exponent is the logit less the row's second highest, or for the top class the reverse.
    """
    first, second = np.empty(logits.shape[2]), np.empty(logits.shape[2])
    for b in range(len(logits)):
        first[:], second[:], top = -np.inf, -np.inf, tops[b]
        for k in range(logits.shape[1]):
            z = logits[b, k]
            for i in range(len(z)):
                here, highest = z[i], first[i]
                top[i] = max(top[i], k * (here > highest))
                first[i], second[i] = max(highest, here), max(second[i], min(highest, here))
        for k in range(logits.shape[1]):
            z, exponent = logits[b, k], exponents[b, k]
            for i in range(len(z)):
                over_first, over_second = z[i] - first[i], z[i] - second[i]
                z[i], exponent[i] = over_second if top[i] == k else over_first, -abs(over_second)


@kernel
def _sums_of_others(terms: np.ndarray, tops: np.ndarray) -> None:
    """Turn the exponents' exponentials into Σ_{j≠k} exp z_j, divided by its largest term."""
    rest, lost, gap = np.empty(terms.shape[2]), np.empty(terms.shape[2]), np.empty(terms.shape[2])
    for b in range(len(terms)):
        rest[:], lost[:], gap[:], top = 0.0, 0.0, 0.0, tops[b]
        # The sum is compensated, so that rows which differ only in the order of classes tie.
        for k in range(terms.shape[1]):
            term = terms[b, k]
            for i in range(len(term)):
                before, added = rest[i], term[i] * (top[i] != k)
                gap[i] += term[i] - added
                rest[i] = before + added
                lost[i] += (max(before, added) - (before + added)) + min(before, added)
        for k in range(terms.shape[1]):
            term = terms[b, k]
            for i in range(len(term)):
                total = rest[i] + lost[i]
                with_top = 1.0 + gap[i] * (total - term[i])
                term[i] = total if top[i] == k else with_top


@kernel
def _subtract_to_places(leads: np.ndarray, logs: np.ndarray, place: np.ndarray) -> None:
    """Replace `leads` by `leads - logs`, each in its row's place."""
    for b in range(len(leads)):
        for k in range(len(place)):
            lead, log, places = leads[b, k], logs[b, k], place[k]
            for i in range(len(lead)):
                log[i] = lead[i] - log[i]
            for i in range(len(lead)):
                lead[places[i]] = log[i]
