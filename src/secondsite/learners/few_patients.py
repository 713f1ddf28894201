"""Count the patients behind a statistic, and round it so that it gives away no patient's value.

Throughout, `patient` numbers the patient of each value from 0, and `limit` is `min_patients`.
"""

import math

import numpy as np

from secondsite.notices import notice
from secondsite.sites.site import Data, SiteFragment

ROUGHEST = 0.25  # the largest share by which `rough` moves a value


def patient_numbers(data: Data) -> np.ndarray:
    """Return a number for the patient of each stay or image."""
    return data.patients.rank("dense").to_numpy().astype(np.int64) - 1


def has_enough_patients(data: Data) -> bool:
    """Tell whether the data has enough patients for a model to learn from it."""
    return data.patients.n_unique() >= data.limits.min_patients


def note_skipped(fragment: SiteFragment, which: str = "") -> None:
    """Give notice that a fragment has too few patients, or too few of those `which` describes."""
    notice(
        f"{fragment.name} has under {fragment.train.limits.min_patients} training patients{which}, "
        "so the model does not learn from it. Its file would give them away.",
        fragment.name,
    )


def reached_by(count: int, values: np.ndarray, patient: np.ndarray) -> float:
    """Return the highest value that `count` patients reach, or that all do if they are fewer."""
    highest = np.full(patient.max() + 1, -np.inf, values.dtype)
    np.maximum.at(highest, patient, values)
    return float(np.sort(highest.compress(highest > -np.inf))[-count:][0])


def roundest(low: float, high: float, near: float) -> float:
    """Return the number with the fewest digits that lies strictly between `low` and `high`.

    Of several, it is the one nearest to `near`. If the two ends are equal, it is that number.
    """
    if low < high:
        coarsest = -math.ceil(math.log10(max(abs(low), abs(high))))
        for digits in range(coarsest, coarsest + 10):
            tried = (round(near + shift * 10.0**-digits, digits) for shift in (0, -1, 1))
            for value in tried:
                if np.float32(low) < np.float32(value) < np.float32(high):
                    return value + 0.0
    return low


def rounded_among(value: float, values: np.ndarray, patient: np.ndarray, limit: int) -> float:
    """Round a quantile of the values, or a cut between them, as far as the `limit` nearest patients
    on each side allow. It stays as it is if so many patients have exactly that value."""
    below, above = map(np.flatnonzero, (values <= np.float64(value), values >= np.float64(value)))
    low = reached_by(limit, values.take(below), patient.take(below)) if len(below) else value
    high = -reached_by(limit, -values.take(above), patient.take(above)) if len(above) else value
    return roundest(low, high, value)


def rough(value: float, patients: int, limit: int) -> float:
    """Round a statistic of so many patients by up to the share that `limit` of them make up."""
    leeway = abs(value) * min(max(limit / patients, 1e-5), ROUGHEST)
    return roundest(value - leeway, value + leeway, value)
