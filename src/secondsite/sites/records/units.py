"""Know the units and the possible values of common measurements.

A declared conversion is applied, and any other is only suggested. No value is dropped unless the
site declares that.
"""

import re
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
import polars as pl

from secondsite.tables.names import toml_key
from secondsite.tables.numbers import USUAL_CODES, likely_codes

FIRM = 0.8  # of the log of a factor, which the 95% interval of a ratio of medians must exceed
BODY_DEGREES = 5.0  # from 37 °C; most temperatures of a body are nearer
FEWEST_PATIENTS = 5  # with fewer, no unit is questioned
MEDIAN_ERROR = 1.25  # the standard error of a median, in those of a mean

# What is possible in any usual unit, by the variable's names. Spaces between words do not count.
_POSSIBLE: dict[str, tuple[float, float]] = {
    "age|ageyears": (0, 125),
    "hr|heartrate|pulse|pulserate": (0, 350),
    "resp|rr|resprate|respiratoryrate|respiration": (0, 150),
    "temp|temperature|bodytemperature": (12, 115),
    "o2sat|spo2|sao2|oxygensaturation|fio2": (0, 100),
    "sbp|(ni)?sys(tolic)?(a?bp)?|systolicbloodpressure": (0, 350),
    "dbp|(ni)?dias?(tolic)?(a?bp)?|diastolicbloodpressure": (0, 300),
    "(ni)?map|mbp|meanbp|meanarterialpressure": (0, 320),
    "etco2|pa?co2": (0, 250),
    "pa?o2": (0, 800),
    "gcs|glasgowcomascale": (3, 15),
    "weight|wt": (0.2, 1000),
    "height|ht": (0.2, 275),
    "bmi": (7, 200),
    "ph": (6.2, 8.2),
    "baseexcess|be": (-60, 60),
    "hco3|bicarbonate|bicar": (0, 80),
    "sodium|na": (80, 220),
    "potassium|k": (0.5, 20),
    "chloride|cl": (20, 170),
    "calcium|ca": (0, 30),
    "magnesium|mg": (0, 25),
    "phosphate|phos": (0, 35),
    "glucose|glu": (0.1, 3000),
    "lactate|lact": (0, 400),
    "creatinine|creat?": (0.01, 5000),
    "bun|urea": (0, 700),
    "bili(rubin)?(total|direct)?": (0, 1500),
    "albumin|alb": (0.3, 80),
    "chol|cholesterol": (0.1, 2500),
    "hgb|hb|ha?emoglobin": (0.5, 280),
    "hct|ha?ematocrit": (0.03, 85),
    "hba1c": (2, 250),
    "wbc|platelets|plt": (0, 5_000_000),
    "ast|alt|alp|alkalinephos|crp|troponin[it]?|fibrinogen|inr|a?ptt": (0, 1_000_000),
}
_AFFIX = (
    r"^(first|baseline|admission)[ _]|[ _](((at|on)[ _])?admission|first|baseline|[cf]|bpm|mmhg)$"
)


@dataclass(frozen=True)
class Conversion:
    """A change from the unit `old` to the unit `new`, as `value * factor + offset`."""

    old: str
    new: str
    factor: float
    offset: float = 0.0
    variables: str = ""  # a pattern for the names that it applies to; if empty, it applies to all

    def __call__(self, values: np.ndarray | float) -> np.ndarray:
        return np.asarray(values) * self.factor + self.offset

    def inverse(self) -> "Conversion":
        return Conversion(
            self.new, self.old, 1 / self.factor, -self.offset / self.factor, self.variables
        )

    def advice(self, name: str, site: str) -> str:
        """Return a notice that suggests declaring this conversion for a variable at a site."""
        key = toml_key(name)
        return (
            f"{name} at {site} looks like another unit: {self.old} where {self.new} is expected. "
            f'If so, declare it under [units] in site.toml: {key} = "{self.old} to {self.new}".'
        )

    def suits(self, name: str) -> bool:
        return bool(re.search(self.variables, name.casefold()))


_CREATININE = "crea|^s?cr$"
_ONE_WAY = [
    Conversion("C", "F", 1.8, 32),
    Conversion("fraction", "percent", 100),
    Conversion("mmol/L", "mg/dL", 18.016, variables="glu"),
    Conversion("mmol/L", "mg/dL", 9.008, variables="lact"),
    Conversion("mmol/L", "mg/dL", 2.801, variables="bun"),
    Conversion("mmol/L", "mg/dL", 4.008, variables="calc|^cai?$"),
    Conversion("mmol/L", "mg/dL", 2.431, variables="magn|^mg$"),
    Conversion("mmol/L", "mg/dL", 3.097, variables="^phos"),
    Conversion("mmol/L", "mg/dL", 38.67, variables="chol"),
    Conversion("mg/dL", "umol/L", 88.42, variables=_CREATININE),
    Conversion("mg/dL", "umol/L", 17.1, variables="bili"),
    Conversion("mmol/L", "g/dL", 1.611, variables="^hg?b$|ha?emoglobin"),
    Conversion("g/dL", "g/L", 10),
    Conversion("mg/dL", "mg/L", 10),
    Conversion("L", "mL", 1000),
    Conversion("kg", "g", 1000),
    Conversion("kPa", "mmHg", 7.50062),
    Conversion("kg", "lb", 2.20462, variables="weight|^wt|mass"),
    Conversion("in", "cm", 2.54, variables="height|^ht|length"),
    Conversion("m", "cm", 100, variables="height|^ht|length"),
]
CONVERSIONS = [*_ONE_WAY, *(conversion.inverse() for conversion in _ONE_WAY)]
_SPELLINGS = {
    "cel": "c",
    "celsius": "c",
    "fahrenheit": "f",
    "%": "percent",
    "lbs": "lb",
    "inches": "in",
}
_SPELLINGS |= {"mcmol/l": "umol/l", "micromol/l": "umol/l", "mumol/l": "umol/l"}

# Some variables come in two units whose plausible values do not overlap. Keys match their names.
_PLAUSIBLE_RANGES: dict[str, dict[str, tuple[float, float]]] = {
    r"temp": {"C": (25, 45), "F": (77, 113)},
    r"fio2|o2sat|s[ap]o2": {"fraction": (0.2, 1), "percent": (20, 100)},
}
# These overlap at their extremes, so it takes `MIXED_SHARE` of the values to suggest a second unit.
_USUAL_RANGES: dict[str, dict[str, tuple[float, float]]] = {
    r"^calcium|^ca$": {
        "ionised calcium or mmol/L": (0.5, 3.2),
        "total calcium in mg/dL": (5.5, 16),
    },
    r"^creat?(inine)?$": {"mg/dL": (0.1, 10), "umol/L": (35, 2000)},
    r"^glu(cose)?$": {"mmol/L": (2, 15), "mg/dL": (60, 1500)},
    r"^(hg?b|ha?emoglobin)$": {"g/dL": (3, 22), "g/L": (40, 220)},
    r"^(hct|ha?ematocrit)$": {"fraction": (0.1, 0.7), "percent": (10, 70)},
    r"^height$": {"m": (0.4, 2.3), "cm": (40, 230)},
}
MIXED_SHARE = 0.02

# The size of each unit of a dose, in the first of its kind, and the minutes in each unit of time.
_DOSES: dict[str, dict[str, float]] = {
    "mass": {"ug": 1, "mcg": 1, "microgram": 1, "ng": 1e-3, "nanogram": 1e-3, "mg": 1e3, "g": 1e6},
    "units": {"unit": 1, "u": 1, "iu": 1, "milliunit": 1e-3},
    "volume": {"ml": 1, "cc": 1, "l": 1e3},
    "moles": {"mmol": 1},
    "equivalents": {"meq": 1},
}
_MINUTES = {"min": 1, "minute": 1, "h": 60, "hr": 60, "hour": 60, "d": 1440, "day": 1440}
_DOSE = rf"({'|'.join(unit for units in _DOSES.values() for unit in units)})s?(/?kg)?"
_RATE = rf"(\d+\.?\d*)?{_DOSE}/?({'|'.join(_MINUTES)})(/kg)?"


class RateUnit(NamedTuple):
    """A unit such as mcg/kg/min. It may begin with a factor, as 32 mcg/h does."""

    kind: str
    by_weight: bool
    size: float


def rate_unit(unit: str) -> RateUnit | None:
    if not (found := re.fullmatch(_RATE, plain_unit(unit))):
        return None
    factor, dose, by_weight, time, by_weight_last = found.groups()
    kind = next(kind for kind, units in _DOSES.items() if dose in units)
    size = float(factor or 1) * _DOSES[kind][dose] / _MINUTES[time]
    return RateUnit(kind, bool(by_weight or by_weight_last), size) if size else None


def needs_weight(unit: str, wanted: str) -> bool:
    """Tell whether a rate must be divided by the patient's weight to be in the wanted unit."""
    one, other = rate_unit(unit), rate_unit(re.split(r"\s+to\s+|\s*->\s*", wanted)[-1])
    return bool(one and other and one.kind == other.kind and other.by_weight > one.by_weight)


def is_amount_unit(unit: str) -> bool:
    return bool(re.fullmatch(_DOSE, plain_unit(unit)))


def plain_unit(unit: str) -> str:
    """Return one spelling for a unit, so that °C and Celsius compare equal."""
    unit = re.sub(r"^\[?deg(rees?|\.)?|[°º \[\]]", "", unit.casefold()).replace("μ", "u")
    return _SPELLINGS.get(unit, unit)


def is_unit(text: str) -> bool:
    """Tell whether this could be a unit of measurement, and not a ward."""
    return "/" in text or plain_unit(text) in {plain_unit(c.old) for c in CONVERSIONS}


def declared_conversion(name: str, declared: str | float) -> Conversion:
    """Read a conversion from a factor or from "OLD to NEW". A single unit changes nothing."""
    if not isinstance(declared, str):
        return Conversion("", "", declared)
    units = re.split(r"\s+to\s+|\s*->\s*", declared)
    old, new = plain_unit(units[0]), plain_unit(units[-1])
    if old == new:
        return Conversion(units[0], units[0], 1)
    if (one := rate_unit(old)) and (other := rate_unit(new)) and one[:2] == other[:2]:
        return Conversion(units[0], units[-1], one.size / other.size)
    pair = [c for c in CONVERSIONS if (plain_unit(c.old), plain_unit(c.new)) == (old, new)]
    if suited := [c for c in pair if c.suits(name) or "mol" not in old + new]:
        return suited[0]
    raise ValueError(f"no conversion {declared!r} is known for {name}; give the factor as a number")


def by_unit_column(
    name: str, values: np.ndarray, units: pl.Series, declared: Conversion
) -> tuple[np.ndarray, int]:
    """Convert each value from its own unit to the declared one, and count those that cannot be.

    A value with no unit is taken to be in the unit that the declared conversion starts from.
    """
    converted, unknown = declared(values), 0
    for unit in units.drop_nulls().unique():
        rows = units.eq_missing(unit).to_numpy() & ~np.isnan(values)
        try:
            converted[rows] = declared_conversion(name, f"{unit} to {declared.new}")(values[rows])
        except ValueError:
            unknown += int(rows.sum())
    return converted, unknown


def mixed_units(name: str, values: np.ndarray, declared: str | None) -> str | None:
    """Describe any values that seem to be in another unit than the declared or the usual one."""
    for pattern, units in (_PLAUSIBLE_RANGES | _USUAL_RANGES).items():
        if re.search(pattern, name.casefold()):
            counts = {
                u: int(((values >= low) & (values <= high)).sum())
                for u, (low, high) in units.items()
            }
            usual = max(
                counts,
                key=lambda unit: (plain_unit(unit) == plain_unit(declared or ""), counts[unit]),
            )
            other = next(unit for unit in counts if unit != usual)
            if counts[other] > (MIXED_SHARE * counts[usual] if pattern in _USUAL_RANGES else 0):
                return f"{counts[other]:,} value(s) of {name} look like {other}, not {usual}"
    return None


def likely_conversion(
    name: str, values: np.ndarray, reference: tuple[float, float], patients: int | None = None
) -> Conversion | None:
    """Return a conversion, if there is firm evidence that the values are in another unit.

    `reference` is the centre and the spread of the same variable elsewhere. `patients` have it on
    the side with fewer, and by default each value is a patient's. A sicker site can have several
    times the median of a skewed test, so the ratio of the medians must be near the factor itself.
    """
    patients, (goal, goal_spread) = len(values) if patients is None else patients, reference
    if patients < FEWEST_PATIENTS or min(reference) <= 0:
        return None
    median, spread = centre_and_spread(values)
    if min(median, spread) <= 0:
        return None
    if abs(median - goal) < 3 * min(spread, goal_spread):
        return None
    ratio = np.log(goal / median)
    error = MEDIAN_ERROR * np.hypot(spread / median, goal_spread / goal) / np.sqrt(patients)

    def misfit(conversion: Conversion) -> float:
        """Return how far off the converted centre or spread is. Under 1 counts as a fit."""
        stretch = abs(np.log(spread * conversion.factor / goal_spread))
        if conversion.offset:
            celsius, width = reference if conversion.new == "C" else (median, spread)
            gap = abs(float(conversion(median)) - goal) / goal_spread
            return max(gap / 3, stretch / np.log(3), (abs(celsius - 37) + width) / BODY_DEGREES)
        factor = np.log(conversion.factor)
        if abs(ratio) - 2 * error < FIRM * abs(factor):
            return np.inf
        if conversion.variables and conversion.suits(name):
            return max(abs(ratio - factor) / abs(factor / 3), stretch / abs(factor / 2))
        # One of so many factors is near any large ratio, so the match must be close, and the
        # variable too narrow for a sicker site to explain it.
        width = max(spread / median, goal_spread / goal)
        return max(abs(ratio - factor) / np.log(1.25), stretch / np.log(2), width / 0.6)

    # The factors of glucose and creatinine are also tried for tests whose names are not known.
    named = [c for c in CONVERSIONS if c.variables and c.suits(name)]
    others = [
        c
        for c in CONVERSIONS
        if c.variables in ("", "glu", _CREATININE) and not {c.old, c.new} & {"mg/L", "mL", "g"}
    ]
    for candidates in (named, others):
        if fitting := [conversion for conversion in candidates if misfit(conversion) < 1]:
            return min(fitting, key=misfit)
    return None


def usual_gap(values: np.ndarray, centre: float) -> float:
    """Return the median distance from `centre` of the values that differ from it."""
    gaps = np.abs(values - centre)
    return float(np.median(gaps[gaps > 0])) if gaps.any() else 0.0


def quantiles(values: np.ndarray, *shares: float) -> list[float]:
    """Return what `np.quantile` does, which takes ten times as long for a hospital's few values."""
    ordered, found = np.sort(values), []
    for share in shares:
        at, part = divmod(share * (len(ordered) - 1), 1)
        low, high = float(ordered[int(at)]), float(ordered[int(at) + bool(part)])
        found.append(low + part * (high - low))
    return found


def centre_and_spread(values: np.ndarray) -> tuple[float, float]:
    """Return the median, and a spread that equals the standard deviation of normal values."""
    low, centre, high = quantiles(values, 0.16, 0.5, 0.84)
    return centre, (high - low) / 2 or usual_gap(values, centre)


@cache
def possible_range(name: str) -> tuple[float, float] | None:
    """Return the range of a common vital sign or laboratory test. A unit in brackets is ignored."""
    name = re.sub(r"[(\[](.*?)[)\]]", lambda found: "" if is_unit(found[1]) else found[1], name)
    plain = re.sub(r"[\W_]", "", re.sub(_AFFIX, "", name.casefold()))
    return next((bounds for names, bounds in _POSSIBLE.items() if re.fullmatch(names, plain)), None)


def impossible_values(name: str, values: np.ndarray) -> str | None:
    """Describe the values that the variable cannot have, or that look like codes, with the fix."""
    if bounds := possible_range(name):
        low, high = bounds
        outside = values[(values < np.float32(low)) | (values > np.float32(high))]
        if len(outside) and not np.isin(values[~np.isnan(values)], (0, 1)).all():  # yes and no
            codes = np.unique(outside)
            fix = f"{toml_key(name)} = [{low:.10g}, {high:.10g}] under [ranges]"
            if np.isin(codes, USUAL_CODES).all():
                fix = f"{fix}, or {_missing(codes)},"
            elif 3 * len(outside) > np.count_nonzero(~np.isnan(values)):
                return (
                    f"{len(outside):,} value(s) of {name} lie outside the usual {low:,.10g} to "
                    f"{high:,.10g}. They are so many that it may be another quantity or unit, "
                    "which [units] in site.toml can convert."
                )
            return (
                f"{len(outside):,} value(s) of {name} are impossible, since they lie outside "
                f"{low:,.10g} to {high:,.10g}. To count them as "
                f"missing, set {fix} in site.toml."
            )
    if found := likely_codes(values) | _firm_codes(name, values):
        return (
            f"{sum(found.values()):,} value(s) of {name} look like a code for missing. "
            f"If so, set its range under [ranges], or "
            f"{_missing(np.array(list(found)))}, in site.toml."
        )
    return None


def range_without_codes(name: str, given: np.ndarray, converted: np.ndarray) -> str | None:
    """Return the line of [ranges] that leaves out a variable's codes, if it surely has some.

    A code is among the values as they were `given`, and a range applies once they are `converted`.
    """
    known = ~np.isnan(converted)
    if not (codes := _firm_codes(name, given[known])):
        return None
    coded = np.isin(given, list(codes))
    low, high = possible_range(name) or (-np.inf, np.inf)
    others, inside = converted[known & ~coded], (converted >= low) & (converted <= high)
    if len(others) and inside[coded].any():
        low, high = np.floor(others.min()), np.ceil(others.max())
    counts = ", ".join(f"{code:g} in {count:,} row(s)" for code, count in codes.items())
    return f"{toml_key(name)} = [{low:.10g}, {high:.10g}]  # it is {counts}"


def _firm_codes(name: str, values: np.ndarray) -> dict[float, int]:
    """Count the usual codes that the variable cannot have, or that chance does not explain.

    A lone 99 may be an outlier, and −1 the lowest point of a score.
    """
    known = values[~np.isnan(values)]
    if not len(known) or (known.min() not in USUAL_CODES and known.max() not in USUAL_CODES):
        return {}
    coded = np.isin(known, USUAL_CODES)
    others, (codes, counts) = known[~coded], np.unique(known[coded], return_counts=True)
    low, high = possible_range(name) or (-np.inf, np.inf)
    if ((others < low) | (others > high)).sum() > len(others) / 3:  # it is another quantity
        low, high = -np.inf, np.inf
    is_answer = len(others) > 0 and np.isin(others, (0, 1, 2)).all() and others.min() < others.max()
    is_score = (others == 0).any() and (others == others.round()).all()
    apart = {*likely_codes(values), *[9] * bool(is_answer)} - {*[-1] * bool(is_score)}
    return {
        code: count
        for code, count in zip(codes.tolist(), counts.tolist(), strict=True)
        if not low <= code <= high or (code in apart and (count > 1 or abs(code) > 99))
    }


def _missing(codes: np.ndarray) -> str:
    return f"missing = {codes.astype(int).tolist()} for all variables"
