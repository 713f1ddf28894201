"""Tell of values that a variable cannot have. None is dropped unless the site declares that."""

import re
from functools import cache

import numpy as np

from secondsite.sites.records.units import is_unit, toml_key
from secondsite.tables.numbers import USUAL_CODES, likely_codes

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


@cache
def possible_range(name: str) -> tuple[float, float] | None:
    """Return the range of a common vital sign or laboratory test. A unit in brackets is ignored."""
    name = re.sub(r"[(\[](.*?)[)\]]", lambda own: "" if is_unit(own[1]) else own[1], name)
    plain = re.sub(r"[\W_]", "", re.sub(_AFFIX, "", name.casefold()))
    return next((own for names, own in _POSSIBLE.items() if re.fullmatch(names, plain)), None)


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
                f"{low:,.10g} to {high:,.10g}. They are used as they are. To count them as "
                f"missing, set {fix} in site.toml."
            )
    if found := likely_codes(values):
        return (
            f"{sum(found.values()):,} value(s) of {name} look like a code for missing, and are "
            f"used as they are. If so, set its range under [ranges], or "
            f"{_missing(np.array(list(found)))}, in site.toml."
        )
    return None


def _missing(codes: np.ndarray) -> str:
    return f"missing = {codes.astype(int).tolist()} for all variables"
