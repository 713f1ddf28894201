"""A model reads a rate alike in a new site's table, in `follow` and in its ONNX file."""

import json

import numpy as np
import onnx
import polars as pl
import pytest

import secondsite
from secondsite import InputError, Regression, Trees, Twin, describe_site
from secondsite.learners.abilities import onnx_runner
from secondsite.sites.records.visits import GAP_VARIABLE
from secondsite.tables.durations import UNITS

STAYS, STEPS, HOURS = 120, 10, 720
pytestmark = pytest.mark.usefixtures("rough_fisher", "few_paths", "large_batches")


def ward(gaps):
    """The rate is charted at every third step or so, and the outcome follows the one in force."""
    rng = np.random.default_rng(0)
    charted = rng.random((STAYS, STEPS)) < 0.3
    drug = np.where(charted, rng.integers(4, size=charted.shape) * 2.5, np.nan)
    rows = pl.DataFrame(
        {
            "id": np.repeat([f"s{n:03}" for n in range(STAYS)], STEPS),
            "time": rng.choice(gaps, charted.shape).cumsum(1).ravel(),
            "HR": rng.normal(80, 9, charted.size),
            "drug": pl.Series(drug.ravel(), nan_to_null=True),
        }
    )
    running = pl.col("drug").forward_fill().over("id").fill_null(0)
    return rows.with_columns(label=running / 10 + 0.05 > pl.Series(rng.random(len(rows))))


@pytest.mark.parametrize("step", ["1h", "visit"])
def test_follow_keeps_a_rate_running_as_a_table_does(step, tmp_path):
    rows = ward([1, 1, 2])
    twin = Twin(epochs=1).fit(describe_site(rows.head(12 * STEPS), rates={"drug": "3h"}, step=step))
    twin.save(path := tmp_path / "twin.safetensors")
    stay = rows.head(STEPS).with_columns(drug=pl.Series([5.0, *[None] * 5, 2.5, None, 0, None]))

    def predicted(table):
        risks = secondsite.load(path).predict_risks(table)
        return risks.filter(pl.col("time").is_in(stay["time"].implode()))["risk"].to_numpy()

    patient = secondsite.follow(path)
    followed = [patient.update(row) for row in stay.drop("label").iter_rows(named=True)]
    np.testing.assert_allclose(followed, predicted(stay), atol=2e-6)
    assert np.abs(predicted(stay.fill_null(0)) - followed).max() > 1e-4
    with pytest.raises(InputError, match="lists drug under amounts"):
        predicted(describe_site(stay, amounts="drug"))


@pytest.mark.parametrize(("learner", "step"), [(Trees, "30d"), (Regression, "visit")])
def test_a_tabular_models_file_keeps_a_rate_running_as_a_table_does(learner, step, tmp_path):
    rows = ward([HOURS] if step != "visit" else [HOURS, 2 * HOURS])
    fitted = learner().fit(describe_site(rows, rates={"drug": "90d"}, step=step))
    secondsite.export(fitted, out=tmp_path / "model.onnx")
    about = {p.key: p.value for p in onnx.load(tmp_path / "model.onnx").metadata_props}
    assert json.loads(about["rates"]) == {"drug": 3 * HOURS}
    stay = rows.head(STEPS).with_columns(drug=pl.Series([None, 5.0, *[None] * 5, 2.5, 0, None]))
    gaps = (pl.col("time").diff() / UNITS["years"]).alias(GAP_VARIABLE)
    values = stay.with_columns(gaps).select(json.loads(about["variables"])).cast(pl.Float32)
    risks, _ = onnx_runner((tmp_path / "model.onnx").read_bytes())({"values": values.to_numpy()})
    np.testing.assert_allclose(risks[:, 0], fitted.predict_risks(stay)["risk"], atol=1e-5)


def test_under_usual_care_a_running_infusion_goes_on():
    """One patient in ten is on it, and the last one at a rate that nobody else reaches."""
    rates = np.where(np.arange(STAYS) % 10 == 9, np.linspace(2, 12, STAYS), np.nan)
    rates[-1], first = 100, pl.col("time") == 1
    drug = pl.when(first).then(pl.Series(rates.repeat(STEPS), nan_to_null=True))
    site = describe_site(ward([1]).with_columns(drug=drug), rates="drug")
    ahead = Twin(epochs=1).fit(site).forecast(site, steps=3, at="5h")
    doses = ahead.filter(variable="drug", step=3)["mean"].to_numpy()
    np.testing.assert_allclose(doses, np.nan_to_num(rates), rtol=0.3, atol=0.3)
