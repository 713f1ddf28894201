"""Join the rows of a run to those of the earlier runs, so that each counts once."""

from dataclasses import replace

import numpy as np
import polars as pl

from secondsite.errors import InputError, listed
from secondsite.monitoring.dates import day_in_words
from secondsite.monitoring.history import BY, History
from secondsite.notices import notice
from secondsite.storage.run_folder import HISTORY

_FIX = "Give it in the same form, or start again from the original model with all the rows."


def continued(earlier: History, new: History, *, visits: bool) -> History:
    """Return the earlier rows that are not given again, and then the new ones.

    A site with no labels at all takes no label away. `visits` says that a model read the rows as
    records, in which each risk rests on the visits before it.
    """
    _require_alike(earlier, new)
    again = _given_again(earlier, new)
    if visits and earlier.rows["id"].filter(~again).is_in(new.rows["id"].implode()).any():
        raise InputError(
            f"{new.about.site} lacks earlier visits of some of its records, on which their risks "
            "rest. Give each record whole, with all its visits so far."
        )
    old, rows = earlier.rows.filter(~again), new.rows
    if earlier.is_labelled and not new.is_labelled:
        notice(f"{new.about.site} has no labels, so the outcomes are those of the earlier runs.")
        old, rows = earlier.rows, rows.filter(~_given_again(new, earlier))
    horizon = new.about.horizon if new.is_labelled else earlier.about.horizon or new.about.horizon
    about = replace(new.about, horizon=horizon, resumed=earlier.about.resumed)
    joined = History(about, pl.concat(_alike(old, rows), how="diagonal_relaxed"))
    waited = joined.due[: len(old)]
    if ((waited > earlier.about.as_of) & (waited <= joined.last_day)).any() and joined.is_labelled:
        notice(
            "Some earlier rows have come due and were not given again, so their outcomes are "
            "taken as they stood. If those were not final, give these rows again."
        )
    return joined


def resumed(history: History) -> History:
    """Go on from a monitored model that has come without its history. If the site's rows reach
    back over most of what the model has learned from, start afresh from those instead."""
    about, state = history.about, history.about.resumed
    assert state is not None
    until = max(posterior.day for posterior in state.posteriors if posterior)
    if 2 * history.patients_in(history.due <= until) >= state.patients:
        return History(replace(about, resumed=None), history.rows)
    notice(
        f"The model's file has come without its {HISTORY}. Updating goes on from "
        f"{day_in_words(until, about.dated)}, without any outcome that was awaited then and is not "
        "given here, and the alarms start afresh. To lose nothing, give the run's folder."
    )
    return history


def _require_alike(earlier: History, new: History) -> None:
    before, now = earlier.about, new.about
    if before.named and now.named and before.site.casefold() != now.site.casefold():
        raise InputError(
            f"The earlier run monitored {before.site}, but these rows are of {now.site}. Start "
            "each site from the original model."
        )
    differences = {
        "outcome": before.outcome != now.outcome,
        "kind of date": before.dated != now.dated,
        "horizon": earlier.is_labelled and new.is_labelled and before.horizon != now.horizon,
    }
    if what := next((name for name, differs in differences.items() if differs), None):
        raise InputError(f"{now.site} has another {what} than the earlier rows had. {_FIX}")


def _given_again(earlier: History, new: History) -> np.ndarray:
    """Mark the earlier rows that are among the new ones.

    A row with an id is known by that and its day or, if its date was corrected, by that and its
    risk. One without an id is known by its day and its risk, unless every day is given again in
    full.
    """

    def among(*names: str) -> np.ndarray:
        old, given = (_keys(one, names) for one in (earlier, new))
        return old.is_in(given.implode()).to_numpy()

    if not (earlier.rows["id"].has_nulls() or new.rows["id"].has_nulls()):
        return among("id", "day") | among("id", "risk")
    if among("day").all() and np.ptp(earlier.day) > 0:
        return np.ones(len(earlier), bool)
    again = among("day", "risk")
    if np.isin(earlier.day[~again & (earlier.day < earlier.day.max())], new.day).any():
        notice(
            f"{new.about.site} has rows on days that were given before. Without ids, any whose "
            "risk has changed counts twice. To rule that out, give each row an `id`."
        )
    return again


def _keys(history: History, names: tuple[str, ...]) -> pl.Series:
    """Rows that agree in these columns are told apart by their order in time."""
    rows = history.rows.select("id", "day", "hours", risk=history.risks[:, 0].round(9))
    nth = pl.col("hours").rank("ordinal").over(names).alias("nth")
    return rows.select(pl.struct(*names, nth)).to_series()


def _alike(old: pl.DataFrame, new: pl.DataFrame) -> list[pl.DataFrame]:
    """Spell the new columns as the old ones are, and fill in any follow-up that one part lacks."""
    spelled = {name.casefold(): name for name in old.columns}
    new = new.rename(lambda name: spelled.get(name.casefold(), name))
    if added := [n for n in new.columns if n.startswith(BY) and n not in old.columns and len(old)]:
        names = listed(name.removeprefix(BY) for name in added)
        raise InputError(f"The earlier rows have no {names}. To add that to `by`, give them again.")
    changed = [
        name.partition(":")[2]
        for name in new.columns
        if name in old.columns
        and old[name].count() * new[name].count()
        and old[name].dtype.is_numeric() != new[name].dtype.is_numeric()
    ]
    if changed:
        notice(f"{listed(changed)} changed between numbers and words since the last run.")
    parts = [old, new]
    for at, part in enumerate(parts):
        if "follow_up" in parts[1 - at].columns and "follow_up" not in part.columns:
            parts[at] = part.with_columns(follow_up=pl.Series(np.full((len(part), 3), np.nan)))
    return parts
