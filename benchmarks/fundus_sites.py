"""The default image model from one site to the others, beside the anchored head on mean features.

    python benchmarks/fundus_sites.py RAHIM ODIR OUT [PART...]

RAHIM is a clone of its repository, and ODIR holds `images/` and `full_df.csv`. The parts are the
functions below, and by default all of them run. A finished run in OUT is not repeated.
"""

import json
import sys
from pathlib import Path

import numpy as np
import polars as pl
from common import no_figures, odir_site, rahim_site, real_data, scan_once

import secondsite
from secondsite.sites.photos.photos import copy_groups_of
from secondsite.sites.photos.reader import PhotoReader

no_figures()
scan_once()
out, SEEDS = Path(sys.argv[3]), range(3)
idrid, lesions = real_data("fundus/idrid"), real_data("fundus/idrid_lesions")
SITES = {
    "idrid": secondsite.describe_site(idrid, positive=">=2"),
    "rahim": rahim_site(sys.argv[1], out),
    "odir": odir_site(sys.argv[2], out, "odir", lambda patient: patient % 5 == 0),
}
RECIPES = {"default": {}, "anchored": {"fisher": 100}}


def run(name, sites, external=(), seeds=SEEDS, **options):
    """Train with each seed, and print the mean measures at each site. Return the folders."""
    folders = [out / name / str(seed) for seed in seeds]
    for seed, folder in zip(seeds, folders, strict=True):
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
        print(name, site, *means, sep=" | ", flush=True)


def only(*names):
    return {name: SITES[name] for name in names}


def but(*names):
    return only(*(name for name in SITES if name not in names))


def one_site():
    for recipe, options in RECIPES.items():
        for name in SITES:
            run(f"{recipe}/{name}", only(name), but(name), **options)


def two_sites():
    """Leave each site out in turn. The other two are trained on in both orders, and pooled."""
    for left_out in SITES:
        first, second = but(left_out)
        run(f"default/{first}+{second}", only(first, second), only(left_out))
        run(f"default/{second}+{first}", only(second, first), only(left_out), seeds=[0])
        run(f"pooled/{first}+{second}", only(first, second), only(left_out), pooled=True)
        run(f"anchored/{first}+{second}", only(first, second), only(left_out), fisher=100)


def masks():
    """IDRiD with the masks of those photographs that its segmentation task shares."""
    (folder := out / "masks").mkdir(parents=True, exist_ok=True)
    shared = pl.read_csv(lesions / "labels.csv").drop_nulls("same_as_idrid")
    for image, same in shared.select("image", "same_as_idrid").rows():
        for mask in lesions.glob(f"masks/{Path(image).stem}_*"):
            (folder / f"{Path(same).stem}{mask.name[-7:]}").write_bytes(mask.read_bytes())
    site = secondsite.describe_site(idrid, positive=">=2", masks=folder)
    run("masks/idrid", {"idrid": site}, but("idrid"))


def not_local():
    """Findings that are not local, and the other kinds of outcome, at internal tests."""
    eyes = pl.read_csv(Path(sys.argv[2]) / "full_df.csv").filter(pl.col("ID") % 5 == 0)
    words = pl.when(pl.col("filename").str.contains("left"))
    words = words.then("Left-Diagnostic Keywords").otherwise("Right-Diagnostic Keywords")
    eyes = eyes.select(
        image="filename",
        patient="ID",
        **{
            k: words.str.contains(k).cast(int)
            for k in ("cataract", "myopia", "glaucoma", "macular")
        },
    )
    images = Path(sys.argv[2]) / "images"
    cataract = eyes.select("image", "patient", label="cataract")
    sites = {
        "acrima": secondsite.describe_site(real_data("fundus/acrima"), positive="glaucoma"),
        "cataract": secondsite.describe_site(cataract, images=images),
        "labels": secondsite.describe_site(eyes, images=images),
        "grades": idrid,
    }
    for name, site in sites.items():
        for recipe, options in RECIPES.items():
            run(f"{recipe}/{name}", {name: site}, **options)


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


def larger():
    run("448/idrid", only("idrid"), only("rahim"), size=448)


for part in sys.argv[4:] or (
    "one_site",
    "two_sites",
    "masks",
    "not_local",
    "maps",
    "larger",
):
    globals()[part]()
