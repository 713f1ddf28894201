"""The pruning paper's table: fine-tune its backbones, prune them, and score them at two sites.

    python benchmarks/fundus_tables.py OUT --pair ddr.toml messidor2.toml --pair papila.toml ...
    python benchmarks/fundus_tables.py OUT --development RAHIM RIM_ONE

A pair is the site that trains and the one that is only scored. Each is a SITE that names its event.
With no other option, this is the paper's protocol, on a GPU if there is one. A finished step in OUT
is not repeated. An interval resamples the patients and the seeds, alike before and after pruning.
"""

import argparse
import itertools
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import torch
from common import no_figures, rahim_site, real_data, rim_one_site, scan_once
from sklearn.metrics import average_precision_score, roc_auc_score

import secondsite
from secondsite.learners.images import features, settings

BACKBONES = "efficientnetv2_rw_m", "vit_base_patch16_224", "coatnet_2_rw_224"
RULES = {"greedy": {"rule": "paper"}, "no-loss": {"rule": "no-loss"}}
TOKENS = "tram", "ltmp"
ON_BACKBONE = *TOKENS, "backbone-magnitude", "backbone-l1"
METHODS = *RULES, "magnitude", "l1", *ON_BACKBONE
RESAMPLES = 1000

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("out", type=Path)
parser.add_argument("--pair", nargs=2, action="append", default=[], type=Path)
parser.add_argument("--development", nargs=2, help="IDRiD → Rahim, and RIM-ONE → ACRIMA")
parser.add_argument("--backbones", nargs="+", default=BACKBONES, help='timm names, or "default"')
parser.add_argument("--methods", nargs="+", default=METHODS, choices=METHODS)
parser.add_argument("--size", type=int, help="by default the backbone's own")
parser.add_argument("--epochs", type=int, default=50)
parser.add_argument("--pruning-epochs", type=int, default=5, help="after a backbone is pruned")
parser.add_argument("--seeds", type=int, default=3)
parser.add_argument("--bfloat16", action="store_true", help="score under autocast, on a CPU")
given = parser.parse_args()

no_figures()
scan_once()
settings._TUNED = replace(settings._TUNED, anchored=())  # no later site needs the Fisher
if given.bfloat16:  # with a cache of its own, since the features differ
    describe, key = features._describe, features.backbone_key
    features.backbone_key = lambda network: f"autocast-{key(network)}"
    features._describe = lambda *a: [x.float() for x in torch.autocast("cpu")(describe)(*a)]

pairs = [{path.stem: path for path in pair} for pair in given.pair]
if given.development:
    idrid = secondsite.describe_site(real_data("fundus/idrid"), positive=">=2")
    acrima = secondsite.describe_site(real_data("fundus/acrima"), positive="glaucoma")
    pairs.append({"idrid": idrid, "rahim": rahim_site(given.development[0], given.out)})
    pairs.append({"rim-one": rim_one_site(given.development[1]), "acrima": acrima})


def pruned(backbone, pair, seed, method):
    """Return the metrics of one method, and its risks beside those of the unpruned model."""
    site, external = ({name: source} for name, source in pair.items())
    folder = given.out / backbone / next(iter(site)) / str(seed)
    if not (folder / "metrics.json").exists():
        paper = {
            "preset": "paper",
            "backbone": backbone,
            "size": given.size,
            "epochs": given.epochs,
        }
        options = {} if backbone == "default" else paper
        secondsite.train_images(site, folder, seed=seed, resamples=0, **options)
    before, after = (folder / f"{next(iter(external))}-{name}.parquet" for name in ("none", method))
    if not before.exists():
        secondsite.predict(folder, pair).predictions.write_parquet(before)
    if not after.exists():
        options = RULES.get(method, {"method": method})
        options = options | ({"epochs": given.pruning_epochs} if method in ON_BACKBONE else {})
        # The paper has no refit, and one on a tiny tune part can push many risks to exactly 1.
        options["refit"] = backbone == "default" or method == "no-loss"
        run = secondsite.prune(folder, site, external=external, resamples=0, **options)
        after.with_suffix(".json").write_text(json.dumps(run.metrics))
        run.predictions.write_parquet(after)
    rows = pl.read_parquet(before).join(pl.read_parquet(after), ["site", "id"], suffix="_pruned")
    rows = rows.drop_nulls(["label", "risk", "risk_pruned"])
    return json.loads(after.with_suffix(".json").read_text()), rows


def scores(runs, site):
    """Return AUROC and AUPRC before and after, as (1 + RESAMPLES, 2, 2) means over the seeds.

    Every method and backbone gets the same resamples of a site's patients.
    """
    found = []
    for rows in (run.filter(site=site) for run in runs):
        weights = [np.r_[1, rng_of(site, name).poisson(size=RESAMPLES)] for name in rows["patient"]]
        counts, labels = np.transpose(weights), rows["label"].cast(int).to_numpy()
        each = [measures(labels, rows[name].to_numpy(), counts) for name in ("risk", "risk_pruned")]
        found.append(np.stack(each, 1))
    seeds = np.r_[[range(len(runs))], rng_of("seeds").choice(len(runs), (RESAMPLES, len(runs)))]
    return np.array(found)[seeds, np.arange(1 + RESAMPLES)[:, None]].mean(1)


def rng_of(*names):
    return np.random.default_rng(list(" ".join(map(str, names)).encode()))


def measures(labels, risks, counts):
    """Return the (R, 2) AUROC and AUPRC, for R rows of counts. Equal risks count together."""
    step = np.equal.outer(-risks, np.unique(-risks)).astype(float)
    ill, well = (counts * (labels == label) @ step for label in (1, 0))
    found, passed = ill.cumsum(1), well.cumsum(1)
    auroc = (well * (found - ill / 2)).sum(1) / (found[:, -1] * passed[:, -1])
    auprc = (ill * found / (found + passed).clip(1)).sum(1) / found[:, -1]
    assert np.isclose(auroc[0], roc_auc_score(labels, risks))
    assert np.isclose(auprc[0], average_precision_score(labels, risks))
    return np.c_[auroc, auprc]


def change(draws):
    """In points: the change in a measure, with its 95% interval."""
    low, high = 100 * np.percentile(draws[1:], [2.5, 97.5])
    return f"{100 * draws[0]:+z.1f} ({low:z.1f} to {high:z.1f})"


def kept(metrics, method):
    if method in ON_BACKBONE:
        name = "flops" if method in TOKENS else "nonzero_weights"
        return metrics["savings"]["pruned"][name] / metrics["savings"]["unpruned"][name]
    methods = metrics["pruning"]["methods"]
    return methods[metrics["pruning"]["method"]]["kept"] / methods["none"]["kept"]


def separability(metrics):
    found = [run["pruning"]["separability"] for run in metrics]
    return [
        f"{name} "
        + " → ".join(f"{np.mean([run[when][name] for run in found]):.3g}" for when in found[0])
        for name in next(iter(found[0].values()))
    ]


for method in given.methods:
    each, shares = [], []
    for backbone, pair in itertools.product(given.backbones, pairs):
        if method in TOKENS and not backbone.startswith("vit"):
            continue
        done = [pruned(backbone, pair, seed, method) for seed in range(given.seeds)]
        metrics, runs = zip(*done, strict=True)
        inside, outside = (scores(runs, site) for site in pair)
        each.append([draws[:, 1] - draws[:, 0] for draws in (inside, outside)])
        shares.append(np.mean([kept(run, method) for run in metrics]))
        cells = [
            f"{name} {draws[0, 0, k]:.3f} {change(draws[:, 1, k] - draws[:, 0, k])}"
            for where, draws in (("internal", inside), ("external", outside))
            for k, name in enumerate((f"{where} AUROC", "AUPRC"))
        ]
        cells += separability(metrics) if method == "greedy" else []
        print(
            method, backbone, " → ".join(pair), f"{shares[-1]:.0%}", *cells, sep=" | ", flush=True
        )
    if each:
        cells = (change(draws[:, k]) for draws in np.mean(each, 0) for k in range(2))
        print(method, "the mean", "", f"{np.mean(shares):.0%}", *cells, sep=" | ", flush=True)
