import numpy as np
import polars as pl
import pytest
from builders import classifier, read_site, records, unhidden, write
from scipy.special import logit

from secondsite import InputError, predict, prune, recalibrate, train_twin


@pytest.mark.parametrize("intercept_only", [False, True])
def test_it_fits_on_train_and_tune_and_is_judged_on_the_others(
    intercept_only, trained, hospitals, tmp_path
):
    east = unhidden(write(tmp_path / "east.csv", records(hospitals[2])), tmp_path)
    run = recalibrate(
        trained.model, east, tmp_path / "run", intercept_only=intercept_only, by="age", shrink=False
    )
    after = predict(run.model, east, tmp_path / "p.csv").predictions
    held_out = pl.col("id").is_in(read_site(east).parts(0)[2].ids.to_list())
    assert run.predictions["id"].equals(after.filter(held_out)["id"])
    fitted = after.filter(~held_out)
    assert fitted["risk"].sum() == pytest.approx(fitted["label"].sum())

    before = trained.predictions.filter(site="east")
    slope, intercept = np.polyfit(
        logit(before["risk"].to_numpy()), logit(after["risk"].to_numpy()), 1
    )
    assert run.metrics["recalibration"]["event"] == pytest.approx(
        {"intercept": intercept, "slope": slope}
    )
    assert (slope == pytest.approx(1)) == intercept_only
    old = before.filter(held_out)
    comparison = run.metrics["comparisons"]["east"]
    assert comparison["second"]["observed_expected"]["value"] == pytest.approx(
        old["label"].sum() / old["risk"].sum()
    )
    assert "no longer counts as external" in run.report.read_text()
    with pytest.raises(InputError, match="not external"):
        train_twin(hospitals[0], tmp_path / "next", from_model=run.model, external=east)


def test_by_default_the_risks_move_part_of_the_way(trained, hospitals, tmp_path):
    shrunk, whole = (
        recalibrate(
            trained.model,
            hospitals[2],
            tmp_path / str(own),
            intercept_only=True,
            shrink=own,
            resamples=0,
        ).metrics["recalibration"]["event"]["intercept"]
        for own in (True, False)
    )
    assert 0.2 < shrunk / whole < 0.99


def test_the_alarms_of_a_model_that_was_far_off_stay_sensible(tmp_path):
    Z, y, (weight, bias) = classifier("binary", 2000, 8)
    np.savez(site := tmp_path / "all.npz", features=Z, labels=y, weight=weight, bias=bias - 12)
    off = prune(site, out=tmp_path / "off", refit=False, resamples=0)
    assert off.metrics["threshold"] < 0.001
    run = recalibrate(off.model, site, tmp_path / "run", resamples=0)
    measures = run.metrics["sites"]["all"]
    assert sum(measures[key]["value"] for key in ("sensitivity", "specificity")) > 1.2

    Z, y = Z[:600], y[:600]
    rare = (y == 0) | (y.cumsum() <= 15)
    np.savez(site := tmp_path / "rare.npz", features=Z[rare], labels=y[rare])
    again = recalibrate(run.model, site, tmp_path / "again", intercept_only=True, resamples=0)
    before, after = (predict(one.model, site).predictions for one in (run, again))
    assert after["risk"].mean() < before["risk"].mean() / 2
    assert after["alarm"].equals(before["alarm"])
    assert again.predictions["alarm"].equals(
        before.filter(pl.col("id").is_in(again.predictions["id"].to_list()))["alarm"]
    )


def test_a_site_with_no_event_is_refused(trained, hospitals, tmp_path):
    site = write(tmp_path / "well.csv", records(hospitals[2]).with_columns(label=0))
    with pytest.raises(InputError, match="no row has the event"):
        recalibrate(trained.model, site, tmp_path / "run")


def test_a_foreign_head_is_split_by_the_seed_as_in_prune(tmp_path):
    Z, y, (weight, bias) = classifier("binary", 600, 8)
    np.savez(site := tmp_path / "all.npz", features=Z, labels=y, weight=weight, bias=bias)
    pruned = prune(site, out=tmp_path / "pruned", seed=3, resamples=0)
    usual, seeded = (
        recalibrate(site, site, tmp_path / str(seed), seed=seed, resamples=0) for seed in (None, 3)
    )
    assert seeded.predictions["id"].equals(pruned.predictions["id"])
    assert not seeded.predictions["id"].equals(usual.predictions["id"])
    with pytest.raises(InputError, match="Leave `seed` out"):
        recalibrate(pruned.model, site, tmp_path / "other", seed=4)
