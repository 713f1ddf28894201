"""The CPU time of the default twin with its report on hospital A, beside another checkout's.

twin_speed.py CHECKOUT [FRAGMENTS [SEED [FOLDER]]]   This checkout then scores both at hospital B.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from common import HERE, cpu_of, physionet, read_site
from sklearn.metrics import roc_auc_score

from secondsite.forecasting.scoring import forecast_errors
from secondsite.learners.registry import load


def main(other, fragments=3, seed=0, folder=None):
    folder, stays = Path(folder or tempfile.mkdtemp()), read_site(physionet("B-even.zip")).data
    options, found = ("--fragments", fragments, "--seed", seed, "--device", "cpu"), []
    for checkout, out in ((other, folder / "other"), (HERE, folder / "this")):
        time = cpu_of(checkout, "train", "twin", physionet("A.zip"), *options, "--out", out)
        twin = load(out / "model.safetensors", "cpu")
        errors, auroc = (
            forecast_errors(twin, stays, 0),
            roc_auc_score(stays.labels, twin.risks(stays)),
        )
        vitals, later = sorted(errors.next_step.vital_rmse), errors.by_time_ahead[3:]
        rmse = [[errors.next_step.vital_rmse[name][0].value for name in vitals]]
        rmse += [[ahead.free_running.variables[name].rmse for name in vitals] for ahead in later]
        covered = ", ".join(f"{h.free_running.coverage:.1%}" for h in errors.by_time_ahead)
        print(
            f"{out.name}: {time:.0f} CPU-seconds, AUROC {auroc:.4f}, coverage {covered}", flush=True
        )
        found.append((time, np.array(rmse)))
    (time, rmse), (ours, our_rmse) = found
    print(f"{ours / time:.2f}× the time. The change in RMSE, on average and for", *vitals)
    for steps, change in zip([1, *(h.steps for h in later)], our_rmse / rmse - 1, strict=True):
        print(f"{steps:2} h: {change.mean():+.2%};", *(f"{one:+.2%}" for one in change))


if __name__ == "__main__":
    main(*sys.argv[1:])
