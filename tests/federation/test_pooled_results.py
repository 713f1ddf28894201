"""What a consortium pools from its hospitals' results, against the same rows in one table."""

import numpy as np
import pytest
from builders import cohort, write
from consortium import Consortium

import secondsite


def test_pooled_subgroups_and_the_curve_agree_with_those_of_one_table(tmp_path, undrawn):
    sites = {
        f"h{at}": write(tmp_path / f"h{at}.csv", cohort(700, seed=at).drop("site"))
        for at in range(4)
    }
    first, *outside = sites
    options = {"by": ("smoker",), "resamples": 40}
    ours = Consortium(sites, tmp_path).run(names=[first], external=tuple(outside), **options)
    external = [sites[name] for name in outside]
    theirs = secondsite.train_regression(sites[first], external=external, **options)

    added, exact = (
        run.metrics["pooled_subgroups"]["sites"]["by"]["smoker"] for run in (ours, theirs)
    )
    for one, other in zip(added, exact, strict=True):
        assert (one["with_event"], one["added"]) == (other["with_event"], 3)
        for key, tolerance in (("observed_expected", 1e-6), ("auroc", 0.01)):
            value = other["measures"][key]["value"]
            assert one["measures"][key]["value"] == pytest.approx(value, abs=tolerance)
    ratios = [groups[1]["within_sites"]["observed_expected"]["value"] for groups in (added, exact)]
    assert ratios[0] == pytest.approx(ratios[1], abs=0.01)
    curves = (run.metrics["pooled_calibration"]["event"] for run in (ours, theirs))
    banded, whole = (np.interp([0.2, 0.4, 0.6], c["risk"], c["observed"]) for c in curves)
    assert banded == pytest.approx(whole, abs=0.02)
    assert "Its data are the bands of risk" in (ours.folder / "report.html").read_text()
