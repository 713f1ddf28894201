"""The evidence for the default penalties: hospital A in three fragments, on its tune part."""

import tempfile
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch
from common import physionet, read_site
from sklearn.metrics import log_loss, roc_auc_score

import secondsite
from secondsite.twin.model import load_twin

VARIANTS = [
    {},
    {"fisher": 0},
    {"fisher": 1},
    {"cmp": 1, "cmp_form": "excess"},
    {"cmp": 1, "cmp_form": "ratio"},
    {"preset": "paper"},
]


def score(options):
    with tempfile.TemporaryDirectory() as out:
        run = secondsite.train_twin(physionet("A.zip"), out, fragments=3, **options)
        twin = load_twin(run.model, torch.device("cpu"))
    tune = read_site(physionet("A.zip")).parts(twin.card.split_seed)[1]
    logits = twin.logits(tune)[:, 0]
    raw, risks = 1 / (1 + np.exp(-logits)), twin.risks(tune)
    return (
        f"{options or 'default'}: AUROC {roc_auc_score(tune.labels, risks):.3f}, log loss "
        f"{log_loss(tune.labels, risks):.4f}; before recalibration, log loss "
        f"{log_loss(tune.labels, raw):.4f} and O/E {tune.labels.sum() / raw.sum():.2f}"
    )


if __name__ == "__main__":
    with ProcessPoolExecutor(2) as pool:
        for line in pool.map(score, VARIANTS):
            print(line, flush=True)
