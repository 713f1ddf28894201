"""The sections that describe each site's data, and how the sites differ."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from secondsite.disclosure import WITHHELD, rough_share
from secondsite.errors import listed
from secondsite.metrics.censoring import CENSORED, COMPETING, FollowUp
from secondsite.metrics.sample import Outcome
from secondsite.report.page import Cell, ReportTable, Row, Section
from secondsite.report.words import percent
from secondsite.sites import splits
from secondsite.sites.records.dictionary import (
    CATEGORY,
    DOSE,
    LEFT_OUT,
    NUMBER,
    RATE,
    UNUSED,
    Entry,
)
from secondsite.sites.records.levels import Level, variable_of
from secondsite.sites.records.pairing import Pair, likely_pairs
from secondsite.sites.records.profile import Profile, Shift
from secondsite.sites.records.stays import Stays
from secondsite.sites.records.visits import Visits
from secondsite.sites.site import Site
from secondsite.tables.durations import duration_words
from secondsite.tables.names import toml_key

if TYPE_CHECKING:  # a report on stays should not load the libraries for images
    from secondsite.sites.photos.photos import Photos

MOST_ENTRIES, MOST_LEVELS = 100, 12  # that a page shows; metrics.json has all
MOST_UNUSED = 10  # columns that each get a row of the data dictionary
MOST_SHIFTS = 20  # rows in a report; metrics.json has all
MOST_SITE_COLUMNS = 4  # of more sites, only those with the lowest and highest values are shown


def _layout(site: Site) -> str:
    return f"{site.layout}, simulated" if site.simulated else site.layout


def site_section(
    site: Site[Stays], notices: Iterable[str], dictionary: ReportTable | None
) -> Section:
    """Describe a site of stays, for the terminal."""
    stays = site.data
    size = f"{len(stays):,} rows of {stays.patients.n_unique():,} patients"
    if isinstance(stays, Visits):
        size = _visits_words(stays)
    elif stays.target.timed:
        size = (
            f"{len(stays):,} stays of {stays.patients.n_unique():,} patients, "
            f"{len(stays.time):,} steps of {stays.clock.step:g} h "
            f"(median {np.median(stays.lengths):g} in a stay, at most {stays.lengths.max():,})"
        )
    text = [f"Read as {_layout(site)}: {size}.", _outcome_sentence(stays)]
    return Section(site.name, text, list(notices), [dictionary] if dictionary else [])


def dictionary_section(entries: Sequence[Entry]) -> Section:
    """Show how the columns of a model's development sites were read."""
    rows = [
        list[str | Cell]([_column(e, entries), _read_as(e), _levels_or_unit(e), e.reason])
        for e in _shown(entries)
    ]
    header = ["Column", "Read as", "Levels or unit", "Why"]
    note = "Levels and names that very few patients have are not shown."
    caption = "How each column of the development data was read"
    table = ReportTable("dictionary", caption, header, rows, note, most_rows=MOST_ENTRIES)
    return Section("Data dictionary", tables=[table], folded=True)


def dictionary_table(
    entries: Sequence[Entry], stays: Stays, profiles: dict[str, Profile]
) -> ReportTable:
    """Return the data dictionary with each variable's values.

    This is for the terminal only, because the lowest and highest values belong to single patients.
    """
    of_levels = {variable_of(key): one for key, one in profiles.items() if isinstance(key, Level)}
    rows: list[Row] = []
    for entry in _shown(entries):
        key, values, missing = entry.variable.casefold(), _levels_or_unit(entry), ""
        if profile := (of_levels if entry.type == CATEGORY else profiles).get(key):
            missing = percent(1 - profile.share_of_stays)
            if stays.target.timed:
                missing += f" ({percent(1 - profile.share_of_steps)})"
            if entry.type == NUMBER:
                low, median, high = profile.quantiles(0, 0.5, 1)
                values = f"{median:.5g} ({low:.5g} to {high:.5g}) {values}".strip()
        elif entry.variable:
            missing = "100%"
        rows.append([_column(entry, entries), _read_as(entry), values, missing, entry.reason])
    share = f"Missing: {stays.unit}s ({_step(stays)}s)" if stays.target.timed else "Missing"
    header = ["Column", "Read as", "Levels, or median (range)", share, "Why"]
    return ReportTable("dictionary", "", header, rows)


def _shown(entries: Sequence[Entry]) -> list[Entry]:
    """Return the entries in order. If many columns are unused, the variables come first, and a
    table's columns that are unused for one reason share a row."""
    if sum(entry.type == UNUSED for entry in entries) <= MOST_UNUSED:
        return list(entries)
    unused: dict[tuple[str, str], list[Entry]] = {}
    for entry in (entry for entry in entries if entry.type == UNUSED):
        unused.setdefault((entry.table, entry.reason), []).append(entry)
    used = sorted((e for e in entries if e.type != UNUSED), key=lambda entry: not entry.variable)
    return used + [replace(g[0], column=", ".join(e.column for e in g)) for g in unused.values()]


def _column(entry: Entry, entries: Sequence[Entry]) -> str:
    """Return a column's name, with its table's if the site has several, and any new name."""
    name = entry.column
    if entry.variable and entry.variable.casefold() != name.casefold():
        name += f", as {entry.variable}"
    return name if entry.table in ("", entries[0].table) else f"{name} ({entry.table})"


def _read_as(entry: Entry) -> str:
    if entry.type in LEFT_OUT:
        return "left out" if entry.type == UNUSED else f"left out: {entry.type}"
    if entry.lasts:
        return f"{entry.type}, treatment (a rate, for up to {duration_words(entry.lasts)})"
    how = {RATE: " (a rate)", DOSE: " (single doses)"}.get(entry.given, "")
    return entry.type + f", treatment{how}" * bool(entry.given)


def _levels_or_unit(entry: Entry) -> str:
    levels = (
        typed if typed.casefold() == known else f"{typed} (as {known})"
        for typed, known in entry.levels.items()
    )
    unit = f"{entry.unit} (converted: {entry.converted})".strip() if entry.converted else entry.unit
    return listed(levels, MOST_LEVELS) or unit


def _step(stays: Stays) -> str:
    return "visit" if isinstance(stays, Visits) else "step"


def _visits_words(visits: Visits) -> str:
    gaps, photographs = visits.gaps, visits.photographed.sum()
    usual = f"median {np.median(visits.lengths):g} in a record"
    if not np.isnan(gaps).all():
        usual += f", usually {duration_words(float(np.nanmedian(gaps)), rough=True)} apart"
    text = (
        f"{len(visits):,} records of {visits.patients.n_unique():,} patients, {len(gaps):,} visits "
        f"({usual}, over at most {visits.years.max():.1f} years)"
    )
    return f"{text}, {photographs:,} with a photograph" if photographs else text


def _outcome_sentence(stays: Stays) -> str:
    if not (known := ~np.isnan(stays.labels)).any():
        return "It has no labels."
    labelled, events = (len(np.unique(stays.stay_of_row[r])) for r in (known, stays.labels == 1))
    share = percent(events / labelled)
    if followed := stays.followed():
        follow_up = FollowUp.of(followed[0][known], followed[1])
        lost, competing = ((follow_up.status == end).sum() for end in (CENSORED, COMPETING))
        events = (stays.labels == 1).sum()
        return (
            f"Outcome: {stays.target.words}. Of {known.sum():,} rows, {events:,} have it, "
            f"{competing:,} have a competing event, and {lost:,} are censored before the "
            f"horizon. The observed risk is {percent(follow_up.observed_in(known[known]))}."
        )
    if not stays.target.timed:
        return f"{events:,} of {labelled:,} labelled rows have the event ({share})."
    text = (
        f"Outcome: {stays.target.words}. {events:,} of {labelled:,} {stays.unit}s have it ({share})"
    )
    if stays.target.kind == "stay":
        return f"{text}."
    return f"{text}, and {percent(stays.labels[known].mean())} of {_step(stays)}s."


def photo_section(
    site: "Site[Photos]", outcome: Outcome, colour: np.ndarray, sheet: Path, notices: Iterable[str]
) -> Section:
    """Describe a site of photographs.

    `colour` holds the mean red, green and blue values, and `sheet` is the path of the contact
    sheet.
    """
    photos, rows = site.data, []
    part = site.part_of_units(0)
    known = ~np.isnan(photos.labels).all(1)
    counted = dict(zip(outcome.names, (photos.labels == 1).T, strict=True))
    if outcome.task != "classes":
        counted["no event"] = known & ~(photos.labels == 1).any(1)
    for name, chosen in (counted if known.any() else {}).items():
        counts = [chosen.sum(), *np.bincount(part[chosen], minlength=len(splits.PARTS))]
        rows.append(list[str | Cell]([name, *(f"{count:,}" for count in counts)]))
    text = [
        f"Read as {_layout(site)}: {len(photos):,} images of "
        f"{photos.patients.n_unique():,} patients, {(~known).sum():,} with no label. The split is "
        f"{'by patient, at seed 0' if site.given_split is None else 'its own'}.",
        "The mean red, green and blue values of the retinas on the contact sheet are "
        "{:.0f}, {:.0f} and {:.0f}.".format(*colour),
        f"Contact sheet: {sheet}",
    ]
    table = ReportTable("labels", "", ["Label", "Images", *map(str.capitalize, splits.PARTS)], rows)
    return Section(site.name, text, list(notices), [table] if rows else [])


def shift_section(shifts: Sequence[Shift], unit: str, limit: int) -> Section:
    """Describe how the variables differ between sites of stays or of patients, as `unit` says.

    `shifts` has the most shifted first.
    """

    def share(part: float, size: int, rough: bool) -> str:
        if not rough:
            return percent(part)
        rounded = rough_share(part, size, limit)
        return "" if rounded is None else f"about {rounded:.0%}"

    def described(profile: Profile | None, rough: bool) -> Cell:
        if profile is None:
            return Cell("never measured")
        if profile.stays < limit:
            return Cell(f"measured in under {limit} {unit}s")
        low, median, high = profile.quantiles(0.25, 0.5, 0.75)
        usual = f"{median:.4g} ({low:.4g} to {high:.4g})"
        if profile.is_binary:
            ones = share(float(profile.ordered.mean()), profile.stays, rough)
            usual = f"{ones} are 1" if ones else WITHHELD
        measured = share(profile.share_of_stays, profile.site_stays, rough)
        return Cell(usual, measured and f"measured in {measured} of {unit}s")

    text = (
        "The shift of a variable runs from 0, when the sites are alike, to 1, when they have "
        "nothing in common. It is the larger of two differences between the sites: the "
        "Kolmogorov–Smirnov distance of any site's values from those of the first site that has "
        f"some, and the difference in the proportion of {unit}s in which the variable is measured. "
        "The cells give the median and the quartiles of all the values that were read, whether or "
        "not the outcome is known, so they can differ from Table 1."
    )
    if any(shift.rough for shift in shifts):
        text += (
            f" Where a share could reveal a count of under {limit}, it is rounded or withheld at "
            "every site, and the shift rests only on what is shown."
        )
    if len(shifts) > MOST_SHIFTS:
        text += f" These are the {MOST_SHIFTS} most shifted of {len(shifts):,}."
    sites = list(shifts[0].profiles)

    def cells(shift: Shift) -> Row:
        if len(sites) <= MOST_SITE_COLUMNS:
            return [described(profile, shift.rough) for profile in shift.profiles.values()]
        known = {s: p for s, p in shift.profiles.items() if p and p.stays >= limit}
        ordered = sorted(known, key=lambda site: known[site].ordered.mean())
        ends = (
            Cell(described(known[s], shift.rough).text, f"at {s}")
            for s in ordered[:1] + ordered[-1:]
        )
        measuring = sum(profile is not None for profile in shift.profiles.values())
        return [*(ends if known else ("–", "–")), f"{measuring} of {len(sites)}"]

    header = (
        sites if len(sites) <= MOST_SITE_COLUMNS else ["Lowest", "Highest", "Sites measuring it"]
    )
    rows: list[Row] = [
        [s.name, WITHHELD if s.shown_size is None else f"{s.size:.2f}", *cells(s)]
        for s in shifts[:MOST_SHIFTS]
    ]
    mismatches = [
        guess.advice(s.name, site) for s in shifts for site, guess in s.mismatches.items()
    ]
    table = ReportTable("shift", "Shift between the sites", ["Variable", "Shift", *header], rows)
    return Section("How the sites differ", [text], [*_unshared(shifts), *mismatches], [table])


def _unshared(shifts: Sequence[Shift]) -> list[str]:
    """Point out variables that only one site has, which are often one variable under two names."""
    alone: dict[str, list[Profile]] = {}
    for shift in shifts:
        if len(sites := [(site, one) for site, one in shift.profiles.items() if one]) == 1:
            alone.setdefault(sites[0][0], []).append(sites[0][1])
    each = " ".join(
        f"Only {site} measures {listed((one.name for one in found), 12)}."
        for site, found in alone.items()
    )
    fix = "If any of these are the same variable, give them one name under [rename] in site.toml."
    if len(alone) < 2:
        return []
    first, *others = (site for site in shifts[0].profiles if site in alone)
    pairs = likely_pairs(alone[first], alone[others[0]]) if len(shifts[0].profiles) == 2 else []
    return [f"{each} {fix}", *(_proposal(pair, others[0], first) for pair in pairs)]


def _proposal(pair: Pair, site: str, first: str) -> str:
    key, why = toml_key(pair.name), "names and values" if pair.by_name else "values alone"
    text = (
        f"By their {why}, {pair.name} at {site} may be {pair.other} at {first}. If so, write "
        f"{key} = {json.dumps(pair.other, ensure_ascii=False)} under [rename] at {site}"
    )
    if not (change := pair.conversion):
        return f"{text}."
    return f'{text}, and {key} = "{change.old} to {change.new}" under [units].'
