"""The default image model from one site to the others.

    python benchmarks/fundus_sites.py RAHIM ODIR RIM_ONE OUT [PART...]

RAHIM is a clone of the GitHub repository SRahimDR/DR-image-dataset, which is free for academic use
with attribution. RIM_ONE is one of Daramanohar/Glaucoma-detection, of which only the 311 disc crops
of the training hospital are used. ODIR holds `images/` and `full_df.csv`. Only its patients whose
id is a multiple of five are used, and an eye's label comes from its keywords.

The parts are the functions below, and by default all of them run. A finished run is not repeated.
Each model is trained on one site's training part, and scored on the whole of another.
"""

import itertools
import json
import sys
from pathlib import Path

import numpy as np
import polars as pl
from common import no_figures, odir_site, rahim_site, real_data, rim_one_site, scan_once

import secondsite
from secondsite.sites.photos.photos import copy_groups_of
from secondsite.sites.photos.reader import PhotoReader

no_figures()
scan_once()
out, SEEDS = Path(sys.argv[4]), range(3)
idrid, lesions = real_data("fundus/idrid"), real_data("fundus/idrid_lesions")
SITES = {
    "idrid": secondsite.describe_site(idrid, positive=">=2"),
    "rahim": rahim_site(sys.argv[1], out),
    "odir": odir_site(sys.argv[2], out, "odir", lambda patient: patient % 5 == 0),
}
DISCS = {
    "acrima": secondsite.describe_site(real_data("fundus/acrima"), positive="glaucoma"),
    "rim-one": rim_one_site(sys.argv[3]),
}


def run(name, sites, external=(), **options):
    """Train with each seed, and print the mean measures at each site. Return the folders."""
    folders = [out / name / str(seed) for seed in SEEDS]
    for seed, folder in zip(SEEDS, folders, strict=True):
        if not (folder / "metrics.json").exists():
            secondsite.train_images(
                sites, folder, external=external, seed=seed, resamples=0, **options
            )
    show(name, folders)
    return folders


def show(name, folders):
    found = [json.loads((folder / "metrics.json").read_text())["sites"] for folder in folders]
    for site, measures in found[0].items():
        keys = [key for key in ("auroc", "slope", "observed_expected") if key in measures]
        values = {key: [run[site][key]["value"] or np.nan for run in found] for key in keys}
        means = (
            f"{key} {np.mean(seeds):.3f} (±{np.ptp(seeds) / 2:.3f})"
            for key, seeds in values.items()
        )
        rows = pl.concat(pl.read_csv(f / "predictions.csv", infer_schema=False) for f in folders)
        risks = rows.filter(site=site).select(pl.col("^risk.*$")).to_series()
        print(name, site, *means, f"no risk {risks.is_null().mean():.1%}", sep=" | ", flush=True)


def only(*names):
    return {name: SITES[name] for name in names}


def but(*names):
    return only(*(name for name in SITES if name not in names))


def one_site():
    for name in SITES:
        run(f"default/{name}", only(name), but(name))


def two_sites():
    """Leave each site out in turn. The other two are trained on one at a time, and pooled."""
    for left_out in SITES:
        first, second = but(left_out)
        run(f"default/{first}+{second}", only(first, second), only(left_out))
        run(f"pooled/{first}+{second}", only(first, second), only(left_out), pooled=True)


def odir_findings(**names):
    """ODIR's eyes, with a label for each word in their keywords."""
    eyes = pl.read_csv(Path(sys.argv[2]) / "full_df.csv").filter(pl.col("ID") % 5 == 0)
    words = pl.when(pl.col("filename").str.contains("left"))
    words = words.then("Left-Diagnostic Keywords").otherwise("Right-Diagnostic Keywords")
    labels = {name: words.str.contains(word).cast(int) for name, word in names.items()}
    eyes = eyes.select(image="filename", patient="ID", **labels)
    return secondsite.describe_site(eyes, images=Path(sys.argv[2]) / "images", positive="1")


def glaucoma():
    """Between two sites of disc crops, and from them to ODIR's whole photographs."""
    whole = {"odir": odir_findings(label="glaucoma")}
    for home, away in itertools.permutations(DISCS):
        run(f"disc/{home}", {home: DISCS[home]}, {away: DISCS[away]} | whole)


def glaucoma_uncropped():
    """The recipe for whole photographs, on the same disc crops."""
    for home, away in itertools.permutations(DISCS):
        run(f"retina/{home}", {home: DISCS[home]}, {away: DISCS[away]}, crop="retina")


def grades():
    """IDRiD's five grades, at Rahim."""
    rahim = out / "rahim-grades.toml"
    rahim.write_text(SITES["rahim"].read_text().replace('positive = ">=2"\n', ""))
    run("grades/idrid", {"idrid": idrid}, {"rahim": rahim})


def base():
    """The same recipe on a larger ViT."""
    for home, away in itertools.permutations(("idrid", "rahim")):
        run(f"base/{home}", only(home), only(away), backbone="facebook/dinov2-base", frozen=True)


def maps():
    """The share of the maps on lesions, by models that have not seen those photographs."""
    home, masked = PhotoReader()(idrid)[0].data, PhotoReader("dr")(lesions)[0].data
    group = copy_groups_of([home, masked])
    apart = home.ids.filter(~np.isin(group[: len(home)], group[len(home) :])).to_list()
    rest = secondsite.describe_site(idrid, positive=">=2", filter={"image": apart})
    for name, site in (("idrid-apart", {"idrid": rest}), ("rahim", only("rahim"))):
        for folder in run(f"default/{name}", site):
            found = secondsite.explain(folder, lesions, folder / "maps", force=True)
            print(name, *(f"{row[0]} {row[1].text}" for row in found.table.rows), sep=" | ")


PARTS = one_site, two_sites, glaucoma, glaucoma_uncropped, grades, base, maps
for part in [globals()[name] for name in sys.argv[5:]] or PARTS:
    part()
