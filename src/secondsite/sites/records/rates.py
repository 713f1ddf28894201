"""Tell rates from single doses, and keep each rate in force until it is changed.

A step holds the rate that is in force at its end, which is the one that acts on the next step. No
step reads anything from later, so a rate whose charting just stops runs on for a fixed time.
"""

import json
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from secondsite.errors import InputError, listed
from secondsite.notices import notice
from secondsite.sites.records.description import Description
from secondsite.sites.records.dictionary import DOSE, EITHER, RATE, UNTIL_CHANGED, Entry
from secondsite.sites.records.grid import Grid
from secondsite.sites.records.levels import Level, category, variable_of
from secondsite.sites.records.stays import VISIT
from secondsite.sites.records.units import is_amount_unit, rate_unit
from secondsite.tables.names import toml_key, toml_value

LEEWAY = 1 + 1e-5  # for rounding errors in the time since a rate was charted
FEW_BLANKS = 0.02  # if no more of the doses have a blank step after them, rows are just missing
STALE_HOURS = 24  # a rate that is not charted for longer may have ended with no 0

_STOPPED = r"^(off|stop(ped)?|paused?|held|on hold|discontinued|d/?c('?d)?)\.?$"
_RATE_NAME = (
    r"\b(rate|peep|(infusion|procedure) start)\b"
    r"|\b(ng|mcg|ug|μg|mg|units?|ml) (per )?(kg (per )?)?(min|h|hr|hour)\b"
)


def given_as(name: str, description: Description, units: Sequence[str] = ()) -> str:
    """Return `RATE`, `DOSE` or `EITHER` for a treatment, and "" for any other variable.

    What is declared comes first, then what a model or an earlier site knows, and then what the
    variable's name and its `units` show.
    """
    known, says = description.known_given(name), description.giving(name)
    if "rates" in says:
        return RATE
    if "amounts" in says and ("treatments" in says or (known and known.given)):
        return DOSE
    if known and known.given != EITHER:
        return known.given
    if not (known or "treatments" in says):
        return ""
    words = re.sub(r"[\W_]+", " ", " ".join(description.names_of(name)))
    if units and all(map(rate_unit, units)):
        return RATE
    if units and all(map(is_amount_unit, units)):  # between visits, mg may be a daily dose
        return EITHER if description.step == VISIT else DOSE
    named = bool(re.search(_RATE_NAME, words))
    if any(map(rate_unit, units)) or named == ("bolus" in words):
        return EITHER
    return RATE if named else DOSE


def with_given(entry: Entry, units: pl.Series | None, description: Description, site: str) -> Entry:
    """Add how a variable is given, and refuse a site that says the opposite of what is known."""
    each = [entry.unit] if entry.unit else [] if units is None else units.drop_nulls().unique()
    given, name = given_as(entry.column, description, list(each)), entry.variable
    known = description.known_given(entry.column)
    if known and known.given != EITHER and (known.given == RATE) != (given == RATE):
        setting, learned = ("rates", "was no rate") if given == RATE else ("amounts", "is a rate")
        raise InputError(
            f"{site} lists {name} under {setting}, but for the model or an earlier site it "
            f"{learned}, so its blanks would mean the opposite. Remove it there, or train a model "
            f"with it under {setting} at every site."
        )
    lasts = description.lasting(entry.column) or (known and known.lasts) or math.inf
    return replace(entry, given=given, lasts=lasts if given == RATE and lasts < math.inf else None)


def zero_stops(
    name: str, values: np.ndarray, odd: np.ndarray, text: pl.Series, description: Description
) -> tuple[np.ndarray, pl.Series]:
    """Set a treatment's `values` to 0 where a word such as "off" stands among its numbers.

    `odd` are the rows that may hold no plain number, and `text` their cells. Return the rest.
    """
    if not (len(odd) and given_as(name, description)) or np.isnan(values).all():
        return odd, text
    if "categorical" in description.declaring(name) or description.known_levels(name) - {""}:
        return odd, text
    stops = text.cast(pl.String).str.to_lowercase().str.contains(_STOPPED).fill_null(False)
    values[odd[stops.to_numpy()]] = 0
    return odd[~stops.to_numpy()], text.filter(~stops)


def rates_in(entries: Iterable[Entry], names: Sequence[str]) -> np.ndarray:
    """Return the hours for which a value of each of these variables stays in force. They are
    infinite for a rate that runs until it is changed, and 0 for what is no rate."""
    rates = {e.variable.casefold(): e.lasts or math.inf for e in entries if e.given == RATE}
    return np.array([rates.get(variable_of(name).casefold(), 0.0) for name in names])


def in_force(column: np.ndarray, time: np.ndarray, offsets: np.ndarray, lasts: float) -> np.ndarray:
    """Return the (R,) rate at each step: the last one charted in its stay, or 0 if that is over
    `lasts` hours old. It is missing until the first is charted."""
    charted = _last_charted(column, offsets)
    running = np.where(time - time[charted] <= lasts * LEEWAY, column[charted], 0)
    return np.where(charted < 0, np.nan, running)


def held_stay(values: np.ndarray, time: np.ndarray, lasts: np.ndarray) -> np.ndarray:
    """Return one stay's (T, V) values with the rates in force, to check an exported model by."""
    held = values.copy()
    for at in np.flatnonzero(lasts):
        held[:, at] = in_force(values[:, at], time, np.array([0, len(time)]), lasts[at])
    return held


def rates_metadata(entries: Iterable[Entry], names: Sequence[str]) -> dict[str, str]:
    """Return what an exported model says of those of its variables that are rates."""
    each = zip(names, rates_in(entries, names).tolist(), strict=True)
    rates = {name: hours if hours < math.inf else None for name, hours in each if hours}
    rule = "NaN keeps one of `rates` running, for at most its hours if it has any, and 0 stops it."
    return {"rates": json.dumps(rates), "blank_rates": rule} if rates else {}


def _last_charted(column: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return the (R,) latest row of each row's stay that has a value by then, or −1."""
    rows = np.maximum.accumulate(np.where(np.isnan(column), -1, np.arange(len(column))))
    return np.where(rows >= np.repeat(offsets[:-1], np.diff(offsets)), rows, -1)


def fill_rates(
    grid: Grid, variables: Sequence[str], values: np.ndarray, description: Description
) -> None:
    """Keep each rate in force in the (R, V) values, and settle what each other treatment is."""
    raw, time, unsure, doses = grid.raw, grid.time, [], set()
    lasts = rates_in(raw.dictionary, variables)
    undecided = {entry.variable.casefold() for entry in raw.dictionary if entry.given == EITHER}
    undecided -= {entry.variable.casefold() for entry in raw.dictionary if entry.given == DOSE}
    for at, name in enumerate(variables):
        column, key = values[:, at], variable_of(name).casefold()
        if lasts[at]:
            if lasts[at] == math.inf and not raw.visits:
                _note_stale(grid, name, column)
            column[:] = in_force(column, time, grid.offsets, lasts[at])
        elif key in undecided and _is_followed_by_blanks(column, grid.offsets):
            if np.isin(np.nan_to_num(column), (0, 1)).all():
                doses.add(key)
            else:
                unsure.append(name)
    if unsure:
        raise _question(raw.name, unsure, description)
    raw.dictionary = [
        replace(e, given=DOSE) if e.variable.casefold() in doses else e for e in raw.dictionary
    ]
    held = [at for at, name in enumerate(variables) if lasts[at] and isinstance(name, Level)]
    for kind in {category(variables[at]) for at in held}:  # one that has ended is no new category
        levels = [at for at in held if category(variables[at]) == kind]
        values[np.flatnonzero(~values[:, levels].any(1))[:, None], levels] = np.nan


def _is_followed_by_blanks(column: np.ndarray, offsets: np.ndarray) -> bool:
    """Tell whether reading a treatment as a rate would differ from reading it as single doses."""
    given = np.nan_to_num(column) != 0
    given[offsets[1:] - 1] = False  # nothing follows a stay's last step
    return bool(np.isnan(column[1:][given[:-1]]).sum() > FEW_BLANKS * given.sum())


def _question(site: str, names: list[str], description: Description) -> InputError:
    """Ask what these treatments are. Each answer keeps what its setting lists already."""
    times = {
        name: UNTIL_CHANGED if hours == math.inf else f"{hours:g}h"
        for name, hours in (description.rates | dict.fromkeys(names, math.inf)).items()
    }
    rates = in_python = toml_value(list(times))
    if set(times.values()) != {UNTIL_CHANGED}:
        rates = "{ " + ", ".join(f'{toml_key(n)} = "{t}"' for n, t in times.items()) + " }"
        in_python = "{" + ", ".join(f'{toml_value(n)}: "{t}"' for n, t in times.items()) + "}"
    amounts = toml_value([*description.amounts, *names])
    return InputError(
        f"{site}: {listed(names, 20)} {'has' if len(names) == 1 else 'each have'} steps with no "
        "value after a dose, which can mean two things. Say which in site.toml, above the first "
        "[heading], or as an argument of describe_site.\n"
        "A rate, such as an infusion or a ventilator setting, runs on until it is changed:\n"
        f"  rates = {rates}\n  describe_site(..., rates={in_python})\n"
        "Single doses are added up within a step, and a blank means that none was given:\n"
        f"  amounts = {amounts}\n  describe_site(..., amounts={amounts})"
    )


def _note_stale(grid: Grid, name: str, column: np.ndarray) -> None:
    """Give a notice of a rate that runs on to the end of stays, long after it was last charted."""
    ends, time = grid.offsets[1:][np.diff(grid.offsets) > 0] - 1, grid.time
    charted = _last_charted(column, grid.offsets)[ends]
    stale = (charted >= 0) & (column[charted] != 0) & (time[ends] - time[charted] > STALE_HOURS)
    if stale.any():
        name = variable_of(name)
        notice(
            f"{grid.raw.name}: {name} runs on to the end of {stale.sum():,} stay(s), over "
            f"{STALE_HOURS} hours after it was last charted. If it can end with no 0, say how long "
            f'a value stays in force: rates = {{ {toml_key(name)} = "12h" }} in site.toml.'
        )
