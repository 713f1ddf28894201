"""Calibration by cross-fitting, on small samples of the International Stroke Trial.

small_calibration.py [SEEDS]

Each seed draws a few hundred patients, at one site or at three, and trains on them as `train` does.
The model is scored on 5,000 other patients, with its calibration and with none, which is what it
would have without cross-fitting. Samples whose tune parts have 20 events are not cross-fitted, and
are left out.
"""

import logging
import sys
from dataclasses import replace

import numpy as np
from scipy.special import expit
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from stroke import BASELINE, fitted, trial

from secondsite.errors import InputError
from secondsite.metrics.calibration import Calibration
from secondsite.notices import keep_notices
from secondsite.progress import hide_progress
from secondsite.sites.records.reader import StayReader

LEARNERS = {
    "trees": "trees",
    "random forest": RandomForestClassifier(50),
    "scikit-learn's logistic regression": make_pipeline(StandardScaler(), LogisticRegression()),
}
SIZES, SCORED = ((200, 1), (600, 1), (600, 3)), 5000


def scores(labels, logits):
    loss = np.logaddexp(0, (1 - 2 * labels) * logits).mean()
    return loss, labels.mean() / expit(logits).mean(), Calibration.fit(labels, logits).slope


def main(seeds):
    (whole,) = StayReader()(trial("COUNTRY", *BASELINE).drop("site").drop_nulls("label"))
    print("Mean log loss, and median observed/expected and slope: uncalibrated -> calibrated")
    for name, learner in LEARNERS.items():
        for patients, count in SIZES:
            found = []
            for seed in range(seeds):
                rank = np.random.default_rng(seed).permutation(len(whole.data))
                parts = (
                    whole.data.select((rank < patients) & (rank % count == at))
                    for at in range(count)
                )
                sites = [replace(whole, name=str(at), data=part) for at, part in enumerate(parts)]
                try:
                    model, _ = fitted(learner, sites, seed=seed)
                except InputError:
                    continue
                if model.card.record.calibration[0].among == "tune":
                    continue
                others = whole.data.select((rank >= patients) & (rank < patients + SCORED))
                logits, (line,) = model.logits(others)[:, 0], model.card.calibration
                labels = others.labels.astype(float)
                found.append(
                    [scores(labels, z) for z in (logits, line.intercept + line.slope * logits)]
                )
            each = np.array(found)
            loss, (_, ratio, slope) = each[:, :, 0].mean(0), np.median(each, 0).T
            better = (each[:, 1, 0] < each[:, 0, 0]).sum()
            shown = "; ".join("{:.3f} -> {:.3f}".format(*pair) for pair in (loss, ratio, slope))
            print(
                f"{name}, {patients} at {count}: {shown}; better in {better} of {len(each)}",
                flush=True,
            )


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    with hide_progress(), keep_notices(quietly=True):
        main(int(sys.argv[1]) if sys.argv[1:] else 10)
