"""Grad-CAM on IDRiD's lesions, for the default recipe trained without those photographs.

python benchmarks/saliency.py OUT
"""

import sys
from pathlib import Path

import numpy as np
from common import real_data

import secondsite
from secondsite.data.photos.duplicates import copy_groups_of
from secondsite.data.photos.reader import PhotoReader

out, idrid, lesions = Path(sys.argv[1]), *map(real_data, ("fundus/idrid", "fundus/idrid_lesions"))
home, masked = PhotoReader()(idrid)[0].data, PhotoReader("dr")(lesions)[0].data
group = copy_groups_of([home, masked])
apart = home.ids.filter(~np.isin(group[: len(home)], group[len(home) :])).to_list()
print(f"{len(home) - len(apart)} photographs are kept out of training")

site = secondsite.describe_site(idrid, positive=">=2", filter={"image": apart})
trained = secondsite.train_images(site, out / "trained", force=True)
pruned = secondsite.prune(trained.model, site, out=out / "pruned", force=True)
print(pruned.summary[0])
maps = secondsite.explain(pruned.model, lesions, out / "maps", force=True)
for row in maps.table.rows:
    print(*row, sep=" | ")
