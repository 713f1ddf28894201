import numpy as np
import pytest

from secondsite.metrics.stays import alarm_gains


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
