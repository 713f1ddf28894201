"""How often the default image model flags ordinary photographs, and those that it should not judge.

    python benchmarks/fundus_flags.py RAHIM ODIR RIM_ONE OUT

The pictures that are no fundus are scikit-image's examples, so install that first.
"""

import sys
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import polars as pl
from common import no_figures, odir_site, rahim_site, real_data, rim_one_site, scan_once
from PIL import Image, ImageFilter

import secondsite

no_figures()
scan_once()
out, EACH = Path(sys.argv[4]), 15
idrid = real_data("fundus/idrid")
SITES = {
    "idrid": secondsite.describe_site(idrid, positive=">=2"),
    "rahim": rahim_site(sys.argv[1], out),
    "odir": odir_site(sys.argv[2], out, "odir", lambda patient: patient % 5 == 0),
    "acrima": secondsite.describe_site(real_data("fundus/acrima"), positive="glaucoma"),
    "rim-one": rim_one_site(sys.argv[3]),
}
SPOILERS = {
    "a twentieth of the light": lambda image: image.point(lambda value: value // 20),
    "blur of 1% of the width": lambda image: image.filter(
        ImageFilter.GaussianBlur(image.width / 100)
    ),
    "blur of 2% of the width": lambda image: image.filter(
        ImageFilter.GaussianBlur(image.width / 50)
    ),
}

eyes = pl.read_csv(Path(sys.argv[2]) / "full_df.csv").filter(pl.col("ID") % 5 == 0)
words = pl.when(pl.col("filename").str.contains("left"))
words = words.then("Left-Diagnostic Keywords").otherwise("Right-Diagnostic Keywords")
normal = eyes.filter(words == "normal fundus")["filename"].to_list()
rng = np.random.default_rng(0)
sound = [*rng.choice(sorted(idrid.glob("images/test*")), EACH, replace=False)]
sound += [Path(sys.argv[2]) / "images" / name for name in rng.choice(normal, EACH, replace=False)]
for name, spoil in SPOILERS.items():
    (folder := out / "spoiled" / name).mkdir(parents=True, exist_ok=True)
    for path in sound:
        spoil(Image.open(path)).save(folder / path.name, quality=90)
    SITES[name] = folder
(folder := out / "spoiled" / "no fundus").mkdir(exist_ok=True)
for path in Path(find_spec("skimage").origin).parent.glob("data/*.[pj][np]g"):
    if path.stem not in ("retina", "microaneurysms"):
        (folder / path.name).write_bytes(path.read_bytes())
SITES["no fundus"] = folder

for home in ("idrid", "rahim", "rim-one"):
    if not ((run := out / "flags" / home) / "metrics.json").exists():
        secondsite.train_images({home: SITES[home]}, run, resamples=0)
    for name, site in SITES.items():
        rows = secondsite.predict(run, site).predictions
        groups = {name: rows}
        if name == "odir":
            groups["odir, normal eyes"] = rows.filter(pl.col("id").is_in(normal))
        for key, rows in groups.items():
            flags = Counter(rows["image_flag"].drop_nulls())
            print(home, key, f"{flags.total()} of {len(rows)}", dict(flags), sep=" | ", flush=True)
