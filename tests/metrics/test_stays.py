import numpy as np
import pytest
from builders import make_sample
from sklearn.metrics import roc_auc_score

from secondsite.metrics.bootstrap import patient_counts
from secondsite.metrics.measures import measure
from secondsite.metrics.stays import alarm_gains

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


def utility(gains, alarms):
    return gains[alarms].sum() / gains[gains > 0].sum()


def literal_total(stays, alarms):
    """The challenge's table, hour by hour."""
    total = 0.0
    for labels, raised in zip(stays, alarms, strict=True):
        for row, alarm in enumerate(raised):
            delta = row - (labels.argmax() + 6)
            if not labels.any():
                total += -0.05 * alarm
            elif delta <= -6:
                total += max((delta + 12) / 6, -0.05) * alarm
            elif delta <= 3:
                total += (3 - delta) / 9 if alarm else -2 * (delta + 6) / 9
    return total


def cohort(seed):
    rng = np.random.default_rng(seed)
    stays = [np.arange(rng.integers(1, 50)) >= rng.integers(70) for _ in range(30)]
    stay = np.repeat(np.arange(30), [len(labels) for labels in stays])
    time = np.concatenate([np.arange(len(labels)) + rng.integers(5) for labels in stays])
    labels = np.concatenate(stays)
    return stays, alarm_gains(labels, stay, time), (rng.random(len(time)) + labels / 3).round(1)


@pytest.mark.parametrize("seed", range(5))
def test_equals_the_challenge_table(seed):
    stays, gains, risks = cohort(seed)
    alarms = np.split(risks >= 0.7, np.cumsum([len(labels) for labels in stays])[:-1])
    ideal = [s.any() & (abs(np.arange(len(s)) - s.argmax() - 6 + 4.5) <= 7.5) for s in stays]
    never = literal_total(stays, [0 * labels for labels in stays])
    expected = (literal_total(stays, alarms) - never) / (literal_total(stays, ideal) - never)
    assert utility(gains, risks >= 0.7) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("label", "step", "suits"),
    [
        (lambda hour: hour >= 30, 1, True),
        (lambda hour: hour >= 0, 1, False),  # a death in the stay, copied to each of its rows
        (lambda hour: hour >= 16, 1, False),  # a death within 24 hours
        (lambda hour: hour >= 30, 4, False),
    ],
)
def test_the_utility_is_only_for_labels_like_the_challenges(label, step, suits):
    stay, hour = np.repeat(np.arange(30), 40), np.tile(np.arange(40.0), 30)
    y, p = label(hour) & (stay < 10), np.random.default_rng(0).random(1200)
    found = measure(make_sample(y, p, stay, 0.5, stay=stay, hour=step * hour), 0, full=True)
    assert (found["utility"].estimate().value is not None) == suits
    assert found["caught"].estimate().value is not None
