"""The default image recipe: trained on IDRiD, pruned, and scored at ODIR, by commands alone.

    python benchmarks/travel.py ODIR OUT [--final]

ODIR holds `images/` and `full_df.csv`. The recipe was chosen on the patients whose id is a multiple
of five. `--final` scores the others: never choose a setting by that result.
"""

import json
import sys
from pathlib import Path

import polars as pl
from common import command, odir_site, real_data
from sklearn.metrics import roc_auc_score

odir, out, final = Path(sys.argv[1]), Path(sys.argv[2]), "--final" in sys.argv
idrid, trained, pruned = real_data("fundus/idrid"), out / "trained", out / "pruned"
sites = [odir_site(odir, out, "fifth", lambda patient: patient % 5 == 0)]
if final:
    sites.append(odir_site(odir, out, "others", lambda patient: patient % 5 != 0))

cost = command("train", "images", idrid, "--positive", ">=2", "--out", trained, "--force")
print("training: {:.0f} s, {:.2f} GB".format(*cost), flush=True)
external = [word for site in sites for word in ("--external", site)]
cost = command("prune", trained, idrid, *external, "--out", pruned, "--force")
print("pruning and scoring: {:.0f} s, {:.2f} GB".format(*cost))

metrics = json.loads((pruned / "metrics.json").read_text())
for method, result in metrics["pruning"]["methods"].items():
    for site, measures in result["sites"].items():
        shown = {key: [round(v, 3) for v in measures[key].values()] for key in ("auroc", "auprc")}
        print(f"{method}, {result['kept']} features, {site}: {shown}")
for site, measures in metrics["sites"].items():
    print(site, {key: measures[key]["value"] for key in ("observed_expected", "slope")})

eyes = pl.read_csv(odir / "full_df.csv")
words = pl.when(pl.col("filename").str.contains("left"))
words = words.then("Left-Diagnostic Keywords").otherwise("Right-Diagnostic Keywords")
normal = eyes.filter(words.str.contains("normal fundus"))["filename"].to_list()
risks = pl.read_csv(pruned / "predictions.csv", infer_schema_length=None)
for site in sites:
    rows = risks.filter(site=site.stem)
    plain = rows.filter((pl.col("label") == 1) | pl.col("id").is_in(normal))
    print(
        f"{site.stem}: {len(rows):,} eyes, {rows['label'].sum():,} with the event; pruned AUROC "
        f"against normal eyes {roc_auc_score(plain['label'], plain['risk']):.3f}"
    )
