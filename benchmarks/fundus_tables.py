"""The GFP paper's tables on the data that we have, scaled down for two cores.

    python benchmarks/fundus_tables.py ODIR OUT [SEED...]

A finished run in OUT is not repeated, and the tables cover all that are there. Of ODIR, only the
patients whose id is a multiple of five are used.
"""

import json
import logging
import sys
from collections import defaultdict
from itertools import product
from pathlib import Path

import numpy as np
from common import odir_site, real_data

import secondsite
from secondsite.report import figures, pruning
from secondsite.report.page import Figure

logging.disable()
figures.draw = pruning.draw = lambda name, caption, *_, **__: Figure(name, caption, b"")

out, seeds = Path(sys.argv[2]), [int(seed) for seed in sys.argv[3:]]
odir = odir_site(sys.argv[1], out, "odir", lambda patient: patient % 5 == 0)
idrid = secondsite.describe_site(real_data("fundus/idrid"), positive=">=2")
acrima = secondsite.describe_site(real_data("fundus/acrima"), positive="glaucoma")
SITES = {"idrid": (idrid, [odir]), "odir": (odir, [idrid]), "acrima": (acrima, [])}
ON_HEAD = {"greedy": {}, "magnitude": {}, "l1": {}}
ON_BACKBONE = {"backbone-magnitude": {"epochs": 1}, "backbone-l1": {"epochs": 1}}
ON_TOKENS = {"tram": {}, "ltmp": {}}  # five epochs, which at IDRiD are 230 steps
RESNET = "resnet18.a1_in1k"
# Each model's options, and its methods that train again. Whatever trains a backbone runs once:
# at IDRiD, with seed 0.
MODELS = {
    "DINOv2-small": ({"size": 112}, ON_BACKBONE | ON_TOKENS),
    "ResNet-18": ({"backbone": RESNET, "frozen": True}, {}),
    "ResNet-18, fine-tuned": ({"backbone": RESNET, "epochs": 6}, ON_BACKBONE),
}

for (model, (options, costly)), seed, name in product(MODELS.items(), seeds, SITES):
    (site, external), once = SITES[name], (name, seed) == ("idrid", 0)
    if "epochs" in options and not once:
        continue
    folder = out / model / name / str(seed)
    if not (folder / "metrics.json").exists():
        secondsite.train_images(site, folder, seed=seed, resamples=0, **options)
    for method, more in (ON_HEAD | (costly if once else {})).items():
        if not (folder / method / "metrics.json").exists():
            secondsite.prune(
                folder, site, out=folder / method, external=external, method=method, **more
            )
            print(f"done: {folder / method}", file=sys.stderr, flush=True)

runs = defaultdict(list)
for path in sorted(out.glob("*/*/*/*/metrics.json")):
    backbone, site, _, method = path.relative_to(out).parts[:4]
    runs[backbone, site, method].append(json.loads(path.read_text()))


def kept(run):
    if "savings" in run:
        before, after = run["savings"].values()
        return min(after[key] / before[key] for key in ("nonzero_weights", "flops"))
    found = run["pruning"]["methods"]
    return found[run["pruning"]["method"]]["kept"] / found["none"]["kept"]


def change(found, site, measure):
    """In points: the mean over seeds of the paired difference, and of its interval's ends."""
    pairs = [run["comparisons"][site]["difference"][measure] for run in found]
    means = (100 * np.mean([pair[key] for pair in pairs]) for key in ("value", "lower", "upper"))
    return "{:+z.1f} ({:z.1f} to {:z.1f})".format(*means)


for (backbone, home, method), found in runs.items():
    for site in found[0]["comparisons"]:
        before = [
            100 * np.mean([run["comparisons"][site]["second"][key]["value"] for run in found])
            for key in ("auroc", "auprc")
        ]
        print(
            f"| {backbone} | {home} → {site} | {method} | {len(found)} | "
            f"{np.mean([kept(run) for run in found]):.0%} | {before[0]:.1f} / {before[1]:.1f} | "
            f"{change(found, site, 'auroc')} | {change(found, site, 'auprc')} |"
        )
for (backbone, home, method), found in runs.items():
    if "savings" in found[0]:
        print(backbone, home, method, found[0]["savings"])
    elif method == "greedy":
        each = [run["pruning"]["separability"] for run in found]
        means = {
            key: [round(float(np.mean([one[mask][key] for one in each])), 3) for mask in each[0]]
            for key in ("within_variance", "fisher_ratio", "silhouette")
        }
        print(backbone, home, list(each[0]), means)
