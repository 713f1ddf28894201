"""Subgroups over the patients of several sites, and how each differs from a reference group.

Groups are seldom spread evenly over the sites, so a difference between groups may be one between
sites. Each difference is therefore given again within sites, with both groups weighted to the same
mix of sites.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from secondsite.metrics import special
from secondsite.metrics.bootstrap import FEWEST_RESAMPLES, LEVEL, Draws, Z
from secondsite.metrics.calibration import SmoothCurve, clipped, require_slope
from secondsite.metrics.comparison import compare
from secondsite.metrics.estimate import Estimate, Undefined
from secondsite.metrics.meta_analysis import AS_IT_IS, LOG, Scale, on_scale
from secondsite.metrics.newton import newton
from secondsite.metrics.sample import Sample
from secondsite.metrics.site import smooth_curve_of, weighted_mean
from secondsite.metrics.small_samples import FEWEST_EVENTS
from secondsite.metrics.subgroups import (
    SMALL_GROUP,
    Subgroup,
    evaluate_group,
    has_small_count,
    parts,
)

# The measures in which groups are compared. On the log scale, a difference is given as a ratio.
COMPARED: dict[str, Scale] = {
    "auroc": AS_IT_IS,
    "observed_expected": LOG,
    "slope": AS_IT_IS,
    "sensitivity": AS_IT_IS,
    "specificity": AS_IT_IS,
}
WITHIN_SITES = ("auroc", "observed_expected", "slope")
BETWEEN_MODELS = ("auroc", "brier", "net_benefit")
NO_OVERLAP = "too few of the two groups are at the same sites"

Measures = dict[str, Estimate]


@dataclass(frozen=True)
class PooledGroup(Subgroup):
    """One subgroup at several sites together."""

    reference: str | None = None  # the largest group with measures; None for that group itself
    difference: Measures = field(default_factory=dict)  # from the reference group
    within_sites: Measures = field(default_factory=dict)  # the same, if there are several sites
    # By the name of each other model, the first model's value minus that one's.
    comparisons: dict[str, Measures] = field(default_factory=dict)
    curve: SmoothCurve | None = None
    added: int = 0  # in a consortium, how many hospitals' results were added up


@dataclass(frozen=True)
class PooledSubgroups:
    """The subgroups of all the internal tests together, or of all the other sites."""

    sites: tuple[str, ...]
    internal: bool
    columns: dict[str, list[PooledGroup]]


def pooled_groups(
    sample: Sample,
    site: np.ndarray,
    column: str,
    others: Mapping[str, Sample],
    resamples: int,
    limit: int,
) -> list[PooledGroup]:
    """Evaluate the subgroups by one column, in a sample all of whose rows can be scored.

    `site` numbers each row's site from 0, and `others` holds other models' risks for the same rows.
    """
    grouping, binary = sample.groups[column], sample.outcome.task == "binary"
    groups, draws, rows = list[PooledGroup](), list[dict[str, Draws]](), list[_Rows | None]()
    for index, part in parts(replace(sample, groups={}), grouping):
        group, drawn = evaluate_group(grouping.names[index], part, resamples, limit)
        chosen = grouping.of_row == index
        comparisons = {
            name: _between_models(part, other.select(chosen), resamples, limit)
            for name, other in others.items()
            if drawn
        }
        observed = binary and drawn and np.isfinite(drawn["auroc"].values[0])
        curve = smooth_curve_of(part, 0) if observed else None
        groups.append(PooledGroup(**vars(group), comparisons=comparisons, curve=curve))
        draws.append({key: drawn[key] for key in COMPARED if key in drawn})
        known = part.labels[:, 0], part.risks[:, 0], sample.patient[chosen], site[chosen]
        rows.append(_Rows(*known, part.weights()) if observed and site.any() else None)
    if (base := _reference(groups)) is None:
        return groups
    keys, intervals = WITHIN_SITES[: 1 if sample.is_score else None], resamples >= FEWEST_RESAMPLES
    for at, group in enumerate(groups):
        if at != base and group.measures:
            difference = {k: _difference(d, draws[base][k], k) for k, d in draws[at].items()}
            within = {}
            if (ours := rows[at]) and (theirs := rows[base]):
                within = {key: _within_sites(ours, theirs, key, limit) for key in keys}
            groups[at] = replace(
                group,
                reference=groups[base].name,
                difference=difference,
                within_sites={
                    key: found if intervals else replace(found, lower=None, upper=None)
                    for key, found in within.items()
                },
            )
    return groups


def _reference(groups: Sequence[Subgroup]) -> int | None:
    """Return the place of the largest group that has an AUROC."""
    measured = [
        at for at, g in enumerate(groups) if g.measures.get("auroc", _NONE).value is not None
    ]
    return max(measured, key=lambda at: groups[at].patients, default=None)


_NONE = Estimate(None)


def _difference(ours: Draws, theirs: Draws, key: str) -> Estimate:
    found = ours - theirs
    if COMPARED[key] is LOG:
        ratios = ours.values / np.where(theirs.values > 0, theirs.values, np.nan)
        found = replace(found, values=ratios)
    return found.estimate()


def _between_models(part: Sample, other: Sample, resamples: int, limit: int) -> Measures:
    both = (part.usable & other.usable).any(1)
    if not both.any() or has_small_count(part.select(both), limit):
        return {}
    other = replace(other, patient=part.patient, seed=part.seed)
    found = compare(part, other, resamples).difference
    return {key: found[key] for key in BETWEEN_MODELS if key in found}


class _Rows(NamedTuple):
    """One group's rows, as (N,) arrays."""

    labels: np.ndarray
    risks: np.ndarray
    patient: np.ndarray
    site: np.ndarray
    weights: np.ndarray  # that make up for censoring


def _within_sites(ours: _Rows, theirs: _Rows, key: str, limit: int) -> Estimate:
    """Compare two groups after weighting each row by the other group's share of its site.

    For observed/expected the share is that of the expected events, which gives Mantel and
    Haenszel's ratio. The interval comes from each patient's influence, with Student's t for the
    number of events that the weights leave.
    """
    pair, scale = (ours, theirs), COMPARED[key]
    sites = max(rows.site.max() for rows in pair) + 1
    sizes = [np.bincount(r.site, r.risks if scale is LOG else None, sites) for r in pair]
    values, worth = [], []
    influence = np.zeros(max(rows.patient.max() for rows in pair) + 1)
    for rows, opposite, sign in zip(pair, sizes[::-1], (1, -1), strict=True):
        shares = (opposite / np.maximum(sizes[0] + sizes[1], 1e-300))[rows.site]
        weights, labels = shares * rows.weights, rows.labels.astype(np.float64)
        each = (np.bincount(rows.patient, weights * side) for side in (labels, 1 - labels))
        worth.append(min(w.sum() ** 2 / max(w @ w, 1e-300) for w in each))
        if worth[-1] < max(limit, FEWEST_EVENTS):
            return Estimate(None, reason=NO_OVERLAP)
        try:
            value, moves = _WEIGHTED[key](labels, rows.risks.astype(np.float64), weights)
        except Undefined as reason:
            return Estimate(None, reason=str(reason))
        values.append(value)
        influence += sign * np.bincount(rows.patient, moves, len(influence))
    half = special.stdtrit(min(worth) - 1, (1 + LEVEL) / 2) * np.sqrt(influence @ influence)
    return Estimate(*scale.back(values[0] - values[1] + np.array([0, -half, half])).tolist())


# Each of these returns a measure of weighted rows, and each row's (N,) influence on it.


def _auroc(labels: np.ndarray, risks: np.ndarray, weights: np.ndarray) -> tuple[float, np.ndarray]:
    rank = np.unique(risks, return_inverse=True)[1]
    events, others = (weights * side / (weights @ side) for side in (labels, 1 - labels))
    at_event, at_other = np.bincount(rank, events), np.bincount(rank, others)
    below, above = at_other.cumsum() - at_other / 2, 1 - at_event.cumsum() + at_event / 2
    value = float(at_event @ below)
    return value, events * (below[rank] - value) + others * (above[rank] - value)


def _log_ratio(
    labels: np.ndarray, risks: np.ndarray, weights: np.ndarray
) -> tuple[float, np.ndarray]:
    observed, expected = weights @ labels, weights @ risks
    if not expected:
        raise Undefined("every risk is 0")
    return float(np.log(observed / expected)), weights * (labels / observed - risks / expected)


def _slope(labels: np.ndarray, risks: np.ndarray, weights: np.ndarray) -> tuple[float, np.ndarray]:
    logits = special.logit(clipped(risks))
    require_slope(labels[weights > 0], logits[weights > 0])
    design = np.stack([np.ones(len(logits)), logits - logits.mean()])
    moves = design  # at the latest point

    def derivatives(beta: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal moves
        p = special.expit(fitted := beta @ design)
        inverse = np.linalg.pinv((design * (weights * p * (1 - p))) @ design.T)
        moves = inverse @ (design * (weights * (labels - p)))
        return weights @ (np.logaddexp(0, fitted) - labels * fitted), moves.sum(1)

    beta, converged = newton(derivatives, np.zeros(2))
    if not converged:
        raise Undefined("the logistic fit does not converge")
    return float(beta[1]), moves[1]


_WEIGHTED = {"auroc": _auroc, "observed_expected": _log_ratio, "slope": _slope}


def added_groups(hospitals: Sequence[Sequence[Subgroup]]) -> list[PooledGroup]:
    """Pool one column's subgroups from the results that hospitals have published.

    A group's measures are weighted means over the hospitals that gave its counts, and it is
    compared with the reference group within those that gave both. Nothing is pooled unless one
    hospital has all the groups, since each hospital cuts a number into bands of its own.
    """
    named = [{g.name: g for g in groups if g.name != SMALL_GROUP} for groups in hospitals]
    names = max(named, key=len)
    if any(each.keys() - names.keys() for each in named):
        return []
    given = [
        {name: g for name, g in each.items() if isinstance(g.with_event, int) and g.with_event}
        for each in named
    ]
    groups = [_added(each) for name in names if (each := [h[name] for h in given if name in h])]
    if (base := _reference(groups)) is None:
        return groups
    reference = groups[base].name
    for at, group in enumerate(groups):
        pairs = [
            (h[group.name], h[reference]) for h in given if {group.name, reference} <= h.keys()
        ]
        if at != base and pairs:
            within = {key: _mean_difference(pairs, key) for key in COMPARED}
            within = {key: found for key, found in within.items() if found.value is not None}
            groups[at] = replace(group, reference=reference, within_sites=within)
    return groups


def _weight(group: Subgroup, key: str) -> float:
    """Return the denominator of a measure that is a ratio, and otherwise the number of events."""
    events, value = int(group.with_event), group.measures.get(key, _NONE).value
    if value is None:
        return 0.0
    if key == "observed_expected":
        return events / max(value, 1e-12)
    return int(group.patients) - events if key == "specificity" else events


def _added(each: Sequence[Subgroup]) -> PooledGroup:
    measures = {}
    for key in COMPARED:
        if (weights := np.array([_weight(group, key) for group in each])).all():
            measures[key] = weighted_mean([group.measures[key] for group in each], weights, key)
    patients, events = np.sum([(g.patients, g.with_event) for g in each], 0).tolist()
    return PooledGroup(each[0].name, patients, events, measures, added=len(each))


def _mean_difference(pairs: Sequence[tuple[Subgroup, Subgroup]], key: str) -> Estimate:
    """Average the hospitals' differences, taking the two groups to have different patients."""
    pairs = [pair for pair in pairs if all(_weight(group, key) for group in pair)]
    if not pairs:
        return _NONE
    weights = np.array([1 / sum(1 / _weight(group, key) for group in pair) for pair in pairs])
    shares, scale = weights / weights.sum(), COMPARED[key]
    (ours, first), (theirs, second) = (
        on_scale([group.measures[key] for group in side], scale)
        for side in zip(*pairs, strict=True)
    )
    half = Z * np.sqrt(shares**2 @ (first + second))
    ends = scale.back(shares @ (ours - theirs) + np.array([0, -half, half])).tolist()
    return Estimate(ends[0]) if np.isnan(half) else Estimate(*ends)
