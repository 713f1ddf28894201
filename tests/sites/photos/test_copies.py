import io

import numpy as np
import polars as pl
from pictures import encoded, read_photos
from PIL import Image

from secondsite.datasets.drawn_fundi import CAMERAS, draw_fundus
from secondsite.sites.photos.photos import copy_groups
from secondsite.sites.photos.scanning import fingerprint


def test_resized_and_compressed_copies_are_found_and_nothing_else():
    rng = np.random.default_rng(0)
    originals = [draw_fundus(CAMERAS[0], 3, rng)[0] for _ in range(40)]
    copies = [Image.open(io.BytesIO(encoded(one.resize((300, 300)), "JPEG"))) for one in originals]
    blank = [Image.new("RGB", (50, 50), (shade, 90, 40)) for shade in (100, 101)]
    prints = np.stack([fingerprint(one) for one in originals + copies + blank])
    group = copy_groups(np.arange(len(prints)), prints)
    assert (group[:40] == group[40:80]).all()
    assert len(set(group)) == 42


def test_the_known_copies_between_idrid_and_its_lesion_set(real_data):
    folder = real_data / "fundus"
    sites = read_photos(folder / "idrid").data, read_photos(folder / "idrid_lesions", "dr").data
    prints = np.concatenate([site.fingerprints for site in sites])
    group = copy_groups(np.arange(len(prints)), prints)
    group = dict(zip([*sites[0].ids, *sites[1].ids], group, strict=True))
    known = pl.read_csv(folder / "idrid_lesions" / "labels.csv").drop_nulls("same_as_idrid")
    found = sum(group[one] == group[other] for one, other in known["image", "same_as_idrid"].rows())
    assert found == len(known) == 59
    assert len(set(group.values())) >= len(group) - 61
