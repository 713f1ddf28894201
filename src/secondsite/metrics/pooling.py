"""Add to a validation what needs several sites' rows at once: the pooled subgroups and the pooled
calibration curve, and the small plots that show how the sites differ from it.

Internal tests are never pooled with other sites. A consortium has no rows, and gets what can be
worked out from its hospitals' results.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from secondsite.metrics import special
from secondsite.metrics.calibration import SmallPlot, clipped, design_effect
from secondsite.metrics.meta_analysis import FEWEST_SITES
from secondsite.metrics.pooled_curve import Bands, PooledCurve, pooled_curve
from secondsite.metrics.pooled_subgroups import PooledSubgroups, added_groups, pooled_groups
from secondsite.metrics.sample import Sample
from secondsite.metrics.site import small_plot
from secondsite.metrics.small_samples import FEWEST_EVENTS, rarer_count
from secondsite.metrics.subgroups import Subgroup
from secondsite.metrics.validation import EvaluatedSite, Validation, by_size

MOST_PLOTS = 36  # sites that get a small plot
SPARE = 12  # further plots, which take the place of any whose site has a count withheld
BANDS = 40  # of risk, so narrow that each row can be taken to have its band's mean


def with_pooled(
    validation: Validation,
    samples: Mapping[str, Sample],
    others: Mapping[str, Mapping[str, Sample]],
) -> Validation:
    """Return the exact results with the pooled ones. `others` has other models' samples.

    A site that is the only one of its kind gets its own subgroups here too.
    """
    limit, subgroups, filled = validation.limit, [], {}
    for sites in _kinds(validation):
        names = sorted(site.name for site in sites)  # so that their order changes no interval
        if not samples[names[0]].groups:
            continue
        sample = _joined([samples[name] for name in names])
        rows, sample = np.any(sample.usable, axis=1), sample.scorable()
        site = np.repeat(np.arange(len(names)), [len(samples[name].patient) for name in names])[
            rows
        ]
        theirs = {m: _joined([o[name] for name in names]).select(rows) for m, o in others.items()}
        columns = {
            column: pooled_groups(sample, site, column, theirs, validation.resamples, limit)
            for column in sample.groups
        }
        subgroups.append(PooledSubgroups(tuple(names), sites[0].internal, columns))
        if len(sites) == 1:
            own = {
                column: [Subgroup(g.name, g.patients, g.with_event, g.measures) for g in groups]
                for column, groups in columns.items()
            }
            filled[sites[0]] = replace(sites[0], evidence=replace(sites[0].evidence, subgroups=own))
    validation = replace(validation, sites=[filled.get(one, one) for one in validation.sites])
    curves, plots = {}, dict[str, dict[str, SmallPlot]]()
    if len(samples) >= FEWEST_SITES and not validation.is_score:
        scorable = {name: replace(one, groups={}).scorable() for name, one in samples.items()}
        outside = [scorable[n] for n in sorted(s.name for s in validation.sites if not s.internal)]
        for k, outcome in enumerate(validation.outcome.names):
            if curve := curve_of_samples(outside, k, limit):
                curves[outcome] = curve
            plots[outcome] = {}
            for one in _plotted(validation):
                if (
                    len(plots[outcome]) < SPARE + MOST_PLOTS
                    and one.evidence.counts.rarer(k) >= limit
                ):
                    plot = small_plot(scorable[one.name], k, limit)
                    plots[outcome] |= {one.name: plot} if plot else {}
    return replace(validation, pooled_subgroups=subgroups, pooled_curves=curves, small_plots=plots)


def with_added(validation: Validation) -> Validation:
    """Return a consortium's published results with what can be pooled from them."""
    subgroups, curves, plots = [], {}, dict[str, dict[str, SmallPlot]]()
    for sites in _kinds(validation):
        each = [site.evidence.subgroups for site in sites]
        columns = {
            column: groups
            for column in dict.fromkeys(column for found in each for column in found)
            if (groups := added_groups([found.get(column, []) for found in each]))
        }
        if columns:
            names = tuple(site.name for site in sites)
            subgroups.append(PooledSubgroups(names, sites[0].internal, columns))
    for outcome in validation.outcome.names:
        sent = {
            site: plot
            for site in _plotted(validation)
            if (drawn := site.evidence.curves.get(outcome)) and (plot := drawn.calibration)
        }
        smooth = [(s.name, SmallPlot(p.smooth, p.groups)) for s, p in sent.items() if p.smooth]
        plots[outcome] = dict(smooth[:MOST_PLOTS])
        outside = [
            np.stack([plot.groups[0], plot.sizes, plot.groups[1]])
            for site, plot in sent.items()
            if not site.internal and plot.sizes is not None
        ]
        if len(outside) >= FEWEST_SITES:
            most = max(bands.shape[1] for bands in outside)
            padded = [np.pad(bands, ((0, 0), (0, most - bands.shape[1]))) for bands in outside]
            if curve := pooled_curve(Bands(*np.stack(padded, 1))):
                curves[outcome] = curve
    return replace(validation, pooled_subgroups=subgroups, pooled_curves=curves, small_plots=plots)


def _kinds(validation: Validation) -> Iterator[list[EvaluatedSite]]:
    """Yield the sites that are not internal tests, and then those that are."""
    for internal in (False, True):
        if sites := [site for site in validation.sites if site.internal == internal]:
            yield sites


def _plotted(validation: Validation) -> list[EvaluatedSite]:
    """Return the sites in the order in which they get a small plot."""
    return [site for sites in _kinds(validation) for site in by_size(sites)]


def _joined(samples: Sequence[Sample]) -> Sample:
    """One site keeps its own resamples, so that its subgroups have one set of intervals."""
    return Sample.joined(samples) if len(samples) > 1 else samples[0]


def curve_of_samples(samples: Sequence[Sample], outcome: int, limit: int) -> PooledCurve | None:
    """Fit the pooled curve to the sites' scorable rows, if they have enough events between them.

    A site is left out only if it has no rows, or if its follow-up does not reach the horizon.
    """
    each = [
        sample
        for sample in samples
        if sample.usable[:, outcome].any()
        and (sample.follow_up is None or not sample.followed().why_unobserved)
    ]
    if len(each) < FEWEST_SITES:
        return None
    every, weights = Sample.joined(each), np.concatenate([one.weights() for one in each])
    site = np.repeat(np.arange(len(each)), [len(one.patient) for one in each])
    rows = every.usable[:, outcome] & (weights > 0)
    labels, risks = (a[rows, outcome].astype(np.float64) for a in (every.labels, every.risks))
    patient, site, weights = every.patient[rows], site[rows], weights[rows]
    if rarer_count(labels, patient) < max(limit, FEWEST_EVENTS):
        return None
    # Half of the edges are quantiles. The others are evenly spaced, to keep the outer bands narrow.
    logits = special.logit(clipped(risks))
    quantiles = np.quantile(logits, np.linspace(0, 1, BANDS // 2 + 1)[1:-1])
    low, high = np.quantile(logits, [0.001, 0.999])
    even = np.linspace(low, high, BANDS // 2)
    cell = site * BANDS + np.searchsorted(np.sort(np.r_[quantiles, even]), logits)
    size, expected, events = (
        np.bincount(cell, weights * column, len(each) * BANDS).reshape(-1, BANDS)
        for column in (1, risks, labels)
    )
    worth, size = size / design_effect(labels, risks, patient, weights), size.clip(min=1e-300)
    return pooled_curve(Bands(expected / size, worth, events / size))
