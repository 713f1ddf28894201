"""Turn a column of outcomes into 0 and 1. The event is never chosen by alphabetical order."""

from collections.abc import Sequence
from dataclasses import replace
from difflib import get_close_matches

import numpy as np
import polars as pl

from secondsite.errors import InputError, listed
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
