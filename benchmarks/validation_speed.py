"""Time the bootstrap, and the whole `validate` command, on a million simulated rows."""

import tempfile
from pathlib import Path

import numpy as np
import polars as pl
from common import command, seconds
from sklearn.metrics import average_precision_score, roc_auc_score

from secondsite.metrics.bootstrap import resample
from secondsite.metrics.discrimination import discrimination_statistic

RESAMPLES = 1000


def table(rows, per_patient, shift):
    rng = np.random.default_rng(0)
    patient = np.arange(rows) // per_patient
    risk = 1 / (1 + np.exp(shift - rng.normal(size=rows)[patient] - rng.normal(size=rows) / 2))
    columns = {"id": patient, "time": np.arange(rows) % per_patient + 1}
    return pl.DataFrame(columns | {"label": 1 * (rng.random(rows) < risk), "risk": risk})


def against_scikit_learn(frame):
    """Time the bootstrap against a loop over scikit-learn's AUROC and AUPRC.

    The loop's time is estimated as the median of five resamples times the number of resamples.
    """
    patient, y, p = (frame[column].to_numpy() for column in ("id", "label", "risk"))
    rows_of, rng = np.arange(len(y)).reshape(patient.max() + 1, -1), np.random.default_rng(0)

    def one():
        rows = rows_of[rng.integers(len(rows_of), size=len(rows_of))].ravel()
        return roc_auc_score(y[rows], p[rows]), average_precision_score(y[rows], p[rows])

    ours = seconds(
        lambda: resample([discrimination_statistic(y, p, patient)], len(rows_of), RESAMPLES), 3
    )
    peer = RESAMPLES * seconds(one, 5)
    return f"resampling {ours:.2f} s, scikit-learn {peer:.0f} s: {peer / ours:.0f}×"


def whole_command(frame):
    with tempfile.TemporaryDirectory() as folder:
        frame.write_csv(path := Path(folder) / "predictions.csv")
        return command("validate", path, "--threshold", 0.05, "--out", Path(folder) / "report")


whole_command(table(1000, 40, 1))  # the first run compiles the kernels
for name, shape in {
    "40 rows a patient, 3 % events": (40, 4),
    "1 row a patient, 50 %": (1, 0),
}.items():
    large, small = table(1_000_000, *shape), table(100_000, *shape)
    (time, memory), (tenth, _) = whole_command(large), whole_command(small)
    print(f"{name}: {against_scikit_learn(large)}")
    print(f"  the command: {time:.0f} s, {memory:.2f} GB; {time / tenth:.1f}× a tenth of the rows")
