"""Compare greedy pruning on real features with its options, baselines and exhaustive search.

    python benchmarks/pruning_quality.py
    python benchmarks/pruning_quality.py --simulated     # the two rules of `prune`

The fundus features are those of an ImageNet ResNet-18. A head is regularised (C = 1) or overfitted
(C = 1,000). The score M is the mean of the AUROC and the AUPRC.
"""

import itertools
import logging
import sys

import numpy as np
import polars as pl
import timm
import torch
from common import real_data
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split

from secondsite import GreedyFeaturePruner, L1Pruner, MagnitudePruner
from secondsite.metrics.discrimination import auroc_and_auprc
from secondsite.pruning import no_loss

SPLITS = 20
SEEDS = range(100, 200)  # the limits of the rule "no-loss" were chosen on earlier seeds
HARM = 0.003  # of AUROC
logging.disable()


def score(y, logits):
    return np.mean(auroc_and_auprc(np.sort(logits[y == 1]), np.sort(logits[y == 0])))


def mean(values):
    """Format the mean with its standard error."""
    return f"{np.mean(values):+.4f} ± {np.std(values, ddof=1) / len(values) ** 0.5:.4f}"


def pruners(head):
    return {
        "greedy": GreedyFeaturePruner(head),
        "correlated": GreedyFeaturePruner(head, grouping="correlated"),
        "magnitude": MagnitudePruner(head),
        "l1": L1Pruner(head),
    }


@torch.no_grad()
def fundus(name, column, least):
    folder = real_data("fundus") / name
    table = pl.read_csv(folder / "labels.csv")
    backbone = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    settings = timm.data.resolve_model_data_config(backbone) | {
        "crop_pct": 1,
        "crop_mode": "squash",
    }
    transform = timm.data.create_transform(**settings)
    images = (
        transform(Image.open(folder / "images" / file).convert("RGB")) for file in table["image"]
    )
    Z = np.concatenate([backbone(image[None]).numpy() for image in images]).astype(np.float64)
    labels = table[column]
    return Z, ((labels >= least) if labels.dtype.is_numeric() else labels == least).to_numpy() * 1


def on_fundus(name, Z, y, C):
    gains, kept, gaps = {}, {}, []
    for seed in range(SPLITS):
        rest, test = train_test_split(
            np.arange(len(y)), test_size=0.2, random_state=seed, stratify=y
        )
        train, tune = train_test_split(rest, test_size=0.125, random_state=seed, stratify=y[rest])
        head = LogisticRegression(C=C, max_iter=3000).fit(Z[train], y[train])
        for method, pruner in pruners(head).items():
            pruner.fit(Z[train], y[train], (Z[tune], y[tune]))
            gain = pruner.score(Z[test], y[test]) - score(y[test], head.decision_function(Z[test]))
            gains.setdefault(method, []).append(gain)
            kept.setdefault(method, []).append(pruner.support_.mean())
        if seed < 5 and C == 1:
            columns = np.random.default_rng(seed).choice(Z.shape[1], 16, replace=False)
            gaps.append(exhaustive_gap(Z[train][:, columns], y[train]))
    for method, gain in gains.items():
        print(f"{name}, {method}: test M {mean(gain)}, keeping {np.mean(kept[method]):.0%}")
    print(
        f"{name}, correlated less greedy: {mean(np.subtract(gains['correlated'], gains['greedy']))}"
    )
    if gaps:
        print(f"{name}, exhaustive less greedy: mean {np.mean(gaps):.4f}, most {max(gaps):.4f}")


def exhaustive_gap(Z, y):
    head = LogisticRegression(max_iter=1000).fit(Z, y)
    masks = np.array(list(itertools.product([0, 1], repeat=Z.shape[1])))[1:]
    best = max(score(y, Z @ (mask * head.coef_[0])) for mask in masks)
    return best - GreedyFeaturePruner(head, 1, 0).fit(Z, y).score(Z, y)


def simulated(kind, rows, rng, width=128):
    """Return features, labels and the weight of a head. The first 400 rows are for training."""
    y, Z = rng.integers(2, size=rows), rng.normal(size=(rows, width))
    sign, rising = y[:, None] - 0.5, np.linspace(0, 1, width)
    if kind == "every feature helps":
        return Z + sign * 3.74 * rising / width**0.5, y, rising[None]
    if kind == "redundant features":
        loading = 0.2 + 0.8 * rising
        Z = Z / 2 + (rng.normal(size=(rows, 1)) + 2.2 * sign) * loading
        return Z, y, loading[None] + rng.normal(size=width) / 10
    Z[:, :16] += 0.55 * sign
    if kind == "noise with random weights":
        return Z, y, np.r_[np.ones(16), 0.4 * rng.normal(size=width - 16)][None]
    return Z, y, LogisticRegression(C=0.01).fit(Z[:400], y[:400]).coef_


def both_rules(Z, y, weight, train, tune, test):
    """Return the share kept and the change in test AUROC, by the paper's rule and by "no-loss"."""
    paper = GreedyFeaturePruner((weight, [0]), refit=False)
    paper.fit(Z[train], y[train], (Z[tune], y[tune]))
    whole = np.ones(Z.shape[1], bool)
    masks = no_loss.candidates(paper.ranked_, whole, weight)
    before, *after = (Z[tune] @ (weight * mask).T for mask in (whole, *masks))
    gains = no_loss.shown_gains(y[tune, None], tune, before, after, 1 - np.mean(masks, 1), 11)
    chosen = masks[gains.argmax()] if gains is not None and gains.max() >= 0 else whole

    def auroc(mask):
        logits = (Z @ (weight[0] * mask))[test]
        return auroc_and_auprc(np.sort(logits[y[test] == 1]), np.sort(logits[y[test] == 0]))[0]

    return [(mask.mean(), auroc(mask) - auroc(whole)) for mask in (paper.support_, chosen)]


def show_rules(name, trials):
    for rule, (kept, change) in zip(("paper", "no-loss"), np.moveaxis(trials, 0, 2), strict=True):
        print(
            f"{name}, {rule}: keeping {kept.mean():.0%}, AUROC {mean(change)}, "
            f"harm in {np.mean(change < -HARM):.0%}"
        )


def on_simulated():
    kinds = "every feature helps", "redundant features", "noise with random weights", "fitted noise"
    for kind, tuned in itertools.product(kinds, (60, 400)):
        parts = np.split(np.arange(5400 + tuned), [400, 400 + tuned])
        heads = (simulated(kind, 5400 + tuned, np.random.default_rng(seed)) for seed in SEEDS)
        show_rules(f"{kind}, {tuned} tune patients", [both_rules(*head, *parts) for head in heads])


if "--simulated" in sys.argv:
    on_simulated()
else:
    for name, event in {"idrid": 2, "acrima": "glaucoma"}.items():
        features, labels = fundus(name, "label", event)
        for penalty, C in {"regularised": 1, "overfitted": 1000}.items():
            on_fundus(f"{name}, {penalty} head", features, labels, C)
