import numpy as np
import pytest
from builders import make_sample
from sklearn.metrics import roc_auc_score

from secondsite.metrics.bootstrap import patient_counts
from secondsite.metrics.measures import measure

# A stay's labels over its alarms, hour by hour.
STAYS = [
    ("000011", "101110"),  # caught, by an alarm that began two hours before the label
    ("000111", "110011"),  # caught one hour late: the early alarm had stopped
    ("000001", "100000"),  # missed; its alarm is a new one, though the last stay ended in one
    ("000000", "010100"),
]


def sample(stays):
    labels, alarms = ([int(c) for stay in stays for c in stay[line]] for line in (0, 1))
    stay = np.repeat(np.arange(len(stays)), 6)
    return make_sample(
        labels, alarms, stay, 0.5, stay=stay, hour=np.tile(np.arange(1.0, 7), len(stays))
    )


def test_alarms_worked_by_hand():
    found = {key: draws.values[0] for key, draws in measure(sample(STAYS), 0, full=True).items()}
    assert found["alarms_per_100_days"] == 700  # seven, in one patient-day
    assert found["alarm_hours_per_100_days"] == 1100
    assert (found["caught"], found["lead_hours"]) == (2 / 3, 0.5)
    gains = [2 / 6 + 4 / 6 + 5 / 6 + 1, 3 / 6 + 4 / 6 + 10 / 9 + 11 / 9, 1 / 6, -0.1]
    best = [14 / 6 + 1 + 10 / 9, 12 / 6 + 1 + 21 / 9, 21 / 6]
    assert found["utility"] == pytest.approx(sum(gains) / sum(best))


def test_a_resample_equals_the_measure_of_its_stays():
    draws = measure(sample(STAYS), 12, full=True)
    for lane, counts in enumerate(patient_counts(4, 0, 13, 0).T):
        again = measure(sample([STAYS[i] for i in np.repeat(range(4), counts)]), 0, full=True)
        for key in ("utility", "caught", "lead_hours", "alarms_per_100_days", "auroc_hour_alone"):
            assert draws[key].values[lane] == pytest.approx(again[key].values[0], nan_ok=True)


def test_auroc_by_hour_equals_scikit_learn():
    rng = np.random.default_rng(0)
    stay, hour = np.repeat(np.arange(40), 30), np.tile(np.arange(1.0, 31), 40)
    y, p = rng.random(1200) < hour / 60, rng.random(1200)
    found = measure(make_sample(y, p, stay, stay=stay, hour=hour), 0, full=True)
    band = (hour > 12) & (hour <= 24)
    assert found["auroc_hours_12_24"].values[0] == pytest.approx(roc_auc_score(y[band], p[band]))
    assert found["auroc_hour_alone"].values[0] == pytest.approx(roc_auc_score(y, hour))
    assert found["auroc_hours_over_96"].estimate().reason == "no row falls in this period"
    assert found["caught"].estimate().reason == "no threshold was given"
