import numpy as np
import pytest

from secondsite.metrics.forecasts import evaluate_horizon

NAN = np.nan


def test_a_horizon_by_hand():
    truth, carried = [10, 20, NAN, 30], [12, 16, 0, 28]
    free, forced = ([11, 18, 0, 31], [9, 15, 0, 30], [13, 19, 0, 32]), [truth, [0] * 4, [50] * 4]
    values = np.array([truth, carried, *free, *forced], float)[..., None]
    values = np.concatenate([values, values * NAN], axis=-1)
    risks = np.array([[0.1, 0.2, 0.2, 0.9], [0.2, 0.4, 0.4, 0.9]])
    labels = np.array([0, 1, 0, NAN])
    found = evaluate_horizon(3, ["HR", "unmeasured"], values, labels, risks, np.arange(4), 0, 1)
    assert list(found.free_running.variables) == ["HR"]
    assert vars(found.free_running.variables["HR"]) == pytest.approx(
        {"values": 3, "rmse": 2**0.5, "carried_rmse": 8**0.5, "coverage": 2 / 3, "width": 10 / 3}
    )
    kinds = found.free_running, found.teacher_forced
    assert [kind.relative_mse for kind in kinds] == pytest.approx([0.25, 0])
    assert [kind.risk["observed_expected"].value for kind in kinds] == pytest.approx([2, 1])
