"""The variables that a model knows, each with a scale from the first site to measure it.

All that is stored of a variable rests on at least the site's `min_patients` patients.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from decimal import ROUND_HALF_EVEN, Context
from functools import lru_cache
from statistics import NormalDist
from typing import TypeVar

import numpy as np

from secondsite.disclosure import MIN_PATIENTS, is_small, rounded_down
from secondsite.errors import listed
from secondsite.learners.content import column_hashes
from secondsite.learners.few_patients import (
    patient_numbers,
    reached_by,
    rough,
    rounded_among,
    roundest,
)
from secondsite.metrics.small_samples import count_patients
from secondsite.notices import notice
from secondsite.sites.cache import blocks, stacked
from secondsite.sites.records.levels import Level, Name, variable_of
from secondsite.sites.records.stays import Stays
from secondsite.sites.records.units import centre_and_spread, usual_gap

S = TypeVar("S", bound=Stays)

RELIABLE_SCALE_STAYS = 20  # a scale from fewer is replaced if a later site has more
RANGE_STAYS = 10

VITAL_FREQUENCY = 0.2  # a vital sign is measured at this share of the steps or more
LINEAR_RANGE = 2.0  # in spreads from the centre; beyond it, values are compressed like a logarithm
MAX_SPREADS = 1e4  # values further than this from the centre are clipped
MIN_DRIFT = 0.01
MIN_DOSE_DRIFT = 0.1
MOST_STOPS = 0.25  # a dose that is stopped less often runs like a rate, whatever its site says


@dataclass(frozen=True)
class Variable:
    """A measurement or a treatment, as it is stored in a model file.

    Attributes:
        name: Its name, which is matched between sites in any letter case.
        treatment: Whether it is a dose that is given, and not a measurement.
        centre: The median of a measurement, rounded. It is 0 for a treatment.
        spread: A robust standard deviation, or the usual dose of a treatment. It is 0 until the
            variable has been seen to vary, and until then its value is ignored.
        stays: How many patients had it measured at the site that gave its scale, rounded down.
            With 0 it is ignored.
        frequency: The share of the steps at that site at which it was measured, or given.
        dynamic: Whether it changes within a stay, other than at a constant rate as a clock does.
        drift: The root mean square of its change from one scaled value to the next.
        tick: For a variable that runs like a clock, its change at each step, in spreads.
        low: The lowest value or dose that `min_patients` patients of one site reach, rounded up.
        high: The highest one that so many reach, rounded down.
        open_below: Whether values are expected below `low`. They are not if `min_patients` patients
            have exactly that value, as they do at the end of a scale.
        open_above: The same for `high`.
        mean: The rounded mean of a level, or of a number that has only two values, one apart.
        blanks: Whether the model has learned from patients without it, where `frequency` does not
            tell, since that is one site's.
        stops: For a treatment that runs on from step to step, the share of its steps after which
            it is stopped. Its `drift` is then that of its dose while it runs.
    """

    name: Name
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
    open_below: bool = False
    open_above: bool = False
    mean: float | None = None
    blanks: bool | None = None
    stops: float | None = None

    def __post_init__(self) -> None:
        if min(self.spread, self.stays, self.frequency, self.stops or 0) < 0:
            raise ValueError("a variable has a negative spread or count")

    @property
    def plausible(self) -> tuple[float, float]:
        """Its range, widened at each open end to where the most extreme patients usually lie.

        The widening gives no value a new sign.
        """
        low, high = self.low, self.high
        if self.open_below:
            low -= max(self.spread, (self.centre - low) / 2)
        if self.open_above:
            high += max(self.spread, (high - self.centre) / 2)
        return max(low, 0.0) if self.low >= 0 else low, high

    def is_far(self, values: np.ndarray) -> np.ndarray:
        """Mark the values that are beyond its plausible range by its width, or have a new sign.

        A clock runs on without limit, and a range from very few patients says little.
        """
        low, high = self.plausible
        width = high - low
        if self.tick or not width or self.stays < RANGE_STAYS:
            return np.zeros(values.shape, bool)
        below = values < 0 if 0 <= low < width else values <= low - width
        return below | (values >= high + width)

    @property
    def complete(self) -> bool:
        """Whether training had it at every step, or lacked it in too few patients to learn from."""
        return not self.treatment and (
            self.frequency >= 1 if self.blanks is None else not self.blanks
        )

    @property
    def vital(self) -> bool:
        """Whether this is a vital sign: it changes within stays, and is measured often."""
        return self.dynamic and self.frequency >= VITAL_FREQUENCY


def updated_variables(known: Sequence[Variable], stays: Stays, site: str) -> tuple[Variable, ...]:
    """Return the known variables, updated from a site's training stays, and then its new ones.

    Every range is widened to cover this site. A variable gets its scale here if it has no reliable
    one yet and this site gives a better one. One that is too rare here takes nothing from the site.
    """
    names = {variable.name.casefold() for variable in known}
    new = [name for name in stays.variables if name.casefold() not in names]
    if new:  # their order decides which random numbers each gets
        content = dict(zip(stays.variables, column_hashes(stays).tolist(), strict=True))
        new.sort(key=lambda name: (content[name], name.casefold()))
    variables = [*known, *(Variable(name, name in stays.treatments) for name in new)]
    columns = stays.columns([variable.name for variable in variables])
    stay, rare = stays.stay_of_row, set()
    patient, limit = patient_numbers(stays)[stay], stays.limits.min_patients
    for index, (old, column) in enumerate(zip(variables, columns, strict=True)):
        if old.complete and count_patients(patient[stays.blanks(old.name)]) >= limit:
            variables[index] = old = replace(old, blanks=True)
        if column < 0:
            continue
        values = stays.column(column)
        is_rare = _replacement(values, patient, limit, old.treatment) is not None
        if is_rare or (
            index >= len(known)
            and is_rare_name(stays, old.name, values, patient, stays.limits.min_patients)
        ):
            rare.add(old.name)
            continue
        variables[index] = widened = _with_wider_range(old, values, patient, limit)
        if old.stays < RELIABLE_SCALE_STAYS or not old.spread:
            rescaled = _with_scale(widened, values, stay, patient, limit)
            if rescaled.treatment and rescaled.spread:
                is_rate = variable_of(old.name).casefold() in stays.rates
                rescaled = _with_running(rescaled, values, stay, patient, limit, is_rate=is_rate)
            if (rescaled.spread > 0, rescaled.stays) > (old.spread > 0, old.stays):
                variables[index] = rescaled
    note_rare(rare, stays, site)

    variables[len(known) :] = [v for v in variables[len(known) :] if v.name not in rare]
    earlier = {variable_of(name) for name in names}
    added = by_variable(sorted(name for name in new if name not in rare))[0]
    if known and (added := [name for name in added if name.casefold() not in earlier]):
        text = f"{site} brings new variables, which the model adds: {listed(added)}."
        notice(text, site, kind="new variables")
    given = {name.casefold() for name in stays.treatments}
    if late := [v.name for v in variables if v.name.casefold() in given and not v.treatment]:
        notice(
            f"{site} lists {listed(late)} among its treatments, but the model keeps them as "
            "measurements, which is how it first learned them."
        )
    return tuple(variables)


def by_variable(names: Sequence[str]) -> tuple[list[str], np.ndarray]:
    """Return the distinct variables behind these names, and the place of each name among them.

    All the levels of a categorical variable count as that one variable.
    """
    stems = [variable_of(name) for name in names]
    distinct = {stem.casefold(): stem for stem in stems}
    place = {key: at for at, key in enumerate(distinct)}
    return list(distinct.values()), np.array([place[stem.casefold()] for stem in stems], np.int64)


def note_rare(names: Collection[str], stays: Stays, site: str) -> None:
    """Give notice of the variables that are too rare to learn from at a site."""
    if names:
        stems = "" if stays.long else f": {listed(by_variable(sorted(names))[0])}"
        notice(
            f"{site}: {len(names)} variable(s) or categories are in under "
            f"{stays.limits.min_patients} training patients, or vary in so few, and are ignored "
            f"there{stems}.",
            site,
            kind="rare variables",
        )


def is_rare_name(
    stays: Stays, name: str, column: np.ndarray, patient: np.ndarray, limit: int
) -> bool:
    """Tell whether this is a category, or a name from a long table, that too few patients have.

    Such a name comes from a cell of the data, so it might identify a patient.
    """
    level = isinstance(name, Level)
    if not (level or stays.long):
        return False
    rows = column > 0 if level else ~np.isnan(column)
    return count_patients(patient[rows]) < limit


def without_rare_values(stays: S) -> S:
    """Return the stays with nothing in a variable that sets fewer than `min_patients` apart.

    A network has weights for each variable and for its absence, which only those patients would
    move. So a variable that too few have is blanked. If too few differ from its usual value, or
    lack a value, they get the usual one.
    """
    patient, limit = patient_numbers(stays)[stays.stay_of_row], stays.limits.min_patients
    everywhere, where_missing = {}, {}
    for at, name in enumerate(stays.variables):
        column, treatment = stays.column(at), name in stays.treatments
        missing = np.isnan(column)
        if (usual := _replacement(column, patient, limit, treatment)) is not None:
            everywhere[at] = usual
        if not treatment and is_small(count_patients(patient[missing]), limit):
            where_missing[at] = _middle(column[~missing]) if usual is None else usual
    if not (everywhere or where_missing):
        return stays

    def merged(rows: slice) -> np.ndarray:
        values = np.array(stays.values[rows])
        for at, usual in everywhere.items():
            values[~np.isnan(values[:, at]) | (stays.variables[at] in stays.treatments), at] = usual
        for at, usual in where_missing.items():
            values[np.isnan(values[:, at]), at] = usual
        return values

    each = map(merged, blocks(stays.values))
    return replace(stays, values=stacked(each, len(stays.variables), [stays.values]))


@lru_cache(maxsize=4096)
def two_digits(value: float, rounding: str = ROUND_HALF_EVEN) -> float:
    """Round to two significant digits, so that a model file holds no patient's exact value."""
    return float(Context(2, rounding).create_decimal(str(np.float32(value))))


def from_version_1(variable: Variable) -> Variable:
    """Return a variable from a file of format version 1 with its statistics rounded.

    That file's range is the most extreme patients'. It is cut back to what `MIN_PATIENTS` patients
    would reach if the values were normal.
    """
    patients, centre, spread = variable.stays, variable.centre, variable.spread
    if not patients:
        return variable
    rounded = replace(
        variable,
        stays=rounded_down(patients, MIN_PATIENTS),
        frequency=rough(variable.frequency, min(patients, 1000), MIN_PATIENTS),
    )
    if not spread or isinstance(variable.name, Level) or (variable.low, variable.high) == (0, 1):
        return rounded
    if variable.treatment and variable.low == variable.high:
        return rounded
    digits = decimals_for(spread)
    # Where most values are alike, the spread is the distance of the others, who may be very few.
    alike = variable.treatment or centre in (variable.low, variable.high)
    centre, spread = round(centre, digits), round(spread, digits if alike else digits + 1)
    reach = spread * NormalDist().inv_cdf(max(0.5, 1 - MIN_PATIENTS / patients))
    middle = math.copysign(spread, variable.high) if variable.treatment else centre
    if variable.treatment:  # its spread is its usual dose, and doses vary by about half of that
        reach /= 2
    low, high = (
        float(np.clip(round(end, digits), variable.low, variable.high))
        for end in (middle - reach, middle + reach)
    )
    return replace(
        rounded,
        centre=centre,
        spread=spread,
        tick=variable.tick * variable.spread / spread,
        low=low,
        high=high,
        open_below=low > variable.low and not variable.treatment,
        open_above=high < variable.high and not variable.treatment,
    )


def decimals_for(spread: float) -> int:
    """Return the decimal places at which values with this spread keep two digits of it."""
    return 1 - math.floor(math.log10(spread))


def rounded_mean(least: float, mean: float, patients: int, limit: int) -> float:
    """Round the mean of values that are `least` or one more, to steps of over `limit` patients."""
    steps = next((n for n in (100, 50, 20, 10, 5, 4) if n * limit < patients), 2)
    return float(least + round((mean - least) * steps) / steps)


def _middle(values: np.ndarray) -> float:
    """Return a median that is one of the values."""
    return float(np.quantile(values, 0.5, method="lower")) if len(values) else math.nan


def _replacement(
    column: np.ndarray, patient: np.ndarray, limit: int, treatment: bool
) -> float | None:
    """Return None if a model may learn from this column, and else the value to put in its place.

    That is the usual value if too few patients have another, or NaN if too few have even that.
    """
    measured = ~np.isnan(column)
    if not measured.any():
        return None
    if count_patients(patient[measured]) < limit:
        return math.nan
    if treatment and is_small(count_patients(patient[measured & (column != 0)]), limit):
        return 0.0
    rows = measured | treatment  # a missing dose is one of 0
    values, patient = np.nan_to_num(column[rows]), patient[rows]
    for usual in dict.fromkeys([_middle(values), float(values.min()), float(values.max())]):
        same = values == usual
        others, sharing = count_patients(patient[~same]), count_patients(patient[same])
        # Among exactly `limit` different values, too few differ from each, yet none is usual.
        if is_small(others, limit) and sharing > 1:
            return usual if sharing >= limit else math.nan
    return None


def _with_wider_range(
    variable: Variable, column: np.ndarray, patient: np.ndarray, limit: int
) -> Variable:
    """Return the variable with its range widened by this column's. Doses of 0 do not count."""
    rows = ~np.isnan(column) & ((column != 0) | (not variable.treatment))
    if not rows.any():
        return variable
    values, patient = column[rows], patient[rows]
    centre = rounded_among(float(np.median(values.astype(np.float64))), values, patient, limit)
    low, open_below = _upper_bound(-values, -centre, patient, limit)
    high, open_above = _upper_bound(values, centre, patient, limit)
    if variable.spread > 0 if variable.treatment else variable.stays > 0:
        low, open_below = max((low, open_below), (-variable.low, variable.open_below))
        high, open_above = max((high, open_above), (variable.high, variable.open_above))
    if variable.treatment:  # a plan keeps to the doses that enough patients were given
        open_below = open_above = False
    return replace(variable, low=0.0 - low, high=high, open_below=open_below, open_above=open_above)


def _upper_bound(
    values: np.ndarray, centre: float, patient: np.ndarray, limit: int
) -> tuple[float, bool]:
    """Return a value that `limit` patients reach, or else the centre, and whether it is open."""
    bound = reached_by(limit, values, patient)
    if count_patients(patient[values == bound]) >= limit:
        return max(bound, centre), False
    inner = max(reached_by(2 * limit, values, patient), centre)
    return roundest(inner, bound, (inner + bound) / 2), True


def _coverage(rows: np.ndarray, patient: np.ndarray, limit: int) -> tuple[int, float]:
    """Return the patients who have any of the marked rows, and those rows' share of all.

    Both are rounded, and if too few patients have no such row, they count as having one.
    """
    has = np.bincount(patient, rows) > 0
    everyone, count = len(has), int(has.sum())
    if not count:
        return 0, 0.0
    share = min(1.0, rough(rows.sum() / has[patient].sum(), count, limit))
    patients = rounded_down(everyone if everyone - count < limit else count, limit)
    return patients, share * patients / rounded_down(everyone, limit)


def _with_scale(
    variable: Variable, column: np.ndarray, stay: np.ndarray, patient: np.ndarray, limit: int
) -> Variable:
    """Return the variable with the scale and the behaviour over time that this column shows."""
    measured = ~np.isnan(column)
    if not measured.any():
        return variable
    patients, frequency = _coverage(measured, patient, limit)
    variable = replace(variable, stays=patients, frequency=frequency)
    if variable.treatment:  # on a dose's scale, 0 is "not given" and 1 is the usual dose
        given = measured & (column != 0)
        doses = np.abs(column[given]).astype(np.float64)
        usual = rounded_among(usual_gap(doses, 0.0), doses, patient[given], limit)
        return replace(variable, spread=usual, frequency=_coverage(given, patient, limit)[1])
    values, stay, patient = column[measured].astype(np.float64), stay[measured], patient[measured]
    centre, spread = centre_and_spread(values)
    if count_patients(patient[values == centre]) >= limit:  # the few others may decide the spread
        patients = max(1, count_patients(patient[values != centre]))
    centre, spread = rounded_among(centre, values, patient, limit), rough(spread, patients, limit)
    variable = replace(variable, centre=centre, spread=spread, dynamic=False, tick=0.0)
    least = values.min()
    two_values = least.is_integer() and np.isin(values, (least, least + 1)).all()
    mean = rounded_mean(least, values.mean(), variable.stays, limit) if two_values else None
    variable = replace(variable, mean=mean)
    same_stay = np.diff(stay) == 0
    changes = np.diff(values)[same_stay]
    changing = count_patients(patient[1:][same_stay][changes != 0])
    if not spread or changing < limit:
        return variable
    if changes.max() == changes.min():
        steps = np.diff(np.flatnonzero(measured))[same_stay]
        return replace(variable, tick=float(np.median(changes / steps)) / spread)
    changes = np.diff(_scaled((values - centre) / spread))[same_stay]
    drift = rough(float(np.mean(changes**2) ** 0.5), changing, limit)
    return replace(variable, dynamic=True, drift=max(drift, MIN_DRIFT))


def _scaled(spreads: np.ndarray) -> np.ndarray:
    return LINEAR_RANGE * np.arcsinh(spreads.clip(-MAX_SPREADS, MAX_SPREADS) / LINEAR_RANGE)


def _with_running(
    treatment: Variable,
    column: np.ndarray,
    stay: np.ndarray,
    patient: np.ndarray,
    limit: int,
    *,
    is_rate: bool,
) -> Variable:
    """Return a rate with how often it is stopped, and how far it changes while it runs.

    Fewer than `limit` patients in whom it stops count as so many, and those in whom it changes as
    none.
    """
    doses = np.nan_to_num(column).astype(np.float64)
    rows = np.flatnonzero((doses[:-1] != 0) & (np.diff(stay) == 0))
    ended, is_flag = doses[rows + 1] == 0, np.isin(doses, (0, 1)).all()
    if count_patients(patient[rows]) < limit:
        return treatment
    stopping = count_patients(patient[rows[ended]])
    share = (ended.sum() if stopping >= limit else limit) / len(rows)
    stops = min(1.0, rough(float(share), max(stopping, limit), limit))
    if not is_rate and (is_flag or stops > MOST_STOPS):
        return treatment
    changes = np.diff(_scaled(doses / treatment.spread))[rows := rows[~ended]]
    changing = count_patients(patient[rows[changes != 0]])
    drift = rough(float(np.mean(changes**2) ** 0.5), changing, limit) if changing >= limit else 0
    return replace(treatment, stops=stops, drift=max(drift, MIN_DOSE_DRIFT))
