"""A model reads a rate alike in a new site's table, in `follow` and in its ONNX file."""

import numpy as np
import polars as pl
import pytest

import secondsite
from secondsite import InputError, Twin, describe_site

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
