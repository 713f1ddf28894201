"""Find the columns that give away the label or the follow-up, over all the sites of a run.

A column is refused only if the data shows that it tells more than even a strong honest predictor
could. Where the patients are too few for that, or it tells a little less, it gets a notice.
docs/guides/leaks.md lists what is refused, and `giveaways.py` has the tests. In stays and visits
they are tried on each record's first value, on its last before a prediction time, and on the value
at each labelled step.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from secondsite.errors import InputError, listed
from secondsite.metrics.censoring import COMPETING, EVENT, entries, known_by
from secondsite.notices import notice
from secondsite.sites.records.giveaways import (
    FEWEST,
    Sign,
    ends_of_spans,
    label_signs,
    time_signs,
)
from secondsite.sites.records.levels import Level, variable_of
from secondsite.sites.records.stays import Stays, offsets_of
from secondsite.sites.records.visits import GAP_VARIABLE
from secondsite.sites.site import Site
from secondsite.tables.durations import UNITS
from secondsite.tables.names import toml_value

LARGE_SITE = 0.1  # a site with this share of the rows is also judged alone
MOST_EXPLAINED, MOST_SPELLED = 12, 100  # columns in one message
MOST_SPANS = 500  # events among which two columns are compared with the follow-up


@dataclass(frozen=True)
class Leak:
    """A column, what it gives away, and what shows that."""

    column: str
    of: str
    sign: Sign


@dataclass(frozen=True)
class _Column:
    """One number or one category at all the rows, with NaN where it is blank."""

    name: str
    values: np.ndarray  # (R,) of a category, the place of each row's level
    levels: list[str]  # empty for a number
    present: np.ndarray  # (S,) whether each unit's site has the column


class _Together:
    """The outcomes of several sites, end to end. Their values are read a column at a time."""

    def __init__(self, parts: Sequence[Stays]) -> None:
        self.parts, self.target, self.unit = parts, parts[0].target, parts[0].unit
        self.offsets = offsets_of(np.concatenate([part.lengths for part in parts]))
        self.starts = self.offsets[:-1]
        self.stay = np.repeat(np.arange(len(self.starts), dtype=np.int32), np.diff(self.offsets))
        self.usable = np.concatenate([_usable(part) for part in parts])
        self.labels = np.concatenate([_known_labels(part) for part in parts])
        self.outcome = np.fmax.reduceat(self.labels, self.starts)
        firsts = offsets_of(np.array([len(part) for part in parts]))
        ranks = (part.patients.rank("dense").to_numpy() for part in parts)
        self.patient = np.concatenate([r + at for r, at in zip(ranks, firsts, strict=False)])
        self.entry, self.exit, self.ending = np.concatenate([_spans(part) for part in parts]).T
        self.timed_events = np.flatnonzero((self.ending == EVENT) & (self.exit > self.entry))

    @cached_property
    def places(self) -> dict[str, dict[int, list[int]]]:
        """By each column's name in lower case, the places of its variables at each site."""
        found: dict[str, dict[int, list[int]]] = {}
        for site, part in enumerate(self.parts):
            for at, name in enumerate(part.variables):
                if name != GAP_VARIABLE:
                    key = variable_of(name).casefold()
                    found.setdefault(key, {}).setdefault(site, []).append(at)
        return found

    @cached_property
    def truths(self) -> list[tuple[str, str, np.ndarray]]:
        """What a column may give away, the words for a 1, and each unit's 0, 1 or NaN."""
        found, spans = [("the label", "the event", self.outcome)], self.exit - self.entry
        for what, ending in (("the event", EVENT), ("a competing event", COMPETING)):
            if self.target.horizon and (ends_so := self.ending == ending).any():
                # Those who entered late have had no time for it, as their date honestly tells.
                told = ends_so | (spans >= np.median(spans[ends_so]))
                truth = np.where(told, ends_so, np.nan)
                found.append(("how follow-up ends", f"{what} at any time", truth))
        return found

    def column(self, key: str) -> _Column:
        levels: dict[str, int] = {}
        each = []
        for site, part in enumerate(self.parts):
            each.append(values := np.full(len(part.time), np.nan, np.float32))
            for at in self.places[key].get(site, ()):
                if isinstance(name := part.variables[at], Level):
                    values[part.column(at) == 1] = levels.setdefault(name.level, len(levels))
                else:
                    values[:] = part.column(at)
        values = np.concatenate(each)
        values[~self.usable] = np.nan
        has = [site in self.places[key] for site in range(len(self.parts))]
        present = np.repeat(has, [len(part) for part in self.parts])
        return _Column(variable_of(name), values, list(levels), present)

    def leaks(self) -> dict[str, Leak]:
        """Return the strongest leak of each column that has one, by its name in lower case."""
        found, numbers, names = dict[str, Leak](), {}, {}
        sample = self.timed_events[:: len(self.timed_events) // MOST_SPANS + 1]
        for key in self.places:
            column = self.column(key)
            for leak in self._leaks_of(column):
                found[key] = leak if leak.sign.firm else found.get(key, leak)
                if leak.sign.firm:
                    break
            else:
                if not column.levels:
                    numbers[key], names[key] = column.values[self.starts[sample]], column.name
        spans, keys = (self.exit - self.entry)[sample], list(numbers)
        if len(sample) >= FEWEST and len(keys) > 1:
            known = self.target.time_unit or self.target.timed
            years = [UNITS["years"]] if known else [1, 12, 365.25 / 7, 365.25]
            for later, earlier in ends_of_spans(np.array([*numbers.values()]), spans, years):
                how = f"less {names[keys[earlier]]}, it is the time to the event"
                found[keys[later]] = Leak(names[keys[later]], "the follow-up", Sign(how, True))
        return found

    def _leaks_of(self, column: _Column) -> Iterator[Leak]:
        rows = np.flatnonzero(~np.isnan(column.values))
        stay, values = self.stay[rows], column.values[rows]
        first, last = np.full((2, len(self.starts)), np.nan, np.float32)
        for kept, changes in ((first, {"prepend": -1}), (last, {"append": -1})):
            at = np.flatnonzero(np.diff(stay, **changes))
            kept[stay[at]] = values[at]
        views = {"its first value" if self.target.timed else "its value": first}
        if self.target.kind == "stay":
            views["its last value"] = last
        blank = np.where(column.present, np.isnan(first), np.nan)

        for of, event, truth in self.truths:
            asked = [(view, column.levels, each) for view, each in views.items()]
            for view, levels, each in (*asked, ("it", ["filled", "blank"], blank)):
                words = view, f"{self.unit}s", event
                endpoint = truth is not self.outcome
                for sign in label_signs(each, levels, truth, self.patient, words, endpoint):
                    yield Leak(column.name, of, sign)
        if self.target.kind in ("step", "event"):
            words = "its value", "steps", "the event"
            patient = self.patient[stay]
            for sign in label_signs(values, column.levels, self.labels[rows], patient, words):
                yield Leak(column.name, "the label", sign)
        opening, event = column.values[self.starts], self.ending == EVENT
        for sign in time_signs(opening, bool(column.levels), self.entry, self.exit, event):
            yield Leak(column.name, "the follow-up", sign)


def _usable(stays: Stays) -> np.ndarray:
    """Return the (R,) mask of the steps up to the prediction time or the event."""
    cutoffs = stays.lengths if stays.cutoffs is None else stays.cutoffs
    return stays.step_of_row < cutoffs.repeat(stays.lengths)


def _known_labels(stays: Stays) -> np.ndarray:
    """Return the (R,) labels, with NaN also where a patient is censored before the horizon."""
    followed = stays.followed()
    return np.where(known_by(*followed) == 1, stays.labels, np.nan) if followed else stays.labels


def _spans(stays: Stays) -> np.ndarray:
    """Return the (S, 3) hours at which each unit's follow-up begins and ends, and how it ends.

    With no follow-up, only a stay whose event has a time has an end. The others have NaN.
    """
    spans = np.full((len(stays), 3), np.nan)
    spans[:, 0] = stays.time[stays.offsets[:-1]] * stays.target.timed
    if stays.follow_up is not None:
        rows = np.flatnonzero(~np.isnan(stays.follow_up[:, 0]))
    else:
        rows = np.flatnonzero((stays.labels == 1) & (stays.target.kind in ("step", "event")))
    stay, firsts = np.unique(stays.stay_of_row[rows], return_index=True)
    rows = rows[firsts]
    if stays.follow_up is not None:
        pairs = stays.follow_up[rows]
        spans[stay, 0] += entries(pairs)
        spans[stay, 1] = stays.time[rows] * stays.target.timed + pairs[:, 0]
        spans[stay, 2] = pairs[:, 1]
    else:
        if stays.target.kind == "event" and stays.cutoffs is not None:
            rows = (stays.offsets[:-1] + stays.cutoffs - 1)[stay]  # the last step before the event
        spans[stay, 1], spans[stay, 2] = stays.time[rows], EVENT
    return spans


def find_leaks(sites: Sequence[Site[Stays]]) -> dict[str, Leak]:
    """Return the leaks of these sites together, and the certain ones of any large site alone."""
    found, rows = _Together([s.data for s in sites]).leaks(), sum(len(s.data.time) for s in sites)
    for site in sites:
        if rows > len(site.data.time) >= LARGE_SITE * rows:
            for key, leak in _Together([site.data]).leaks().items():
                if leak.sign.firm and not (key in found and found[key].sign.firm):
                    found[key] = replace(leak, of=f"{leak.of} at {site.name}")
    return found


def check_leaks(
    sites: Sequence[Site], *, refuse: bool, used: Collection[str] | None = None
) -> None:
    """Refuse the columns that give the outcome away, unless they are listed under `predictors`.

    `inspect` does not `refuse` any, and has a notice of what training would say. Other notices go
    into reports, so they have none of the figures. Only the columns that are `used` matter.
    """
    sites = [s for s in sites if isinstance(s.data, Stays) and not np.isnan(s.data.labels).all()]
    found = find_leaks(sites) if sites else {}
    if not (leaks := {key: leak for key, leak in found.items() if used is None or key in used}):
        return
    columns = {
        variable_of(name).casefold(): variable_of(name)
        for site in sites
        for name in site.data.variables
        if name != GAP_VARIABLE and variable_of(name).casefold() not in site.predictors
    }
    refused = [leak for key, leak in leaks.items() if leak.sign.firm and key in columns]
    if refused:
        text = _refusal(refused, list(columns.values()), sites)
        if refuse:
            raise InputError(text)
        notice(f"Training would be refused. {text}")
    if others := [leak.column for leak in leaks.values() if leak not in refused]:
        notice(
            f"{listed(others, MOST_SPELLED)} may give away the label or the follow-up, and so "
            "flatter the model. Leave out any column that is not yet known at the time of "
            "prediction, with ignore or predictors in site.toml."
        )


def _refusal(leaks: Sequence[Leak], columns: list[str], sites: Sequence[Site]) -> str:
    """Name every column with its evidence, and spell out both ways on."""
    names = [leak.column for leak in leaks]
    lines = [f"{x.column} gives away {x.of}: {x.sign.evidence}." for x in leaks[:MOST_EXPLAINED]]
    if further := names[MOST_EXPLAINED:]:
        lines.append(f"The same holds for {listed(further, len(further))}.")
    typed = {(e.variable.casefold(), e.column): None for site in sites for e in site.dictionary}
    ignored = [  # by their names before any renaming
        column
        for name in names
        for column in [c for variable, c in typed if variable == name.casefold()] or [name]
    ]
    it = "it is" if len(names) == 1 else "they are"
    every = f": predictors = {toml_value(columns)}" if len(columns) <= MOST_SPELLED else ""
    lines += [
        f"If {it} not yet known at the time of prediction, a model would only seem good, so set "
        f"ignore = {toml_value(ignored)} in site.toml.",
        f"If {it} known by then, say so under predictors, which must list every column to keep"
        f"{every}.",
    ]
    return " ".join(lines)
