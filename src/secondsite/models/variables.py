"""The variables that a twin knows, and the scale that each got where it was first measured."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from decimal import ROUND_CEILING, ROUND_FLOOR, ROUND_HALF_EVEN, Context

import numpy as np

from secondsite.data.stays.spread import centre_and_spread, usual_gap
from secondsite.data.stays.stays import LEVEL_MARK, Stays
from secondsite.errors import listed
from secondsite.notices import notice

FIRM_STAYS = 20  # a scale from fewer stays gives way to one from more
FEW_STAYS = 3  # what fewer stays have is not written into a model file as it is
OFTEN = 0.2  # the share of steps at which a vital sign is measured, at the least
LINEAR_RANGE = 2.0  # in spreads from the centre; beyond it, values are compressed like a logarithm
MAX_SPREADS = 1e4
MIN_DRIFT = 0.01


@dataclass(frozen=True)
class Variable:
    name: str
    treatment: bool = False
    centre: float = 0.0
    spread: float = 0.0  # 0 until it has been seen to vary: its value is then ignored
    stays: int = 0  # how many stays measured it where it got its scale; with 0 it is ignored
    frequency: float = 0.0  # the share of steps at which it was measured, or given, there
    dynamic: bool = False  # it changes within a stay, and not like a clock
    drift: float = 1.0  # the usual change from one scaled value to the next
    tick: float = 0.0  # the spreads by which a clock runs on at each step
    low: float = 0.0  # the rounded range of its values, or of its doses, at all sites so far
    high: float = 0.0

    @property
    def vital(self) -> bool:
        return self.dynamic and self.frequency >= OFTEN


def updated_variables(known: Sequence[Variable], stays: Stays, site: str) -> tuple[Variable, ...]:
    """Append a site's new variables, and scale those with no firm scale on its training stays."""
    names = {variable.name.casefold() for variable in known}
    new = sorted((n for n in stays.variables if n.casefold() not in names), key=str.casefold)
    stay = stays.stay_of_row
    if rare := [name for name in new if _is_rare_name(stays, name, stay)]:
        notice(
            f"{site}: {len(rare)} variable(s) or categories are in under {FEW_STAYS} training "
            "stays, and are ignored."
        )
        new = [name for name in new if name not in rare]
    variables = [*known, *(Variable(name, name in stays.treatments) for name in new)]
    columns = stays.columns([variable.name for variable in variables])
    for index, (old, column) in enumerate(zip(variables, columns, strict=True)):
        if column < 0:
            continue
        variables[index] = widened = _widened(old, values := stays.column(column), stay)
        if old.stays < FIRM_STAYS or not old.spread:
            fresh = _scaled(widened, values, stay)
            if (fresh.spread > 0, fresh.stays) > (old.spread > 0, old.stays):
                variables[index] = fresh

    here = [variable for variable, column in zip(variables, columns, strict=True) if column >= 0]
    if known and new:
        notice(f"{site} brings new variables, which are added to the model: {listed(new)}.")
    given = {name.casefold() for name in stays.treatments}
    if late := [v.name for v in variables if v.name.casefold() in given and not v.treatment]:
        notice(f"{listed(late)}: treatments at {site}, but the model keeps them as measurements.")
    if empty := [variable.name for variable in here if not variable.stays]:
        notice(f"Not measured in training, so ignored until a site does: {listed(empty)}.")
    if constant := [variable.name for variable in here if variable.stays and not variable.spread]:
        notice(
            f"Constant in training, so the value is ignored until it varies: {listed(constant)}."
        )
    return tuple(variables)


def _is_rare_name(stays: Stays, name: str, stay: np.ndarray) -> bool:
    """A category, or a name in a long table, is the content of a cell. It might be anything."""
    level = LEVEL_MARK in name
    if not level and not (stays.long and len(stays) >= FIRM_STAYS):
        return False
    column = stays.column(stays.variables.index(name))
    return _in_few_stays(column > 0 if level else ~np.isnan(column), stay)


def _in_few_stays(rows: np.ndarray, stay: np.ndarray) -> bool:
    return bool(np.count_nonzero(np.diff(stay[rows], prepend=-1)) < FEW_STAYS)


def _widened(variable: Variable, column: np.ndarray, stay: np.ndarray) -> Variable:
    rows = ~np.isnan(column) & ((column != 0) | (not variable.treatment))
    values = column[rows]
    if variable.spread if variable.treatment else variable.stays:
        values = np.append(values, [variable.low, variable.high])
    if not len(values):
        return variable
    low, high = values.min(), values.max()
    if variable.treatment and low == high and (variable.spread or not _in_few_stays(rows, stay)):
        return replace(variable, low=float(low), high=float(high))  # the one dose that there is
    return replace(variable, low=_coarse(low, ROUND_FLOOR), high=_coarse(high, ROUND_CEILING))


def _coarse(value: float, rounding: str = ROUND_HALF_EVEN) -> float:
    """To two digits, where a model file would otherwise hold one patient's own value."""
    return float(Context(2, rounding).create_decimal(str(np.float32(value))))


def _scaled(variable: Variable, column: np.ndarray, stay: np.ndarray) -> Variable:
    measured = ~np.isnan(column)
    values, stay = column[measured].astype(np.float64), stay[measured]
    if not len(values):
        return variable
    same_stay = np.diff(stay) == 0
    variable = replace(
        variable, stays=int((~same_stay).sum()) + 1, frequency=float(measured.mean())
    )
    if variable.treatment:  # 0 stays 0, for "not given"; 1 is the usual dose
        given = float(np.count_nonzero(values) / len(column))
        usual, few = usual_gap(values, 0.0), _in_few_stays(values != 0, stay)
        return replace(variable, spread=_coarse(usual) if few else usual, frequency=given)
    centre, spread = centre_and_spread(values)
    if variable.stays < FEW_STAYS:
        centre, spread = _coarse(centre), _coarse(spread)
    variable = replace(variable, centre=centre, spread=spread, dynamic=False, tick=0.0)
    if not spread or not len(changes := np.diff(values)[same_stay]):
        return variable
    if changes.max() == changes.min():
        steps = np.diff(np.flatnonzero(measured))[same_stay]
        return replace(variable, tick=float(np.median(changes / steps)) / spread)
    standard = np.clip((values - centre) / spread, -MAX_SPREADS, MAX_SPREADS)
    changes = np.diff(LINEAR_RANGE * np.arcsinh(standard / LINEAR_RANGE))[same_stay]
    return replace(variable, dynamic=True, drift=max(float(np.mean(changes**2) ** 0.5), MIN_DRIFT))
