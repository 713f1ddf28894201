"""Turn exact results into those that may be published, before any page or metrics are made.

A small count is hidden, and so is every count from which it could be subtracted. Measures such as a
sensitivity of 3/7 would give a hidden count away, so they are withheld with it, and so are curves.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, TypeVar

import numpy as np

from secondsite.disclosure import WITHHELD, Count, Sum, is_small, shown, small, withhold_further
from secondsite.metrics.bootstrap import Draws
from secondsite.metrics.censoring import FEW_BEGIN, FEW_REMAIN
from secondsite.metrics.counts import Counts, total_counts
from secondsite.metrics.decisions import NO_THRESHOLD
from secondsite.metrics.estimate import Estimate
from secondsite.metrics.measures import MEASURES, NOT_A_RISK
from secondsite.metrics.pooled_subgroups import NO_OVERLAP, PooledGroup
from secondsite.metrics.sample import Outcome
from secondsite.metrics.site import APART, NOT_TIMED, SiteEvidence
from secondsite.metrics.small_samples import FEWEST_EVENTS
from secondsite.metrics.stays import NO_ROWS_IN_BAND, NOT_LIKE_SEPSIS
from secondsite.metrics.subgroups import SMALL_GROUP, Subgroup
from secondsite.metrics.validation import EvaluatedSite, RoleTotal, Validation

HIDDEN = Estimate(None, reason="it could reveal a small count of patients")
# Once they are rounded, these measures do not reveal a large count that is withheld.
_NO_FRACTIONS = ("auroc", "harrell_c", "uno_c", "observed_expected", "intercept", "slope")
# At one site of several, observed/expected in two groups and in both could be solved for their
# counts, which the pooled counts would carry on to another site's small ones. These could not.
_RANKS = ("auroc", "harrell_c", "uno_c", "slope")
_SAFE_REASONS = (NO_THRESHOLD, NOT_A_RISK, NOT_TIMED, NOT_LIKE_SEPSIS, NO_ROWS_IN_BAND, APART)
_ENDINGS = ("competing", "censored", "followed")  # of the follow-up of rows without the event

Measures = dict[str, Estimate]
Group = TypeVar("Group", bound=Subgroup)
Names = frozenset[str]  # one site, or several together


class _Cell(NamedTuple):
    """The place of one count of patients in a report."""

    sites: Names
    what: str  # "patients", "events", "others", or one of `_ENDINGS`
    outcome: int = 0
    group: tuple[str, str] | None = None  # a subgroup's column and name


def published(validation: Validation) -> Validation:
    """Return the validation as it may be published under its limit.

    Its totals and its meta-analysis still rest on the exact values.
    """
    limit, outcome, sites = validation.limit, validation.outcome, validation.sites
    roles = {
        role: frozenset(site.name for site in sites if site.role == role)
        for role in dict.fromkeys(site.role for site in sites)
    }
    members = {site: frozenset([site.name]) for site in sites}
    for total in validation.totals:
        every = total is validation.overall
        members[total] = frozenset(s.name for s in sites if every or s.internal == total.internal)
    evidence = {names: site.evidence for site, names in members.items()}
    pools = {frozenset(pool.sites): pool for pool in validation.pooled_subgroups}
    for names in {*roles.values(), *pools} - evidence.keys():
        counts = total_counts([evidence[frozenset([name])].counts for name in names])
        evidence[names] = SiteEvidence(counts, {}, {}, {}, {})
    for names, pool in pools.items():
        listed = {column: list[Subgroup](groups) for column, groups in pool.columns.items()}
        evidence[names] = replace(evidence[names], subgroups=listed)
    parts = {
        names: [frozenset([name]) for name in sorted(names)]
        if names in roles.values()
        else [role for role in roles.values() if role <= names]
        for names in evidence
        if len(names) > 1
    }
    exact, cells, closed = _pooled_first(evidence, parts, roles.values(), limit)
    pooled = {name for names in pools if len(names) > 1 for name in names}
    everywhere = Counter[tuple[str, str]]()
    for site in sites:
        for cell, count in _counted(members[site], site.evidence).items():
            if cell.group and cell.what == "patients":
                everywhere[cell.group] += count
    rare = {group for group, count in everywhere.items() if is_small(count, limit)}

    def groups_at(names: Names, column: str, groups: Sequence[Group]) -> list[Group]:
        keys = _RANKS if len(names) == 1 and names <= pooled else _NO_FRACTIONS
        return [_subgroup(g, names, column, cells, exact, rare, keys, limit) for g in groups]

    def pooled_groups(names: Names, column: str) -> list[PooledGroup]:
        groups = groups_at(names, column, pools[names].columns[column])
        tiny = is_small(evidence[names].counts.patients, limit)
        return [] if tiny else _merged(_with_differences(groups))

    shown_pools = {
        names: replace(pool, columns={c: pooled_groups(names, c) for c in pool.columns})
        for names, pool in pools.items()
    }

    def hide(site: EvaluatedSite) -> EvaluatedSite:
        names = members[site]
        counts = _counts(site.evidence.counts, names, cells, limit)
        subgroups = {}
        for column, groups in site.evidence.subgroups.items():
            if role := closed.get((names, column)):  # not even which groups it has is told
                every = shown_pools[role].columns[column]
                subgroups[column] = [Subgroup(g.name, WITHHELD, WITHHELD) for g in every]
            else:
                subgroups[column] = groups_at(names, column, groups)
        # How many small groups there are, and which a tiny site has, would describe its patients.
        tiny = is_small(site.evidence.counts.patients, limit)
        subgroups = {column: [] if tiny else _merged(each) for column, each in subgroups.items()}
        beside = partial(measures_beside, counts=counts, outcome=outcome, limit=limit)
        comparisons = {name: each.published(beside) for name, each in site.comparisons.items()}
        measures = beside(site.evidence.measures)
        draws = site.evidence.draws
        if counts.hides_events and "auroc" in draws and measures["auroc"].lower is None:
            draws = {"auroc": without_resamples(measures["auroc"], len(draws["auroc"].values))}
        curves = {
            name: drawn
            for name, drawn in site.evidence.curves.items()
            if not counts.hides("patients_with_event", outcome.names.index(name))
        }
        if counts.hides("time_followed"):  # the numbers at risk would show how many were censored
            curves = {name: replace(drawn, risk_groups=[]) for name, drawn in curves.items()}
        found = SiteEvidence(
            counts,
            draws,
            measures,
            curves,
            subgroups,
            site.evidence.horizon,
            delayed_entry=site.evidence.delayed_entry,
        )
        return replace(site, evidence=found, comparisons=comparisons)

    def role_total(names: Names) -> RoleTotal:
        groups: dict[str, dict[str, Subgroup]] = defaultdict(dict)
        for cell in cells:
            if cell.sites == names and cell.group and cell.what == "patients":
                events = cells[cell._replace(what="events")]
                groups[cell.group[0]][cell.group[1]] = Subgroup(cell.group[1], cells[cell], events)
        listed = {column: list(each.values()) for column, each in groups.items()}
        return RoleTotal(_counts(evidence[names].counts, names, cells, limit), listed)

    hidden = {site: hide(site) for site in members}
    published_counts = {site.name: hidden[site].evidence.counts for site in sites}
    plots = {
        name: {
            site: plot
            for site, plot in each.items()
            if not published_counts[site].hides("patients_with_event", outcome.names.index(name))
        }
        for name, each in validation.small_plots.items()
    }
    return replace(
        validation,
        sites=[hidden[site] for site in sites],
        overall=validation.overall and hidden[validation.overall],
        together=[hidden[total] for total in validation.together],
        by_role={role: role_total(names) for role, names in roles.items()},
        pooled_subgroups=list(shown_pools.values()),
        small_plots=plots,
        exact=sites,
    )


def _pooled_first(
    evidence: Mapping[Names, SiteEvidence],
    parts: Mapping[Names, list[Names]],
    roles: Collection[Names],
    limit: int,
) -> tuple[dict[_Cell, int], dict[_Cell, Count], dict[tuple[Names, str], Names]]:
    """Return the result of `_cells`, and the sites' columns that are withheld whole, with the role.

    A site's subgroups are given only if that costs none of the counts that are pooled over its
    role, and if the totals of the sites and of the groups do not give a hidden one away together.
    """

    def attempt(without: Collection[tuple[Names, str]]) -> tuple[Any, ...]:
        closed = {(site, column): role for role, column in without for site in parts[role]}
        left = {
            names: replace(
                one, subgroups={c: g for c, g in one.subgroups.items() if (names, c) not in closed}
            )
            for names, one in evidence.items()
        }
        return *_cells(left, parts, roles, limit), closed

    def withheld(cells: Mapping[_Cell, Count]) -> Counter[tuple[Names, str]]:
        return Counter(
            (cell.sites, cell.group[0])
            for cell, count in cells.items()
            if count == WITHHELD and cell.group and (cell.sites, cell.group[0]) in pooled
        )

    pooled = {(role, c) for role in roles if len(role) > 1 for c in evidence[role].subgroups}
    found, without = attempt(()), set[tuple[Names, str]]()
    if before := withheld(found[1]):
        without = set(before - withheld(attempt(before)[1]))
        found = attempt(without) if without else found
    while solvable := {one for one in pooled - without if _solvable(found[1], *one)}:
        found = attempt(without := without | solvable)
    return found


def _solvable(cells: Mapping[_Cell, Count], role: Names, column: str) -> bool:
    """Tell whether a hidden count in a table of sites by groups follows from several of its sums.

    Take each hidden count as an edge between its site and its group. It can change with no total
    changing only if it lies on a cycle. A hidden total is an edge to the table's margin.
    """
    for what in ("patients", "events"):
        edges = [
            (cell.sites if cell.sites != role else "sites", cell.group or "groups")
            for cell, count in cells.items()
            if isinstance(count, str)
            and cell.what == what
            and not cell.outcome
            and (cell.sites == role or (len(cell.sites) == 1 and cell.sites < role))
            and (not cell.group or cell.group[0] == column)
        ]
        if any(site != "sites" and group != "groups" for site, group in _bridges(edges)):
            return True
    return False


def _bridges(edges: Sequence[tuple[Hashable, Hashable]]) -> set[tuple[Hashable, Hashable]]:
    """Return the edges that lie on no cycle: those of a spanning forest that no other one spans."""
    touching = defaultdict[Hashable, list[tuple[Hashable, Hashable]]](list)
    for edge in edges:
        for node in edge:
            touching[node].append(edge)
    paths: dict[Hashable, frozenset[tuple[Hashable, Hashable]]] = {}  # from the root of each tree
    for root in touching:
        queue = [] if root in paths else [root]
        paths.setdefault(root, frozenset())
        for node in queue:
            for edge in touching[node]:
                if (other := edge[edge[0] == node]) not in paths:
                    paths[other] = paths[node] | {edge}
                    queue.append(other)
    forest = set(chain(*paths.values()))
    return forest.difference(*(paths[a] ^ paths[b] for a, b in set(edges) - forest))


def _cells(
    evidence: Mapping[Names, SiteEvidence],
    parts: Mapping[Names, list[Names]],
    roles: Collection[Names],
    limit: int,
) -> tuple[dict[_Cell, int], dict[_Cell, Count]]:
    """Return every count of patients as it is, and as it may be published.

    `parts` says what each total adds up. The total of a role is in Table 1 or in the model's file
    too, so one of its sites is withheld in its place. A total of several roles is withheld first.
    """
    exact: dict[_Cell, int] = {}
    for names, found in evidence.items():
        exact |= _counted(names, found)
    sums = []
    by_sites = defaultdict[Names, list[_Cell]](list)
    for cell in exact:
        by_sites[cell.sites].append(cell)
    for names in sorted(parts, key=len):
        terms = defaultdict[_Cell, list[_Cell]](list)
        for cell in chain(*(by_sites[part] for part in parts[names])):
            terms[cell._replace(sites=names)].append(cell)
        for total, each in terms.items():
            if total not in exact:
                if total.group and names not in roles:  # no report has this count
                    continue
                exact[total] = sum(exact[cell] for cell in each)
                by_sites[names].append(total)
            sums.append(Sum(total, each, None if names in roles else total))
    within = defaultdict[tuple[_Cell, str], list[_Cell]](list)
    for cell in exact:
        if cell.group:
            within[cell._replace(group=None), cell.group[0]].append(cell)
    sums += [Sum(total, each) for (total, _), each in within.items()]

    cells: dict[_Cell, Count] = {}
    for cell, count in exact.items():
        patients = exact[cell._replace(what="patients", outcome=0)]
        if is_small(patients, limit):
            cells[cell] = small(limit)
        else:
            paired = cell.what in ("events", "others")
            cells[cell] = shown(count, limit, patients if paired else None)
    for names, found in evidence.items():
        counts = found.counts
        for k, others in enumerate(counts.patients_without_event):
            if is_small(others, limit) and isinstance(cells[_Cell(names, "events", k)], int):
                cells[_Cell(names, "events", k)] = WITHHELD
        each = [_Cell(names, "events", k) for k in range(len(counts.patients_with_event))]
        if len(each) > 1 and sum(counts.patients_with_event) == counts.patients:  # classes
            sums.append(Sum(_Cell(names, "patients"), each))
    ties = list(_ties(exact, evidence))
    withhold_further(cells, exact, sums, limit, ties)
    return exact, cells


def _counted(names: Names, evidence: SiteEvidence) -> dict[_Cell, int]:
    counts = evidence.counts
    found = {_Cell(names, "patients"): counts.patients}
    for k, events in enumerate(counts.patients_with_event):
        found[_Cell(names, "events", k)] = events
        found[_Cell(names, "others", k)] = counts.patients - events
    if counts.censored is not None:
        endings = counts.competing or 0, counts.censored, counts.followed
        found |= {_Cell(names, what): n for what, n in zip(_ENDINGS, endings, strict=True)}
    for column, groups in evidence.subgroups.items():
        for group in groups:
            # A hospital may have hidden these counts before it sent them.
            patients, events = (
                n if isinstance(n, int) else 1 for n in (group.patients, group.with_event)
            )
            each = {"patients": patients, "events": events, "others": patients - events}
            found |= {_Cell(names, what, 0, (column, group.name)): n for what, n in each.items()}
    return found


def _ties(
    exact: Mapping[_Cell, int], evidence: Mapping[Names, SiteEvidence]
) -> Iterator[tuple[_Cell, _Cell]]:
    """Yield the pairs of counts of which the second is hidden whenever the first is."""
    for cell in exact:
        if cell.what == "events":
            others = cell._replace(what="others")
            yield cell._replace(what="patients", outcome=0), cell
            yield others, cell
            yield cell, others
        if cell.what == "events" and cell.group:  # it counts the rarest of several outcomes
            outcomes = len(evidence[cell.sites].counts.patients_with_event)
            for k in range(outcomes if outcomes > 1 else 0):
                yield _Cell(cell.sites, "events", k), cell
    for cell, count in exact.items():
        if cell.what in _ENDINGS and count:
            for what in ("events", *_ENDINGS):
                yield cell._replace(what=what), cell


def _counts(counts: Counts, names: Names, cells: Mapping[_Cell, Count], limit: int) -> Counts:
    """Return the counts with those that are hidden replaced, as `Counts.hidden` describes."""
    hidden: dict[str, str] = {}
    patients = cells[_Cell(names, "patients")]
    few = is_small(counts.patients, limit)

    def stand_in(count: int, few: bool) -> int:
        return 1 if few else min(count, max(limit, FEWEST_EVENTS))

    found: dict[str, Any] = {
        k: list(n) if isinstance(n, list) else n for k, n in vars(counts).items()
    }
    if isinstance(patients, str):
        for name in ("patients", "stays", "rows"):
            if found[name] is not None:
                hidden[name] = patients if name == "patients" or found[name] < limit else WITHHELD
                found[name] = stand_in(counts.patients, few)
    for k in range(len(counts.patients_with_event)):
        if isinstance(label := cells[_Cell(names, "events", k)], str):
            rare = few or _is_rare(counts, k, limit)
            for name in ("patients_with_event", "patients_without_event", "rows_with_event"):
                hidden[f"{name} {k}"] = label if name == "patients_with_event" else WITHHELD
                found[name][k] = stand_in(found[name][k], rare)
            hidden[f"expected_rows {k}"], found["expected_rows"][k] = WITHHELD, 0.0
    if counts.censored is not None:
        endings = {what: cells[_Cell(names, what)] for what in _ENDINGS}
        labels = {what: n for what, n in endings.items() if isinstance(n, str)}
        if labels or hidden:
            hidden |= (
                dict.fromkeys(("followed", "time_followed", "time_possible"), WITHHELD) | labels
            )
            found |= dict.fromkeys(labels.keys() - {"followed"}, 1)
            found |= {"time_followed": 0.0, "time_possible": 0.0}
            hidden["patients_without_event 0"] = WITHHELD
            found["patients_without_event"] = [stand_in(found["patients_without_event"][0], False)]
    found["hidden"] = hidden | counts.hidden
    return Counts(**found)


def _is_rare(counts: Counts, outcome: int, limit: int) -> bool:
    """Tell whether the patients with an outcome, or those without it, are a small count."""
    events = counts.patients_with_event[outcome]
    each = events, counts.patients_without_event[outcome], counts.patients - events
    return any(is_small(count, limit) for count in each)


def measures_beside(
    measures: Mapping[str, Estimate], counts: Counts, outcome: Outcome, limit: int
) -> Measures:
    """Return a site's measures as they may stand beside its published counts."""
    if not counts.hides_events:
        return dict(measures)
    outcomes = range(len(outcome.names))
    named = enumerate(() if outcome.task == "binary" else outcome.names)
    by_outcome = {f"{key}_{name}": k for k, name in named for key in MEASURES}
    found = {}
    for key, estimate in measures.items():
        chosen = [by_outcome[key]] if key in by_outcome else outcomes
        if not any(counts.hides("patients_with_event", k) for k in chosen):
            found[key] = estimate
        elif estimate.reason in (FEW_REMAIN, FEW_BEGIN) and counts.patients >= limit:
            found[key] = Estimate(None, reason=estimate.reason)  # it tells nothing of the events
        elif any(counts.rarer(k) >= limit for k in chosen):
            found[key] = beside_withheld(key, estimate, any(map(counts.has_enough, chosen)))
        else:
            main = key == "auroc" or (key in by_outcome and key.startswith("auroc"))
            found[key] = beside_small(estimate, counts.patients if main else 0, limit)
    return found


def beside_withheld(key: str, estimate: Estimate, bootstrapped: bool) -> Estimate:
    """Return a measure as it may stand beside a withheld count that is not itself small.

    An interval that is not `bootstrapped` follows from the count by a formula.
    """
    if estimate.value is None or not key.startswith(_NO_FRACTIONS):
        return _hidden(estimate)
    ends = (estimate.lower, estimate.upper) if bootstrapped and estimate.value not in (0, 1) else ()
    lower, upper = (None if end is None else round(end, 3) for end in ends or (None, None))
    return Estimate(round(estimate.value, 3), lower, upper)


def beside_small(estimate: Estimate, patients: int, limit: int) -> Estimate:
    """Return the AUROC of this many patients, of whom a small count have the event or lack it.

    It is a multiple of one over the number of their pairs. Rounded to two decimals it fits any
    count with a hundred pairs, so it is given if at least half of the small counts have that many.
    For any other measure, `patients` is 0.
    """
    if estimate.value is None or limit // 2 * (patients - limit) < 100:
        return _hidden(estimate)
    return Estimate(round(estimate.value, 2))


def _hidden(estimate: Estimate) -> Estimate:
    """Keep only a reason that says nothing of the patients."""
    return Estimate(None, reason=estimate.reason) if estimate.reason in _SAFE_REASONS else HIDDEN


def measures_of(
    measures: Mapping[str, Estimate], patients: int, events: int, limit: int
) -> Measures:
    """Return the measures of some patients, of whom `events` have the event, as they may be
    published where no total is."""
    if not is_small(patients, limit) and isinstance(shown(events, limit, patients), int):
        return dict(measures)
    return {k: beside_small(e, patients if k == "auroc" else 0, limit) for k, e in measures.items()}


def without_resamples(estimate: Estimate, size: int) -> Draws:
    """Return `size` draws that hold nothing but the estimate."""
    values = np.full(size, np.nan)
    values[0] = np.nan if estimate.value is None else estimate.value
    limits = None
    if estimate.lower is not None and estimate.upper is not None:
        limits = estimate.lower, estimate.upper
    return Draws(values, estimate.reason, unreliable=True, limits=limits)


def _merged(groups: list[Group]) -> list[Group]:
    """Let one entry stand for all the groups that are too small to be named."""
    named = [group for group in groups if group.name != SMALL_GROUP]
    if len(named) == len(groups):
        return groups
    return [*named, type(groups[0])(SMALL_GROUP, WITHHELD, WITHHELD)]


def _subgroup(
    group: Group,
    names: Names,
    column: str,
    cells: Mapping[_Cell, Count],
    exact: Mapping[_Cell, int],
    rare: Collection[tuple[str, str]],
    keys: tuple[str, ...],
    limit: int,
) -> Group:
    """Return a subgroup as it may be published. Beside a withheld count it has only these `keys`.

    The name of a group that is `rare` at all the sites together may be one patient's value.
    """
    cell = _Cell(names, "patients", 0, (column, group.name))
    given = group.patients, group.with_event
    patients, events = (
        before if isinstance(before, str) else cells[cell._replace(what=what)]
        for what, before in zip(("patients", "events"), given, strict=True)
    )
    measures = group.measures
    if isinstance(events, str):
        rarer = min(exact[cell._replace(what=what)] for what in ("events", "others"))
        measures = {
            key: beside_withheld(key, estimate, rarer >= FEWEST_EVENTS)
            for key, estimate in measures.items()
            if key.startswith(keys) and rarer >= limit
        }
    name = SMALL_GROUP if patients == small(limit) and cell.group in rare else group.name
    return replace(group, name=name, patients=patients, with_event=events, measures=measures)


def _with_differences(groups: list[PooledGroup]) -> list[PooledGroup]:
    """Leave to published groups only the differences and curves that their measures allow.

    A difference within sites is always rounded, since it depends on each site's counts.
    """

    def allowed(found: Measures, *of: PooledGroup, rounded: bool = False) -> Measures:
        kept = {key: e for key, e in found.items() if all(key in one.measures for one in of)}
        if not rounded and all(isinstance(one.with_event, int) for one in of):
            return kept
        return {
            key: e if e.reason == NO_OVERLAP else beside_withheld(key, e, True)
            for key, e in kept.items()
        }

    by_name, found = {group.name: group for group in groups}, []
    for group in groups:
        reference = by_name.get(group.reference or "", group)
        found.append(
            replace(
                group,
                reference=group.reference if group.measures and reference.measures else None,
                difference=allowed(group.difference, group, reference),
                within_sites=allowed(group.within_sites, group, reference, rounded=True),
                comparisons={name: allowed(one, group) for name, one in group.comparisons.items()},
                curve=group.curve if group.measures else None,
            )
        )
    return found
