"""Read a column of outcomes as 0 and 1, or as the ways in which follow-up ended.

The event is never chosen by alphabetical order.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from difflib import get_close_matches

import numpy as np
import polars as pl

from secondsite.errors import InputError, listed
from secondsite.metrics.censoring import CENSORED, COMPETING, FollowUp
from secondsite.notices import notice
from secondsite.tables.names import normalised
from secondsite.tables.numbers import NO_NUMBER
from secondsite.tables.table import Table

PLAIN = {"0": 0.0, "1": 1.0, "false": 0.0, "true": 1.0, "no": 0.0, "yes": 1.0}


def canonical(label: str) -> str:
    """Return one spelling for a label, so that 1.0 equals 1 and Yes equals yes."""
    try:
        return f"{float(label.replace(',', '.')):.15g}"
    except ValueError:
        return normalised(label).strip().casefold()


def labels_found(table: Table, column: str) -> set[str]:
    """Return the different labels in a column, each in its one spelling."""
    return set(map(canonical, table.categories(column).drop_nulls().unique()))


def without_codes(table: Table, columns: Sequence[str], codes: Sequence[str]) -> Table:
    """Empty those cells of these columns that hold a code for a missing value."""
    wanted, emptied = set(map(canonical, codes)), {}
    for column in columns if codes else ():
        text = table.text(column)
        found = [cell for cell in text.drop_nulls().unique() if canonical(cell) in wanted]
        emptied[column] = pl.when(~text.is_in(found)).then(table.cells[column])
    return replace(table, cells=table.cells.with_columns(**emptied))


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
            f"{others or 'nothing'}."
        )
    elif plain and event in PLAIN:
        codes = {label: float(PLAIN[label] == PLAIN[event]) for label in found}
    elif plain and not event.lstrip("-").isdigit():  # `positive` names another site's words
        codes = PLAIN
    elif positive is not None and len({event, *found}) <= 2 and not _misspelled(event, found):
        if event not in found:
            notice(f"{table.name}: no label is {positive!r}, so no row is an event.")
        codes = {label: float(label == event) for label in found}
    elif len(found) > 2:
        rarest = cells.drop_nulls().rename("label").value_counts(sort=True)["label"][-1]
        raise InputError(
            f"{table.where((cells == rarest).arg_true()[0])}: {column} is {rarest[:40]!r}, and the "
            f"column holds {listed(found)}. An outcome has two values, such as 0 and 1. If "
            "every other value means no event, give positive as a list in site.toml."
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
        notice(f"{table.name}: no label is {listed(absent)}, so that competing event never occurs.")
    elif rivals and set(rest) <= set(map(canonical, events)):
        notice(
            f"{table.name}: every label is the event or a competing event, so nobody is censored. "
            "If 1 means censored and 2 the event, give 2 as positive, and no competing event."
        )
    spellings = [text for text, label in spelled.items() if label in rivals]
    is_rival = cells.is_in(spellings).fill_null(False)
    others = table.cells.with_columns(pl.when(~is_rival).then(pl.col(column)).alias(column))
    labels = binary_labels(replace(table, cells=others), column, positive)
    return np.where(is_rival, COMPETING, labels)


def codes_of_follow_up(missing: Sequence[str | float]) -> list[str]:
    """Return the codes for a missing value as text, but for 0, which is a time and a label."""
    return [code for code in map(str, missing) if canonical(code) != "0"]


def checked_follow_up(
    time: np.ndarray, ending: np.ndarray, name: str, where: Callable[[int], str]
) -> np.ndarray:
    """Return (N, 2) times and endings, which are both NaN where either is unknown.

    `name` is that of the table or the site, and `where` says which row or patient is at fault.
    """
    if len(wrong := np.flatnonzero(time < 0)):
        raise InputError(
            f"{where(int(wrong[0]))}: the follow-up is negative, as it is for {len(wrong):,} in "
            "all. Correct it, or empty the cell if it is a code for a missing value."
        )
    if len(wrong := np.flatnonzero(np.isnan(time) & (ending > CENSORED))):
        raise InputError(
            f"{where(int(wrong[0]))}: there is an event but no follow-up time, as there is for "
            f"{len(wrong):,} in all. Give its time, or empty the label too."
        )
    if unknown := (np.isnan(time) & (ending == CENSORED)).sum():
        notice(f"{name}: {unknown:,} have no event and no follow-up time, so they are not scored.")
    return np.where(np.isnan(time + ending)[:, None], np.nan, np.column_stack([time, ending]))


def require_followed(pairs: np.ndarray, horizon: float) -> None:
    """Refuse a horizon that lies past nearly all of this (N, 2) follow-up."""
    if not len(pairs := pairs[~np.isnan(pairs[:, 0])]):
        return
    if (longest := pairs[:, 0].max()) < horizon or not FollowUp.of(pairs, horizon).reaches_horizon:
        raise InputError(
            f"The horizon of {horizon:g} is past nearly all the follow-up, whose median is "
            f"{np.median(pairs[:, 0]):.4g} and whose longest is {longest:.4g}. Choose an earlier "
            "one, and check that both are in the same unit."
        )
