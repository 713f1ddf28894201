"""Read how each row's follow-up ended, and refuse follow-up that cannot be right."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from secondsite.errors import InputError, listed
from secondsite.metrics.censoring import CENSORED, COMPETING, FollowUp
from secondsite.notices import notice
from secondsite.tables.labels import binary_labels, canonical
from secondsite.tables.table import Table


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
    spellings = [text for text, own in spelled.items() if own in rivals]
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
