"""The pruning paper's claim, on fine-tuned ResNet-18s and on the default model, across sites.

    python benchmarks/fundus_tables.py RAHIM OUT [default] [resnet]

A finished run in OUT is not repeated. An interval resamples both the patients and the three seeds,
with the same patients for the pruned and the unpruned model.
"""

import json
import sys
from pathlib import Path

import numpy as np
import polars as pl
from common import no_figures, rahim_site, real_data, scan_once
from sklearn.metrics import average_precision_score, roc_auc_score

import secondsite

no_figures()
scan_once()
out, SEEDS, RESAMPLES = Path(sys.argv[2]), range(3), 500
SITES = {
    "idrid": secondsite.describe_site(real_data("fundus/idrid"), positive=">=2"),
    "rahim": rahim_site(sys.argv[1], out),
}
MODELS = {"default": {}, "resnet": {"backbone": "resnet18.a1_in1k", "epochs": 50}}


def pruned(model, home, seed):
    """Return the metrics of pruning, and the external risks before and after pruning."""
    folder, site = out / model / home / str(seed), {home: SITES[home]}
    external = {name: site for name, site in SITES.items() if name != home}
    if not (folder / "metrics.json").exists():
        secondsite.train_images(site, folder, seed=seed, resamples=0, **MODELS[model])
    if not (folder / "external.csv").exists():
        secondsite.predict(folder, external, folder / "external.csv")
    if not (folder / "pruned" / "metrics.json").exists():
        # The paper has no refit, and one on a tiny tune part can push many risks to exactly 1.
        options = {"external": external, "refit": model == "default", "resamples": 0}
        secondsite.prune(folder, site, folder / "pruned", **options)
    metrics = json.loads((folder / "pruned" / "metrics.json").read_text())
    before, after = (
        pl.read_csv(path, infer_schema=False).cast({"label": int, "risk": float})
        for path in (folder / "external.csv", folder / "pruned" / "predictions.csv")
    )
    both = before.join(after, on=["site", "id"]).drop_nulls("label").sort("site", "id")
    return metrics, both


def changes(runs, site):
    """Return the unpruned AUROC, and the (1 + RESAMPLES, seeds, 2) changes in AUROC and AUPRC."""
    rows = [run.filter(site=site) for run in runs]
    labels, patient = rows[0]["label"], rows[0]["patient"].rank("dense").to_numpy() - 1
    count, rng = patient.max() + 1, np.random.default_rng(list(SITES).index(site))
    counts = np.r_[np.ones((1, count)), rng.multinomial(count, [1 / count] * count, RESAMPLES)]
    found = [
        [
            measure(labels, frame["risk_right"], sample_weight=weight[patient])
            - measure(labels, frame["risk"], sample_weight=weight[patient])
            for frame in rows
            for measure in (roc_auc_score, average_precision_score)
        ]
        for weight in counts
    ]
    before = np.mean([roc_auc_score(labels, frame["risk"]) for frame in rows])
    return before, np.reshape(found, (len(counts), len(rows), 2))


def cell(draws):
    """In points: the changes in AUROC and in AUPRC, each with its 95% interval."""
    ends = 100 * np.percentile(draws[1:], [2.5, 97.5], axis=0)
    return "; ".join(
        f"{100 * draws[0, k]:+z.1f} ({ends[0, k]:z.1f} to {ends[1, k]:z.1f})" for k in range(2)
    )


def of_method(metrics, method, site):
    """Return a method's mean share of features kept, and its mean change in AUROC in points."""
    found = [run["pruning"]["methods"] for run in metrics]
    kept = np.mean([run[method]["kept"] / run["none"]["kept"] for run in found])
    after, before = (
        np.mean([run[key]["sites"][site]["auroc"]["value"] for run in found])
        for key in (method, "none")
    )
    return f"{method} {kept:.0%} {100 * (after - before):+z.1f}"


for model in sys.argv[3:] or MODELS:
    each, rng = [], np.random.default_rng(0)
    for home in ("idrid", "rahim"):
        metrics, runs = zip(*(pruned(model, home, seed) for seed in SEEDS), strict=True)
        print(*(run["settings"].get("visits", "") for run in metrics))
        seeds = np.r_[[list(SEEDS)], rng.choice(SEEDS, (RESAMPLES, len(SEEDS)))]
        for site in (name for name in SITES if name != home):
            before, draws = changes(runs, site)
            each.append(np.take_along_axis(draws, seeds[..., None], 1).mean(1))
            methods = (of_method(metrics, key, site) for key in ("greedy", "magnitude", "l1"))
            slope = np.mean([run["sites"][site]["slope"]["value"] for run in metrics])
            row = model, f"{home} → {site}", f"{before:.3f}", cell(each[-1]), *methods
            print(*row, f"slope {slope:.2f}", sep=" | ", flush=True)
    print(model, "the mean of both", cell(np.mean(each, 0)), sep=" | ", flush=True)
