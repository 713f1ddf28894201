"""The section on subgroups, and what the summary, the Methods and metrics.json say of them."""

from collections.abc import Iterator, Sequence
from functools import partial
from statistics import NormalDist
from typing import TYPE_CHECKING, NamedTuple

from secondsite.errors import listed
from secondsite.metrics.bootstrap import LEVEL
from secondsite.metrics.calibration import SmoothCurve
from secondsite.metrics.estimate import Estimate
from secondsite.metrics.measures import MEASURES
from secondsite.metrics.meta_analysis import LOG, on_scale
from secondsite.metrics.pooled_subgroups import (
    BETWEEN_MODELS,
    COMPARED,
    NO_OVERLAP,
    WITHIN_SITES,
    PooledGroup,
    PooledSubgroups,
)
from secondsite.metrics.subgroups import Subgroup
from secondsite.metrics.validation import Validation
from secondsite.report.across import FAULTS
from secondsite.report.calibration import frame
from secondsite.report.canvas import draw, label, line_style
from secondsite.report.figures import MOST_CURVES, MOST_FIGURES
from secondsite.report.page import Cell, Figure, ReportTable, Row, Section
from secondsite.report.tables import defined_keys, listed_sites
from secondsite.report.words import cell, count_text, counted, joined, suppression

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# However many patients there are, the summary names no group for less than these: a difference in
# AUROC, and a distance from 1 of observed/expected or of the slope.
LEAST_AUROC, LEAST_MISCALIBRATION = 0.02, 0.1
MOST_NAMED = 2  # groups in one sentence of the summary


def subgroup_section(validation: Validation) -> Section | None:
    if not any(site.evidence.subgroups for site in validation.sites):
        return None
    tables = [_measures(validation), _differences(validation), _comparisons(validation)]
    return Section(
        "Subgroups",
        [" ".join(sentences) for sentences in _text(validation) if sentences],
        tables=[table for table in tables if table.rows],
        figures=_figures(validation),
    )


def _groups(pools: Sequence[PooledSubgroups]) -> Iterator[tuple[PooledSubgroups, str, PooledGroup]]:
    for pool in pools:
        for column, groups in pool.columns.items():
            yield from ((pool, column, group) for group in groups)


def _text(validation: Validation) -> list[list[str]]:
    pools = validation.pooled_subgroups
    several = [group for pool, _, group in _groups(pools) if len(pool.sites) > 1]
    groups, first, second = [group for *_, group in _groups(pools)], [], []
    if any(0 < group.added < len(pool.sites) for pool, _, group in _groups(pools)):
        first.append(
            "Each subgroup is added up over the hospitals that could give its counts and had an "
            "event in it. Leaving out those with few events tends to raise observed/expected."
        )
    elif several:
        first.append("Each subgroup takes its patients from all the sites together.")
    if several and len(pools) > 1:
        first.append("Internal tests are kept apart from the other sites.")
    first += [*suppression(validation.limit), "A subgroup with a small count has no measures."]
    if validation.outcome.task != "binary":
        first.append("The count of patients with the event refers to the rarest outcome.")
    if any(group.reference for group in groups):
        second.append(
            "Each group is compared with the largest one that has an AUROC. A lower AUROC need not "
            "be the model's fault, since patients who are more alike are harder to rank."
        )
    if any(group.reference for group in several):
        second.append(
            "Where the groups come from different sites, a difference between them may be one "
            "between those sites."
        )
        if any(group.within_sites for group in several):
            second.append("The rows “within sites” remove that, by using the same mix of sites.")
    return [first, second]


def _heading(
    validation: Validation, pool: PooledSubgroups, group: PooledGroup | None = None
) -> str:
    """Name the patients of a pool, or those of its sites that a consortium's group rests on."""
    sites = [site for site in validation.sites if site.name in pool.sites]
    if len(sites) == 1:
        return sites[0].heading
    sites = [site for site in sites if site.evidence.counts.patients] or sites
    size = f"{group.added} of " if group and 0 < group.added < len(sites) else ""
    kind = validation.internal_kind if pool.internal else "site"
    if not pool.internal and {site.role for site in sites} == {"external"}:
        kind = "external site"
    simulated = " (simulated)" * any(site.simulated for site in sites)
    return f"{size}{counted(len(sites), kind)} together{simulated}"


def _cells(found: dict[str, Estimate], keys: Sequence[str]) -> list[str | Cell]:
    return [cell(found[key], key) if key in found else "–" for key in keys]


def _measures(validation: Validation) -> ReportTable:
    """Tabulate the pooled subgroups. A page shows a site's own only if they are not pooled."""
    pools = [pool for pool in validation.pooled_subgroups if len(pool.sites) > 1]
    pooled = {(name, column) for pool in pools for name in pool.sites for column in pool.columns}
    shown = [(_heading(validation, p, g), column, g) for p, column, g in _groups(pools)]
    first, later = list[tuple[str, str, Subgroup]](shown), list[tuple[str, str, Subgroup]]()
    for site in listed_sites(validation):
        for column, groups in site.evidence.subgroups.items():
            apart = (site.name, column) not in pooled and site in validation.shown
            (first if apart else later).extend((site.heading, column, group) for group in groups)
    keys = defined_keys(list(COMPARED), [group.measures for *_, group in first + later])
    rows: list[Row] = [
        [
            where,
            f"{column}: {group.name}",
            *map(count_text, (group.patients, group.with_event)),
            *_cells(group.measures, keys),
        ]
        for where, column, group in first + later
    ]
    header = ["Site", "Subgroup", "Patients", "With the event", *(MEASURES[k].name for k in keys)]
    note = "The file has each site's own subgroups too." if later else ""
    return ReportTable("subgroups", "Performance by subgroup", header, rows, note, None, len(first))


def _differences(validation: Validation) -> ReportTable:
    entries = []
    for pool, column, group in _groups(validation.pooled_subgroups):
        where, name = _heading(validation, pool), f"{column}: {group.name}"
        within = (
            f"Within sites{f' ({validation.internal_kind}s)' * pool.internal}"
            if pool.sites[1:]
            else where
        )
        for basis, found in ((where, group.difference), (within, group.within_sites)):
            if found:
                entries.append(([name, group.reference or "", basis], found))
    keys = defined_keys(list(COMPARED), [found for _, found in entries])
    rows: list[Row] = []
    for start, found in entries:
        apart = {key for key, estimate in found.items() if estimate.reason == NO_OVERLAP}
        if apart == found.keys():  # the reason is given once
            found = {"auroc": found["auroc"]}
        rows.append([*start, *_cells(found, keys)])
    names = (f"{MEASURES[k].name}, {'ratio' if COMPARED[k] is LOG else 'difference'}" for k in keys)
    caption = "Each subgroup minus its reference group, or divided by it"
    note = ""
    if any(estimate.lower is not None for _, found in entries for estimate in found.values()):
        note = "The 95% intervals do not allow for the number of comparisons."
        each = (found[key] for _, found in entries for key in keys if key in found)
        if any(estimate.value is not None and estimate.lower is None for estimate in each):
            note += " A difference that rests on too few patients has no interval."
    header = ["Subgroup", "Reference", "Site", *names]
    return ReportTable("subgroup_differences", caption, header, rows, note)


def _comparisons(validation: Validation) -> ReportTable:
    entries = [
        ([_heading(validation, pool), f"{column}: {group.name}", model], found)
        for pool, column, group in _groups(validation.pooled_subgroups)
        for model, found in group.comparisons.items()
        if found
    ]
    keys = defined_keys(BETWEEN_MODELS, [found for _, found in entries])
    rows: list[Row] = [[*start, *_cells(found, keys)] for start, found in entries]
    header = ["Site", "Subgroup", "Other model", *(f"{MEASURES[k].name}, difference" for k in keys)]
    caption = f"The model “{''.join(validation.compared[:1])}” minus the other, in each subgroup"
    return ReportTable("subgroup_comparisons", caption, header, rows)


def _figures(validation: Validation) -> list[Figure]:
    """Draw the groups' calibration curves by each column, where two or more have one."""

    def plot(curves: dict[str, SmoothCurve], axes: "Axes") -> None:
        for index, (name, curve) in enumerate(curves.items()):
            style = line_style(index)
            band = curve.risk, curve.lower, curve.upper
            axes.fill_between(*band, color=style["color"], alpha=0.12, linewidth=0)
            axes.plot(curve.risk, curve.observed, label=label(name), **style)
        frame(axes, list(curves.values()))

    figures = list[Figure]()
    for pool in validation.pooled_subgroups:
        for column, groups in pool.columns.items():
            curves = {group.name: group.curve for group in groups if group.curve}
            for start in range(0, len(curves) if len(curves) > 1 else 0, MOST_CURVES):
                caption = (
                    f"Calibration by {column}: {_heading(validation, pool)}. The shaded bands are "
                    "pointwise 95% confidence intervals."
                )
                if len(curves) < len(groups):
                    caption += " A group with too few events, or with equal risks, has no curve."
                some = dict(list(curves.items())[start : start + MOST_CURVES])
                name = f"subgroup_calibration_{len(figures) + 1}"
                figures.append(draw(name, caption, partial(plot, some), 4.0))
    return figures[:MOST_FIGURES]


class _Test(NamedTuple):
    """One measure in a group and in its reference group."""

    column: str
    pair: tuple[PooledGroup, PooledGroup]
    key: str
    z: float  # of their difference
    by_site: bool  # whether the difference may be one between sites


def _z(difference: Estimate | None, key: str) -> float | None:
    """Return a difference in standard errors, which the width of its interval gives."""
    if not difference or difference.lower is None or difference.lower == difference.upper:
        return None
    value, variance = on_scale([difference], COMPARED[key])
    return float(value[0] / variance[0] ** 0.5)


def _tests(validation: Validation) -> Iterator[_Test]:
    """Yield the comparisons that have an interval, at the sites that the summary describes."""
    pools = validation.pooled_subgroups
    for pool, column, group in _groups([p for p in pools if not p.internal] or pools):
        reference = next((g for g in pool.columns[column] if g.name == group.reference), None)
        for key in WITHIN_SITES if reference else ():
            z = _z((group.difference or group.within_sites).get(key), key)
            if reference and z is not None and key in group.measures.keys() & reference.measures:
                within = _z(group.within_sites.get(key), key) or 0
                confirmed = within * z > 0 and abs(within) > _critical(1)
                by_site = len(pool.sites) > 1 and not confirmed
                yield _Test(column, (group, reference), key, z, by_site)


def _critical(tests: int) -> float:
    return NormalDist().inv_cdf(1 - (1 - LEVEL) / 2 / tests)


def subgroup_cautions(validation: Validation) -> list[str]:
    """Name the groups in which the model ranks worse or is miscalibrated, in two sentences at most.

    A group is named only if it differs from another after Bonferroni's correction for all the
    comparisons, so a fault that all the groups share names none.
    """
    tests = sorted(_tests(validation), key=lambda test: -abs(test.z))
    worse, off = dict[str, str](), dict[str, str]()
    for test in (test for test in tests if abs(test.z) > _critical(len(tests))):
        low, high = test.pair[:: 1 if test.z < 0 else -1]
        values = [group.measures[test.key].value or 0 for group in (low, high)]
        doubt = ", which may be a difference between sites" * test.by_site
        if test.key == "auroc":
            if values[1] - values[0] >= LEAST_AUROC:
                name, other = (f"{test.column}: {listed([group.name])}" for group in (low, high))
                detail = f"AUROC {values[0]:.2f}, against {values[1]:.2f} in “{other}”{doubt}"
                worse.setdefault(name, f"“{name}” ({detail})")
            continue
        what = "slope" if test.key == "slope" else "observed/expected"
        for group, value, side, words in zip(
            (low, high), values, (-1, 1), FAULTS[test.key], strict=True
        ):
            if side * (value - 1) >= LEAST_MISCALIBRATION and group.measures[test.key].excludes(1):
                name = f"{test.column}: {listed([group.name])}"
                off.setdefault(name, f"{words} in “{name}” ({what} {value:.2f}{doubt})")
    sentences = []
    if worse:
        sentences.append(f"The model ranks patients less well in {_some(worse, 'less well')}.")
    if off:
        sentences.append(f"Predicted risks are {_some(off, 'miscalibrated')}.")
    return sentences


def _some(phrases: dict[str, str], likewise: str) -> str:
    named, more = list(phrases.values())[:MOST_NAMED], len(phrases) - MOST_NAMED
    return joined(
        [*named, f"{likewise} in {counted(more, 'more subgroup')}"] if more > 0 else named
    )


def subgroup_methods(validation: Validation) -> list[str]:
    """Return the paragraph of the Methods on what was computed for subgroups, if anything was."""
    every = list(_groups(validation.pooled_subgroups))
    groups, sentences = [group for *_, group in every], []
    several = [group for pool, _, group in every if len(pool.sites) > 1]
    if any(group.added for group in several):
        sentences.append(
            "A subgroup's measures over several hospitals are means of theirs, weighted by "
            "expected events for observed/expected, by patients without the event for the "
            "specificity, and otherwise by patients with it."
        )
    if any(group.added and group.within_sites for group in groups):
        sentences.append(
            "Subgroups are compared within each hospital that gave both, as if they shared no "
            "patient. The differences are averaged, and have normal intervals."
        )
    if any(e.lower is not None for group in groups for e in group.difference.values()):
        sentences.append(
            "Differences between subgroups have percentile intervals from the same resamples of "
            "patients. These are drawn within each subgroup, unless some patient has rows in two."
        )
    within = [e for g in several if not g.added for e in g.within_sites.values()]
    if any(estimate.value is not None for estimate in within):
        ratio = (
            " or, for observed/expected, of its expected events, which gives Mantel and Haenszel's "
            "ratio"
        )
        sentences.append(
            "For a difference within sites, each row is weighted by the other group's share of its "
            f"site's rows{ratio * (not validation.is_score)}."
        )
        if any(estimate.lower is not None for estimate in within):
            sentences.append("Its interval comes from the patients' influence functions.")
        if validation.horizon is not None and not validation.is_score:
            sentences.append("The slope there is that of a weighted logistic regression.")
    if (tests := len(list(_tests(validation)))) > 1:
        sentences.append(
            "The summary names a subgroup only if it differs from another after a Bonferroni "
            f"correction for {counted(tests, 'comparison')}."
        )
    return [" ".join(sentences)] if sentences else []


def subgroup_metrics(validation: Validation) -> dict[str, object]:
    """Return the key of metrics.json for the pooled subgroups, if there are any."""

    def entry(group: PooledGroup) -> dict[str, object]:
        left_out = ("curve",) if group.added else ("curve", "added")
        return {name: value for name, value in vars(group).items() if name not in left_out}

    pools = {
        "internal_tests" if pool.internal else "sites": {
            "names": pool.sites,
            "by": {column: list(map(entry, groups)) for column, groups in pool.columns.items()},
        }
        for pool in validation.pooled_subgroups
    }
    return {"pooled_subgroups": pools} if pools else {}
