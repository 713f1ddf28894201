"""The variables that a model knows, each with a scale from the first site to measure it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from decimal import ROUND_CEILING, ROUND_FLOOR, ROUND_HALF_EVEN, Context

import numpy as np

from secondsite.data.stays.spread import centre_and_spread, usual_gap
from secondsite.data.stays.stays import LEVEL_MARK, Stays
from secondsite.errors import listed
from secondsite.notices import notice

RELIABLE_SCALE_STAYS = 20  # a scale from fewer stays than this is replaced if a later site has more
RANGE_STAYS = 10
FEW_STAYS = 3  # a name that fewer stays have is left out of a model, and such a value is rounded
VITAL_FREQUENCY = 0.2  # a vital sign is measured at this share of the steps or more
LINEAR_RANGE = 2.0  # in spreads from the centre; beyond it, values are compressed like a logarithm
MAX_SPREADS = 1e4  # values further than this from the centre are clipped
MIN_DRIFT = 0.01


@dataclass(frozen=True)
class Variable:
    """A measurement or a treatment, as it is stored in a model file.

    Attributes:
        name: Its name, which is matched between sites in any letter case.
        treatment: Whether it is a dose that is given, and not a measurement.
        centre: The median of a measurement. It is 0 for a treatment.
        spread: A robust standard deviation, or the usual dose of a treatment. It is 0 until the
            variable has been seen to vary, and until then its value is ignored.
        stays: How many stays measured it at the site that gave its scale. With 0 it is ignored.
        frequency: The share of the steps at that site at which it was measured, or given.
        dynamic: Whether it changes within a stay, other than at a constant rate as a clock does.
        drift: The root mean square of its change from one scaled value to the next.
        tick: For a variable that runs like a clock, its change at each step, in spreads.
        low: Its lowest value, or lowest dose, at all the sites so far, rounded down.
        high: Its highest value or dose, rounded up.
    """

    name: str
    treatment: bool = False
    centre: float = 0.0
    spread: float = 0.0
    stays: int = 0
    frequency: float = 0.0
    dynamic: bool = False
    drift: float = 1.0
    tick: float = 0.0
    low: float = 0.0
    high: float = 0.0

    def __post_init__(self) -> None:
        if min(self.spread, self.stays, self.frequency) < 0:
            raise ValueError("a variable has a negative spread or count")

    def is_far(self, values: np.ndarray) -> np.ndarray:
        """Mark the values that are beyond its range by that range's width, or have a new sign.

        A clock runs on without limit, and a range from very few stays says little.
        """
        width = self.high - self.low
        if self.tick or not width or self.stays < RANGE_STAYS:
            return np.zeros(values.shape, bool)
        low = values < 0 if 0 <= self.low < width else values <= self.low - width
        return low | (values >= self.high + width)

    @property
    def vital(self) -> bool:
        """Whether this is a vital sign: it changes within stays, and is measured often."""
        return self.dynamic and self.frequency >= VITAL_FREQUENCY


def updated_variables(known: Sequence[Variable], stays: Stays, site: str) -> tuple[Variable, ...]:
    """Return the known variables, updated from a site's training stays, and then its new ones.

    Every range is widened to cover this site. A variable gets its scale here if it has no reliable
    one yet and this site gives a better one.
    """
    names = {variable.name.casefold() for variable in known}
    new = sorted((n for n in stays.variables if n.casefold() not in names), key=str.casefold)
    stay = stays.stay_of_row
    if rare := [name for name in new if _is_rare_name(stays, name, stay)]:
        notice(
            f"{site}: {len(rare)} variable(s) or categories are in under {FEW_STAYS} training "
            f"{stays.unit}s, and are ignored.",
            site,
        )
        new = [name for name in new if name not in rare]
    variables = [*known, *(Variable(name, name in stays.treatments) for name in new)]
    columns = stays.columns([variable.name for variable in variables])
    for index, (old, column) in enumerate(zip(variables, columns, strict=True)):
        if column < 0:
            continue
        variables[index] = widened = _with_wider_range(old, values := stays.column(column), stay)
        if old.stays < RELIABLE_SCALE_STAYS or not old.spread:
            rescaled = _with_scale(widened, values, stay)
            if (rescaled.spread > 0, rescaled.stays) > (old.spread > 0, old.stays):
                variables[index] = rescaled

    here = [variable for variable, column in zip(variables, columns, strict=True) if column >= 0]
    if known and new:
        notice(f"{site} brings new variables, which are added to the model: {listed(new)}.", site)
    given = {name.casefold() for name in stays.treatments}
    if late := [v.name for v in variables if v.name.casefold() in given and not v.treatment]:
        notice(
            f"{site} lists {listed(late)} among its treatments, but the model keeps them as "
            "measurements, which is how it first learned them."
        )
    if empty := [variable.name for variable in here if not variable.stays]:
        notice(
            "No training stay measures these variables, so they are ignored until a site does: "
            f"{listed(empty)}."
        )
    if constant := [variable.name for variable in here if variable.stays and not variable.spread]:
        notice(
            "Each of these variables is constant in training, so its value is ignored until it "
            f"varies: {listed(constant)}."
        )
    return tuple(variables)


def by_variable(names: Sequence[str]) -> tuple[list[str], np.ndarray]:
    """Return the distinct variables behind these names, and the place of each name among them.

    All the levels of a categorical variable count as that one variable.
    """
    stems = [name.partition(LEVEL_MARK)[0] for name in names]
    distinct = {stem.casefold(): stem for stem in stems}
    place = {key: at for at, key in enumerate(distinct)}
    return list(distinct.values()), np.array([place[stem.casefold()] for stem in stems], np.int64)


def _is_rare_name(stays: Stays, name: str, stay: np.ndarray) -> bool:
    """Tell whether this is a category, or a name from a long table, that very few stays have.

    Such a name comes from a cell of the data, so it might identify a patient.
    """
    level = LEVEL_MARK in name
    if not level and not (stays.long and len(stays) >= RELIABLE_SCALE_STAYS):
        return False
    column = stays.column(stays.variables.index(name))
    return _in_few_stays(column > 0 if level else ~np.isnan(column), stay)


def _in_few_stays(rows: np.ndarray, stay: np.ndarray) -> bool:
    """Tell whether the marked rows belong to fewer than FEW_STAYS stays."""
    return bool(np.count_nonzero(np.diff(stay[rows], prepend=-1)) < FEW_STAYS)


def _with_wider_range(variable: Variable, column: np.ndarray, stay: np.ndarray) -> Variable:
    """Return the variable with its range widened to cover this column. Doses of 0 do not count."""
    rows = ~np.isnan(column) & ((column != 0) | (not variable.treatment))
    values = column[rows]
    has_range = variable.spread > 0 if variable.treatment else variable.stays > 0
    if has_range:
        values = np.append(values, [variable.low, variable.high])
    if not len(values):
        return variable
    low, high = values.min(), values.max()
    if variable.treatment and low == high and (variable.spread or not _in_few_stays(rows, stay)):
        # A treatment that is only ever given at one dose keeps that dose exactly.
        return replace(variable, low=float(low), high=float(high))
    return replace(variable, low=two_digits(low, ROUND_FLOOR), high=two_digits(high, ROUND_CEILING))


def two_digits(value: float, rounding: str = ROUND_HALF_EVEN) -> float:
    """Round to two significant digits, so that a model file holds no patient's exact value."""
    return float(Context(2, rounding).create_decimal(str(np.float32(value))))


def _with_scale(variable: Variable, column: np.ndarray, stay: np.ndarray) -> Variable:
    """Return the variable with the scale and the behaviour over time that this column shows."""
    measured = ~np.isnan(column)
    values, stay = column[measured].astype(np.float64), stay[measured]
    if not len(values):
        return variable
    same_stay = np.diff(stay) == 0
    variable = replace(
        variable, stays=int((~same_stay).sum()) + 1, frequency=float(measured.mean())
    )
    if variable.treatment:  # on a dose's scale, 0 is "not given" and 1 is the usual dose
        given = float(np.count_nonzero(values) / len(column))
        usual, few = usual_gap(values, 0.0), _in_few_stays(values != 0, stay)
        return replace(variable, spread=two_digits(usual) if few else usual, frequency=given)
    centre, spread = centre_and_spread(values)
    if variable.stays < FEW_STAYS:
        centre, spread = two_digits(centre), two_digits(spread)
    variable = replace(variable, centre=centre, spread=spread, dynamic=False, tick=0.0)
    if not spread or not len(changes := np.diff(values)[same_stay]):
        return variable
    if changes.max() == changes.min():
        steps = np.diff(np.flatnonzero(measured))[same_stay]
        return replace(variable, tick=float(np.median(changes / steps)) / spread)
    standard = np.clip((values - centre) / spread, -MAX_SPREADS, MAX_SPREADS)
    changes = np.diff(LINEAR_RANGE * np.arcsinh(standard / LINEAR_RANGE))[same_stay]
    return replace(variable, dynamic=True, drift=max(float(np.mean(changes**2) ** 0.5), MIN_DRIFT))
