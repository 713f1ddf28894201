"""Read a column of outcomes as 0 and 1, or as the ways in which follow-up ended.

The event is never chosen by alphabetical order.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from difflib import get_close_matches

import numpy as np
import polars as pl

from secondsite.errors import InputError, listed
from secondsite.metrics.censoring import (
    CENSORED,
    COMPETING,
    EARLY,
    EVENT,
    FollowUp,
    followed_within,
)
from secondsite.notices import notice
from secondsite.tables.durations import SAME_TIME, UNITS
from secondsite.tables.missingness import is_ordinary, require_both_outcomes, unequal_blanks
from secondsite.tables.names import bare_word
from secondsite.tables.numbers import NO_NUMBER
from secondsite.tables.table import Table

PLAIN = {"0": 0.0, "1": 1.0, "false": 0.0, "true": 1.0, "no": 0.0, "yes": 1.0}
# Patterns for the `words_of` a column in which 1 may mean that there was no event.
CENSORING = (
    r"\b(\w*cens|cens(os|[dpre]fs|dss|flag|fl|ind)|(os|[dpre]fs|dss|ttp) ?cen|censo?u?r\w*|zens\w*"
    r"|gecensureerd)\b|cnsr|censor|删失|打ち?切|цензур"
)
SURVIVING = (
    r"\b(\w*alive\w*|living|surv|surviv\w*|(event|disease|progression|relapse|recurrence) ?free"
    r"|no event|lost|(ü|ue)berleb\w*|leb(t|end)|vivante?|survie|viv[oa]|s(uper|obre)viv\w*|levend"
    r"|жив\w*|выж\w*)\b|生存|存活"
)
FEWEST_ABOVE_ZERO = 0.5  # of one outcome's times, beside the other's share
MOST_WITHOUT_ENTRY = 0.05  # if more are blank, that probably means from the start
NEAR_HORIZON = 0.02  # of the horizon; 30 days are this near to a month
HEAVIEST = 0.1  # of all the weight, which one early event may have without a notice


def canonical(label: str) -> str:
    """Return one spelling for a label, so that 1.0 equals 1 and "Yes." equals "yes"."""
    try:
        return f"{float(label.replace(',', '.')):.15g}"
    except ValueError:
        return bare_word(label)


def words_of(name: str) -> str:
    """Split a name such as `PatientID` or `patient_id` into words in lower case."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()))


def may_mark_no_event(column: str) -> bool:
    """Return whether a column's name suggests that its 1 means censored, or alive."""
    return _is_named(column, f"{CENSORING}|{SURVIVING}")


def _is_named(column: str, pattern: str) -> bool:
    """Return whether a name's words match a pattern. Digits part words, as in `alive1y`."""
    return bool(re.search(pattern, words_of(re.sub(r"\d+", " ", column))))


def labels_found(table: Table, column: str) -> set[str]:
    """Return the different labels in a column, each in its one spelling."""
    return set(map(canonical, table.categories(column).drop_nulls().unique()))


def without_codes(table: Table, columns: Sequence[str], codes: Sequence[str]) -> Table:
    """Empty those cells of these columns that hold a code for a missing value."""
    wanted, emptied = set(map(canonical, codes)), {}
    table = table.without_labelled(codes, columns)
    for column in columns if codes else ():
        text = table.text(column)
        found = [cell for cell in text.drop_nulls().unique() if canonical(cell) in wanted]
        emptied[column] = pl.when(~text.is_in(found)).then(table.cells[column])
    return replace(table, cells=table.cells.with_columns(**emptied))


def without_label_codes(table: Table, column: str, missing: Sequence[str | float]) -> Table:
    """Empty the labels that are codes for a missing value, which 0 and 1 never are."""
    return without_codes(
        table, [column], [c for c in map(str, missing) if canonical(c) not in PLAIN]
    )


def require_positive(table: Table, column: str, positive: str | Sequence[str] | None) -> None:
    """Refuse a `positive` that was meant for these labels, where the reading would pass it by."""
    events = [positive] if isinstance(positive, str) else list(positive or ())
    found, wanted = labels_found(table, column), set(map(canonical, events))
    plain = found <= set(PLAIN) and wanted <= set(PLAIN)
    misspelled = [
        event
        for event in wanted - found
        if not re.search(r"\d", event) and get_close_matches(event, found - wanted, cutoff=0.85)
    ]
    if misspelled or (wanted and len(found) > 1 and not (plain or wanted & found)):
        raise InputError(
            f"{table.source}: {column} holds {listed(sorted(found))}, but not "
            f"{listed(misspelled or events)}. Correct `positive`, or positive in site.toml."
        )


def require_direction(
    table: Table, column: str, positive: str | Sequence[str] | None, *, followed: bool
) -> None:
    """Refuse labels of 0 and 1 whose name suggests that 1 is no event, unless `positive` decides.

    Without follow-up, survival can itself be the outcome whose risk is wanted.
    """
    if not (may_mark_no_event(column) if followed else _is_named(column, CENSORING)):
        return
    events = [positive] if isinstance(positive, str) else positive or ()
    found = labels_found(table, column)
    if found & set(PLAIN) and not set(map(canonical, events)) & {*found, *PLAIN}:
        raise InputError(
            f"{table.source}: {column} holds {listed(sorted(found))}, and by its name a 1 or a yes "
            "may mean that there was no event. Say which label is the event, with `positive=0` or "
            "`positive=1`, or as positive in site.toml."
        )


def binary_labels(table: Table, column: str, positive: str | Sequence[str] | None) -> np.ndarray:
    """Return (N,) labels: 1 for the event, 0 for its absence, and NaN where one is missing.

    `positive` is the event's label. A site's description may give a list of several, and every
    other value then means that there was no event.
    """
    events = [positive] if isinstance(positive, str) else list(positive or ())
    several_allowed, positive = not isinstance(positive, str), events[0] if events else None
    cells = table.categories(column)
    spelled = {text: canonical(text) for text in cells.drop_nulls().unique(maintain_order=True)}
    if len(
        known := {t: label for t, label in spelled.items() if label not in NO_NUMBER}
    ) > 1 and set(known.values()) <= set(PLAIN):
        spelled = known  # among 0 and 1, a word such as None means a missing label
    found = list(dict.fromkeys(spelled.values()))
    event, plain = canonical("1" if positive is None else positive), set(found) <= set(PLAIN)
    if len(events) > 1 or (events and len(found) > 2 and event in found and several_allowed):
        codes = {label: float(label in map(canonical, events)) for label in found}
        others = listed(label for label, code in codes.items() if not code)
        notice(
            f"{table.name}: the event is {column} {listed(events)}; no event is "
            f"{others or 'nothing'}.",
            table.name,
        )
    elif plain and event in PLAIN:
        codes = {label: float(PLAIN[label] == PLAIN[event]) for label in found}
    elif plain and not event.lstrip("-").isdigit():  # `positive` names another site's words
        codes = PLAIN
    elif positive is not None and len({event, *found}) <= 2 and not _misspelled(event, found):
        if event not in found:
            notice(f"{table.name}: no label is {positive!r}, so no row is an event.", table.name)
        codes = {label: float(label == event) for label in found}
    elif len(found) > 2:
        rarest = cells.drop_nulls().rename("label").value_counts(sort=True)["label"][-1]
        raise InputError(
            f"{table.where((cells == rarest).arg_true()[0])}: {column} is {rarest[:40]!r}, and the "
            f"column holds {listed(found)}. An outcome has two values, such as 0 and 1. If "
            "one is a code for an unknown outcome, list it as missing. If every other value means "
            "no event, give positive as a list in site.toml."
        )
    else:
        given = "" if positive is None else f", but not {positive!r}"
        raise InputError(
            f"{table.source}: {column} holds {listed(spelled)}{given}. "
            "Say which is the event with `positive`, or as positive in site.toml."
        )
    mapping = {text: codes[label] for text, label in spelled.items()}
    return cells.replace_strict(mapping, default=None, return_dtype=pl.Float64).to_numpy()


def _misspelled(event: str, found: list[str]) -> bool:
    return event not in found and bool(get_close_matches(event, found))


def endings(
    table: Table, column: str, positive: str | Sequence[str] | None, competing: Sequence[str]
) -> np.ndarray:
    """Return (N,) CENSORED, EVENT or COMPETING, and NaN where the label is missing."""
    require_direction(table, column, positive, followed=True)
    if positive == "0" and _is_named(column, CENSORING):
        positive = ["0"]  # as in CDISC's CNSR, whose other codes are reasons for censoring
    rivals, cells = set(map(canonical, competing)), table.categories(column)
    is_list = bool(positive) and not isinstance(positive, str)
    events = [positive] if isinstance(positive, str) else positive or ["1"]
    if rivals & set(map(canonical, events)):
        raise InputError(
            f"{table.source}: {listed(competing)} cannot be both the event and a competing event. "
            "Say which label is the event with `positive`, or as positive in site.toml."
        )
    spelled = {text: canonical(text) for text in cells.drop_nulls().unique()}
    if len(rest := sorted(set(spelled.values()) - rivals)) > 2 and not is_list:
        raise InputError(
            f"{table.source}: {column} holds {listed(rest)}, but one label means the event and one "
            "that the patient was last seen without it. Name a competing event with `competing`, "
            "or as competing in site.toml. If several labels mean that the patient was last seen, "
            "make them one, or give positive as a list in site.toml."
        )
    if absent := sorted(rivals - set(spelled.values())):
        if len(set(rest) - set(map(canonical, events))) > 1:
            raise InputError(
                f"{table.source}: {column} holds {listed(rest)}, but not {listed(absent)}. Correct "
                "`competing`, or competing in site.toml."
            )
        notice(
            f"{table.name}: no label is {listed(absent)}, so that competing event never occurs.",
            table.name,
        )
    elif rivals and set(rest) <= set(map(canonical, events)):
        notice(
            f"{table.name}: every label is the event or a competing event, so nobody is censored. "
            "If 1 means censored and 2 the event, give 2 as positive, and no competing event.",
            table.name,
        )
    spellings = [text for text, label in spelled.items() if label in rivals]
    is_rival = cells.is_in(spellings).fill_null(False)
    others = table.cells.with_columns(pl.when(~is_rival).then(pl.col(column)).alias(column))
    labels = binary_labels(replace(table, cells=others), column, positive)
    return np.where(is_rival, COMPETING, labels)


def codes_of_times(missing: Sequence[str | float]) -> list[str]:
    """Return the codes for a missing value as text, but for 0, which is a time."""
    return [code for code in map(str, missing) if canonical(code) != "0"]


def without_time_codes(table: Table, column: str, missing: Sequence[str | float]) -> Table:
    """Empty the times that are codes for a missing value.

    A code of one digit is meant for other columns, if it is no commoner than the times around it.
    """
    codes = codes_of_times(missing)
    if digits := [code for code in codes if re.fullmatch(r"\d", canonical(code))]:
        times = table.text(column).cast(pl.Float64, strict=False).to_numpy()
        codes = [c for c in codes if c not in digits or not is_ordinary(float(canonical(c)), times)]
    return without_codes(table, [column], codes)


def checked_follow_up(
    time: np.ndarray,
    ending: np.ndarray,
    entry: np.ndarray | None,
    horizon: float,
    name: str,
    where: Callable[[int], str],
    sites: pl.Series | None,
) -> np.ndarray:
    """Return the (N, 2) times and endings, and any `entry` as a third column. A row is NaN where
    one of them is unknown.

    `name` is that of the table or the site, and `where` says which row or patient is at fault.
    """
    if len(wrong := np.flatnonzero(time < 0)):
        raise InputError(
            f"{where(int(wrong[0]))}: the follow-up is negative, as it is for {len(wrong):,} in "
            "all. Correct it or, if it is a code for an unknown time, list it as missing."
        )
    _require_random_blanks(time, ending, horizon, name, sites)
    untimed = np.isnan(time) & (ending > CENSORED)
    if untimed.any() and not (np.isnan(time) & (ending == CENSORED)).any():
        raise InputError(
            f"{where(int(untimed.argmax()))}: there is an event but no follow-up time, as there is "
            f"for {untimed.sum():,} in all. Give its time. If another column has it, list both as "
            "follow_up."
        )
    found = np.column_stack([time, ending])
    if entry is not None:
        found = np.column_stack([found, _checked_entry(found, entry, name, where)])
    unknown = np.isnan(found).any(1)
    if not np.isnan(ending).all() and (count := (unknown & ~np.isnan(found[:, :2]).all(1)).sum()):
        lacks = "a time or a label" if entry is None else "a time, a label or any time at risk"
        notice(f"{name}: {count:,} lack {lacks}, so they are not scored.", name, minor=True)
    return np.where(unknown[:, None], np.nan, found)


def at_horizon(pairs: np.ndarray, horizon: float, unit: str, name: str) -> np.ndarray:
    """Put the follow-up that only rounding parts from the horizon exactly on it.

    Both are in the `unit`, which is empty if it is unknown. Where all times are whole, the one that
    the horizon stands for counts too: 12 months for 365 days, and 365 days for a year.
    """
    time, ending = pairs[:, 0], pairs[:, 1]
    moved = np.isclose(time, horizon, SAME_TIME, 0)
    known, coarse = time[~np.isnan(time)], UNITS.get(unit, 0) > UNITS["days"]
    whole = (coarse or unit == "days") and len(known) and (known == known.round()).all()
    if whole and not np.isclose(horizon, round(horizon), SAME_TIME, 0):
        before, after, near = np.floor(horizon), np.ceil(horizon), NEAR_HORIZON * horizon
        if coarse and after - horizon <= min(near, 0.25):
            moved |= time == after
            notice(
                f"{name}: follow-up is in whole {unit}, so the time {after:g} counts as the "
                f"horizon, which is {horizon:.4g} {unit}.",
                name,
            )
        elif horizon - before <= near:
            moved |= (time == before) & (ending == CENSORED)
        elif coarse:
            notice(
                f"{name}: follow-up is in whole {unit}, but the horizon is {horizon:.4g}, so only "
                f"the events recorded by the time {before:g} count. Choose a whole number of them.",
                name,
            )
    return np.column_stack([np.where(moved, horizon, time), pairs[:, 1:]])


def _require_random_blanks(
    time: np.ndarray, ending: np.ndarray, horizon: float, name: str, sites: pl.Series | None
) -> None:
    """Refuse blank times that depend on the label, and blank labels that depend on the time."""

    def unequal(rows: np.ndarray, blank: np.ndarray, group: np.ndarray) -> str | None:
        return unequal_blanks(
            blank[rows], group[rows], None if sites is None else sites.filter(rows)
        )

    labelled, timed = ~np.isnan(ending), ~np.isnan(time)
    groups = {
        CENSORED: "with no event",
        EVENT: "with the event",
        COMPETING: "with a competing event",
    }
    for end, who in groups.items():
        if counts := unequal(labelled, ~timed, ending == end):
            raise InputError(
                f"{name}: the follow-up is blank for {counts.format(who)}. Leaving them out would "
                "bias every risk. Give each patient the time of the event, or that at which they "
                "were last seen. If those are two columns, give both: repeat `follow_up`, or write "
                'follow_up = ["days_to_death", "days_to_last_contact"] in site.toml.'
            )
    censored = ending[labelled] == CENSORED
    if counts := unequal_blanks(time[labelled] == 0, censored, least=FEWEST_ABOVE_ZERO):
        raise InputError(
            f"{name}: the follow-up is 0 for {counts.format('with no event')}, which seems to mean "
            "unknown. Give each patient the time at which they had the event or were last seen."
        )
    require_both_outcomes(ending, name)
    if (timed & ~labelled).any():
        for cut in (horizon, *np.quantile(time[timed], [0.25, 0.5, 0.75])):
            if counts := unequal(timed, ~labelled, time < cut):
                raise InputError(
                    f"{name}: the label is blank for {counts.format('with short follow-up')}. "
                    "Leaving them out would bias every risk. A patient with no event yet is "
                    "censored: give them the label for no event, with the time at which they were "
                    "last seen."
                )


def _checked_entry(
    pairs: np.ndarray, entry: np.ndarray, name: str, where: Callable[[int], str]
) -> np.ndarray:
    """Return the (N,) times of entry, which are NaN for a row that is never at risk after that."""
    time, followed = pairs[:, 0], ~np.isnan(pairs).any(1)
    if len(wrong := np.flatnonzero(entry > time)):
        raise InputError(
            f"{where(int(wrong[0]))}: the entry is after the end of follow-up, as it is for "
            f"{len(wrong):,} in all. Both count from the same time 0, in the same unit."
        )
    if (blank := (followed & np.isnan(entry)).sum()) > max(1, MOST_WITHOUT_ENTRY * followed.sum()):
        raise InputError(
            f"{name}: the entry is blank for {blank:,} of {followed.sum():,}. Write 0, or the date "
            "of the start, for each patient who was at risk from the time 0."
        )
    return np.where((entry == time) & (entry > 0), np.nan, entry.clip(min=0))


def require_early_entry(pairs: np.ndarray, horizon: float, where: str = "") -> None:
    """Refuse delayed entry that leaves the beginning of the follow-up unobserved."""
    known = pairs[~np.isnan(pairs[:, 0])]
    follow_up = FollowUp.of(known[followed_within(known, horizon)], horizon)
    if len(known) and not (len(follow_up.time) and follow_up.begins_in_time):
        raise InputError(
            f"Too few patients{where and f' of {where}'} are at risk soon after the time 0 to "
            f"estimate a risk from there: {(known[:, 2] <= EARLY * horizon).sum():,} of "
            f"{len(known):,} enter by {EARLY * horizon:.4g}, or all who have entered have an event "
            "before the next one comes. Count the times from a later time 0, or count each "
            "patient's from their entry."
        )


def require_followed(pairs: np.ndarray, horizon: float) -> None:
    """Refuse follow-up that nearly all ends before the horizon, or begins long after the time 0."""
    if not len(known := pairs[~np.isnan(pairs[:, 0])]):
        return
    require_early_entry(known, horizon)
    follow_up = FollowUp.of(known[followed_within(known, horizon)], horizon)
    if (longest := known[:, 0].max()) < horizon or not follow_up.reaches_horizon:
        raise InputError(
            f"The horizon of {horizon:g} is past nearly all the follow-up, whose median is "
            f"{np.median(known[:, 0]):.4g} and whose longest is {longest:.4g}. Choose an earlier "
            "one, and check that both are in the same unit."
        )
    if late := len(known) - len(follow_up.time):
        notice(f"{late:,} row(s) enter at the horizon or after it, so they are not scored.")
    if follow_up.is_delayed and follow_up.weights.max() > max(HEAVIEST * len(known), 1 / HEAVIEST):
        notice(
            "So few patients are at risk at some time that one of them decides over a tenth of the "
            "observed risk, which is therefore rough. A later time 0 would steady it."
        )
