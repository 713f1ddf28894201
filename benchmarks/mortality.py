"""`train twin set-a.zip` with five seeds: mortality at 48 hours, in the internal test."""

import tempfile
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from common import real_data

import secondsite


def auroc(seed):
    with tempfile.TemporaryDirectory() as out:
        run = secondsite.train_twin(real_data("physionet2012") / "set-a.zip", out, seed=seed)
    return run.metrics["sites"]["set-a"]["auroc"]["value"]


if __name__ == "__main__":
    with ProcessPoolExecutor(2) as pool:
        each = list(pool.map(auroc, range(5)))
    print(f"AUROC {np.mean(each):.3f}, the mean of", *np.round(each, 3))
