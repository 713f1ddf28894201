"""Table 1 by site: the outcome and the characteristics, with a column for each site.

Its rows add up to those of Table 1, and some of its counts are also among the sites' counts and
subgroups. All those are already published, so only this table can withhold what would undo them.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from secondsite.disclosure import WITHHELD, Count, Sum, is_small, shown, small, withhold_further
from secondsite.metrics.counts import Counts
from secondsite.metrics.validation import MOST_APART, EvaluatedSite, Role, Validation
from secondsite.report.page import ReportTable, Row
from secondsite.report.table_one import (
    MISSING,
    MOST_ROWS,
    PANEL,
    Characteristics,
    TableOne,
    Totals,
    Variable,
)
from secondsite.report.words import count_text

LARGEST = 2 * PANEL - 1  # of many sites with one role, these many have columns of their own

Place = tuple[int, object]  # a category, or -1 for all of them, and a column or a total
# What the rest of the report says of each category at a site: a count, a hidden count, or None if
# nothing is hidden of it. There is no such list if the report does not count the variable there.
Elsewhere = Callable[[EvaluatedSite], Sequence[Count | None] | None]


@dataclass(frozen=True)
class _Column:
    """One site, or the rest of those that have its role."""

    heading: str
    role: Role | None
    sites: list[EvaluatedSite]
    mask: np.ndarray  # (units,)
    all_scored: bool  # whether its sites' results are of all their patients, and not of a test part

    @property
    def has_unscored(self) -> bool:
        return not self.all_scored or any(
            s.evidence.counts.patients_without_risk for s in self.sites
        )


def table_one_by_site(
    found: Characteristics, whole: TableOne, validation: Validation
) -> ReportTable | None:
    """Tabulate the units of Table 1 by site, unless no site could have a column of its own."""
    limit = validation.limit
    columns = [column for role in whole.roles for column in _columns(found, role, validation)]
    if len(columns) < 2 or all(len(column.sites) > 1 for column in columns):
        return None
    masks = [column.mask for column in columns]
    rows: list[Row] = [[f"{found.unit.capitalize()}s", *(count_text(int(m.sum())) for m in masks)]]
    if len(whole.roles) > 1:
        rows.insert(0, ["Among the", *(found.roles[column.role].lower() for column in columns)])
    for variable, of_counts in _outcomes(found, validation):
        totals = _outcome_totals(variable, of_counts, found, whole, validation)
        cells = _publishable(totals, columns, partial(_in_counts, of_counts), limit)
        lines = variable.rows(masks, cells, limit)
        rows += [[variable.name, *lines[0][1:]], *lines[1:]] if variable.yes_or_no else lines
    for totals in whole.totals:
        cells = _publishable(totals, columns, partial(_in_subgroups, totals.variable), limit)
        rows += totals.variable.rows(masks, cells, limit)
    note = f"These are the {found.unit}s of Table 1, described in the same way."
    if not all(column.all_scored for column in columns):
        note += " They include each site's training and tune parts."
    if any(len(column.sites) > 1 for column in columns):
        note += " The smaller sites, and any whose size is hidden, are taken together."
    if found.censored.any():
        note += " The percentage with the event does not allow for censoring."
    header = ["Characteristic", *(column.heading for column in columns)]
    return ReportTable("table_1_by_site", "Table 1 by site", header, rows, note, PANEL, MOST_ROWS)


def _columns(found: Characteristics, role: Role | None, validation: Validation) -> list[_Column]:
    """Give each site of a role a column, and one to those that are hidden or not among the largest.

    That one is never a single hidden site, nor a small count.
    """
    limit, all_scored = validation.limit, found.all_scored(role)
    place = {name: at for at, name in enumerate(found.sites)}
    sizes = np.bincount(found.site, minlength=len(place))
    members = [s for s in validation.sites if s.role == role and sizes[place[s.name]]]

    def size(site: EvaluatedSite) -> int:
        return int(sizes[place[site.name]])

    def may_show(sites: list[EvaluatedSite]) -> bool:
        counts, total = [site.evidence.counts for site in sites], sum(map(size, sites))
        if any(each.hides("patients") for each in counts):
            return len(sites) > 1 and not is_small(total, limit)
        unscored = 0 if all_scored else total - sum(each.patients for each in counts)
        return not (is_small(total, limit) or is_small(unscored, limit))

    def column(sites: list[EvaluatedSite]) -> _Column:
        kind = found.roles[role].lower() if len(found.roles) > 1 and role else "sites"
        several = f"{len(sites):,} {'other ' * bool(apart)}{kind}"
        mask = np.isin(found.site, [place[site.name] for site in sites])
        return _Column(sites[0].name if len(sites) == 1 else several, role, sites, mask, all_scored)

    apart = sorted((s for s in members if may_show([s])), key=lambda s: (-size(s), s.name))
    apart = apart[:LARGEST] if len(members) > MOST_APART else apart
    rest = [site for site in members if site not in apart]
    while rest and apart and not may_show(rest):
        rest.append(apart.pop())
    if len(members) <= MOST_APART:
        apart = [site for site in members if site in apart]
    return [column(sites) for sites in (*([site] for site in apart), rest) if sites]


def _outcomes(
    found: Characteristics, validation: Validation
) -> Iterator[tuple[Variable, Callable[[Counts], list[Count | None]]]]:
    """Yield each outcome as a variable, with what some published counts say of its categories."""
    outcome, labels = validation.outcome, found.labels

    def of_classes(counts: Counts) -> list[Count | None]:
        return [*(counts.shown("patients_with_event", k) for k in range(labels.shape[1])), None]

    def of_event(k: int, counts: Counts) -> list[Count | None]:
        events = counts.shown("patients_with_event", k)
        return [WITHHELD if isinstance(events, str) else counts.patients - events, events, None]

    if outcome.task == "classes":
        yield Variable("Class", [*outcome.names, MISSING], (labels == 1).argmax(1)), of_classes
        return
    for k, name in enumerate(outcome.names):
        heading = "With the event" if outcome.task == "binary" else f"With {name}"
        category = np.nan_to_num(labels[:, k], nan=2).astype(np.uint8)
        yield Variable(heading, ["0", "1", MISSING], category, yes_or_no=True), partial(of_event, k)


def _outcome_totals(
    variable: Variable,
    of_counts: Callable[[Counts], list[Count | None]],
    found: Characteristics,
    whole: TableOne,
    validation: Validation,
) -> Totals:
    """Return each role's outcomes as far as its published counts allow them to be known."""
    by_role, limit = {}, validation.limit
    for role, mask in whole.roles.items():
        scored, counts = validation.by_role[role].counts, variable.counts([mask])[:, 0].tolist()
        pairs = list(zip(counts, of_counts(scored), strict=True))
        cells = [shown(count, limit, sum(counts)) for count in counts]
        unscored = not found.all_scored(role) or scored.patients_without_risk
        if any(
            isinstance(given, str)
            or (unscored and given is not None and is_small(n - given, limit))
            for n, given in pairs
        ):
            cells = [WITHHELD if given is not None else shown(n, limit) for n, given in pairs]
        by_role[role] = cells
    return Totals(variable, None, by_role)


def _in_counts(
    of_counts: Callable[[Counts], list[Count | None]], site: EvaluatedSite
) -> list[Count | None]:
    return of_counts(site.evidence.counts)


def _in_subgroups(variable: Variable, site: EvaluatedSite) -> list[Count | None] | None:
    """Return what a site's subgroups say of each category, if the variable forms subgroups."""
    by_column = {name.casefold(): groups for name, groups in site.evidence.subgroups.items()}
    if (groups := by_column.get(variable.name.casefold())) is None:
        return None
    sizes = {group.name.casefold(): group.patients for group in groups}
    hidden = site.evidence.counts.hides("patients") or str in map(type, sizes.values())
    if variable.values is not None:  # its subgroups are bands, and those who lack it
        missing = sizes.get(MISSING, 0) if groups or not hidden else WITHHELD
        return [WITHHELD if isinstance(missing, str) else None, missing]
    other = WITHHELD if hidden else None
    return [sizes.get(name.casefold(), other) for name in variable.categories]


def _publishable(
    totals: Totals, columns: Sequence[_Column], elsewhere: Elsewhere, limit: int
) -> list[list[Count]]:
    """Return the (categories, columns) counts of a variable as they may be published.

    Columns that only repeat what is published need no protection, and can give none. If the others
    cannot protect a count without a total's being withheld, they show no count of the variable.
    """
    counts = totals.variable.counts([column.mask for column in columns])
    rows, places = (range(size) for size in counts.shape)
    exact: dict[Place, int] = {(row, at): int(counts[row, at]) for row in rows for at in places}
    cells: dict[Place, Count] = {}
    roles = {role: [at for at in places if columns[at].role == role] for role in totals.by_role}
    new = []
    for role, own in roles.items():
        each, repeated = _at_first(
            counts[:, own], [columns[at] for at in own], totals.by_role[role], elsewhere, limit
        )
        cells |= {(row, at): each[n][row] for n, at in enumerate(own) for row in rows}
        new += [] if repeated else own
    sums = []
    for at in places:
        cells[-1, at] = exact[-1, at] = int(counts[:, at].sum())
        spare = None if totals.variable.unlisted is None else (totals.variable.unlisted, at)
        sums.append(Sum[Place]((-1, at), [(row, at) for row in rows], spare))
    for name, own, given in _totals(totals, roles, counts, limit):
        for row in rows:
            cells[row, name], exact[row, name] = given[row], int(counts[row, own].sum())
            sums.append(Sum[Place]((row, name), [(row, at) for at in own]))

    free = {(row, at) for row in rows for at in new}
    closed = cells | dict.fromkeys(free, WITHHELD)
    open_sums = [
        replace(line, terms=[p for p in line.terms if p in free or isinstance(cells[p], str)])
        for line in sums
        if free.intersection(line.terms)
    ]
    withhold_further(cells, exact, open_sums, limit)
    pinned = partial(_pinned, exact=exact, roles=roles, categories=len(rows), limit=limit)
    needs_total = any(cells[place] != closed[place] for place in cells.keys() - free)
    if needs_total or ((found := pinned(cells)) and found - pinned(closed)):
        cells = closed
    return [[cells[row, at] for at in places] for row in rows]


def _at_first(
    counts: np.ndarray,
    columns: Sequence[_Column],
    total: list[Count],
    elsewhere: Elsewhere,
    limit: int,
) -> tuple[list[list[Count]], bool]:
    """Return the counts in each column of one role before any is withheld to protect another, and
    whether they all follow from what is published."""
    if len(columns) == 1:
        return [total], True
    found, repeated = list[list[Count]](), True
    for column, own in zip(columns, counts.T.tolist(), strict=True):
        cells = [shown(count, limit, sum(own)) for count in own]
        given = [each for site in column.sites if (each := elsewhere(site)) is not None]
        repeated &= bool(given) and not column.has_unscored
        for row, each in enumerate(zip(*given, strict=True)):
            if str not in map(type, each):
                unscored = 0 if None in each else own[row] - sum(each)
                repeated &= not unscored
                hidden = column.has_unscored and is_small(unscored, limit)
            elif len(column.sites) == 1:
                hidden = column.all_scored and cells[row] != each[0]
            else:  # the last column, which the total less the others may give in any case
                others = (total, *found)
                hidden = column.all_scored and any(isinstance(c[row], str) for c in others)
            cells[row] = WITHHELD if hidden else cells[row]
        found.append(cells)
    return found, repeated


def _totals(
    totals: Totals, roles: dict[Role | None, list[int]], counts: np.ndarray, limit: int
) -> Iterator[tuple[str, list[int], Sequence[Count]]]:
    """Yield a name for each total over sites, with its columns and its published counts.

    Where no role has a small count, the shift between sites may give a total that Table 1
    withholds. Such a total must neither be revealed nor be relied on.
    """
    by_role = {role: counts[:, own].sum(1).tolist() for role, own in roles.items()}
    in_shift = not any(is_small(n, limit) for each in by_role.values() for n in each)
    for role, own in roles.items():
        yield f"total of {role}", own, totals.by_role[role]
        if totals.everyone and in_shift and totals.by_role[role] != by_role[role]:
            yield f"shift of {role}", own, by_role[role]
    if totals.everyone and len(roles) > 1:
        yield "total", list(range(counts.shape[1])), totals.everyone


def _pinned(
    cells: dict[Place, Count],
    exact: dict[Place, int],
    roles: dict[Role | None, list[int]],
    categories: int,
    limit: int,
) -> set[Place]:
    """Return the hidden counts that can have only one value, given all the sums together.

    The counts form a network, in which patients flow from their column to their category in their
    role, and on to their category in all. A count can have another value only if one patient can
    be moved round a cycle of hidden counts, none of which leaves the range that its cell implies.
    """
    links: dict[Place, tuple[object, object]] = {}
    for row in range(categories):
        links[row, "total"] = ("category", row), "all"
        for role, own in roles.items():
            links[row, f"total of {role}"] = (role, row), ("category", row)
            links |= {(row, at): (at, (role, row)) for at in own}
    hidden = {place for place in links if isinstance(cells.get(place, WITHHELD), str)}
    moves = defaultdict[object, dict[object, Place]](dict)
    for place in hidden:
        (start, end), cell, count = links[place], cells.get(place), exact.get(place)
        if not (cell == small(limit) and count == limit - 1):
            moves[start][end] = place
        if not (count == 0 or (cell == small(limit) and count == 1)):
            moves[end][start] = place

    def has_cycle(place: Place, start: object, end: object) -> bool:
        seen, waiting = {end}, [end] if end in moves[start] else []
        while waiting and start not in seen:
            onward = {to for to, by in moves[waiting.pop()].items() if by != place} - seen
            seen |= onward
            waiting += onward
        return start in seen

    return {
        place
        for place in hidden & cells.keys()
        if not (has_cycle(place, *links[place]) or has_cycle(place, *links[place][::-1]))
    }
