"""The utility score of the PhysioNet/CinC Challenge 2019, and Youden's index, as gains."""

import numpy as np

LABEL_LEAD = 6  # the label becomes 1 this many steps before onset
FALSE_ALARM = -0.05  # the utility of an alarm when no event is near


def alarm_gains(labels: np.ndarray, stay: np.ndarray, time: np.ndarray) -> np.ndarray:
    """Return the (N,) utility of an alarm at each row, minus the utility of no alarm.

    The challenge's score, (U − U_never) / (U_best − U_never), is the sum of the gains of the rows
    with an alarm divided by the sum of all positive gains. `stay` numbers the stays from 0, and
    `time` counts hours.
    """
    first_positive = np.full(stay.max(initial=0) + 1, np.inf)
    np.minimum.at(first_positive, stay[labels == 1], time[labels == 1])
    delta = time - (first_positive[stay] + LABEL_LEAD)  # −∞ in a stay with no event
    early = np.maximum((delta + 12) / 6, FALSE_ALARM)
    late = np.clip(delta, -6, 3)
    return np.select([delta <= -6, delta <= 3], [early, (3 - late) / 9 + 2 * (late + 6) / 9], 0.0)


def youden_gains(labels: np.ndarray) -> np.ndarray:
    """Return what an alarm at each row adds to sensitivity + specificity (Youden's index).

    These (N,) gains take the place of the utility for rows without times.
    """
    return np.where(labels == 1, 1 / max(labels.sum(), 1), -1 / max((1 - labels).sum(), 1))
