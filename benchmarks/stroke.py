"""The learners of tables on the International Stroke Trial, with death at six months.

stroke.py [relay] [countries]

`relay` times the regression over the 466 hospitals, beside its own pooled fit and scikit-learn's.
`countries` leaves out, in four groups, the countries that have 200 patients or more.
"""

import logging
import sys

import numpy as np
import polars as pl
from common import real_data, seconds
from sklearn.linear_model import LogisticRegression

from secondsite.data.stays.reader import StayReader
from secondsite.evidence.measures import measure
from secondsite.models.card import Card
from secondsite.models.options import TrainOptions
from secondsite.models.registry import trainable_class
from secondsite.models.tabular.summaries import feature_rows
from secondsite.progress import hide_progress
from secondsite.runs.cohort import Cohort
from secondsite.runs.predictions import sample_at
from secondsite.runs.schedule import schedule
from secondsite.runs.train import calibrate, new_model, train_across

BASELINE = ["RDELAY", "RCONSC", "SEX", "AGE", "RSLEEP", "RATRIAL", "RCT", "RVISINF", "RHEP24"]
BASELINE += ["RASP3", "RSBP", *(f"RDEF{n}" for n in range(1, 9)), "STYPE", "RXASP", "RXHEP"]
GROUPS, SEEDS = 4, 5


def sites_by(column):
    path = real_data("cohorts") / "ist.csv.gz"
    rows = pl.read_csv(path, encoding="utf8-lossy", infer_schema_length=None)
    died = pl.when(pl.col("OCCODE").is_between(1, 4)).then(pl.col("OCCODE") == 1).cast(int)
    return StayReader()(rows.select(*BASELINE, site=column, label=died))


def fitted(kind, sites, **options):
    """Split, survey, train and calibrate, as `train` does between reading and scoring."""
    kind, options = trainable_class(kind), TrainOptions(**options)
    planned = schedule(kind, sites, options.seed or 0, options)
    cohort = Cohort(sites, [], Card(0, target=sites[0].data.target))
    model = new_model(kind, cohort, planned, options, "cpu")
    model.check_sites(planned.fragments, [])
    list(train_across(model, planned.visits()))
    calibrate(model, planned.sites)
    return model, planned


def relay():
    sites = sites_by("HOSPNUM")
    (ours, planned), (pooled, whole) = (
        fitted("regression", sites, pooled=p) for p in (False, True)
    )
    everyone, train = sites[0].data.pool([site.data for site in sites]), whole.fragments[0].train
    gap = np.abs(np.subtract(*(m.card.risks(m.logits(everyone)) for m in (ours, pooled)))).max()
    print(f"{len(sites)} hospitals, {ours.visits // len(planned.fragments)} rounds, gap {gap:.1e}")
    known = ~np.isnan(train.labels)
    x = ours.design.columns(feature_rows(train, ours.features, known)) / ours.design.scales
    peer = LogisticRegression(solver="newton-cholesky", tol=1e-10)
    times = [seconds(lambda p=p: fitted("regression", sites, pooled=p), 3) for p in (False, True)]
    times.append(seconds(lambda: peer.fit(x[:, 1:], train.labels[known]), 3))
    print("relay {:.1f} s; pooled {:.1f} s; scikit-learn on ready columns {:.2f} s".format(*times))


def countries():
    sites = sites_by("COUNTRY")
    large = sorted((s for s in sites if len(s.data) >= 200), key=lambda site: -len(site.data))
    print(f"Means over {len(large)} countries of AUROC, observed/expected and slope, by seed")
    for kind in ("regression", "trees", "twin"):
        for seed in range(SEEDS):
            found = []
            for group in (large[at::GROUPS] for at in range(GROUPS)):
                names = {site.name for site in group}
                model, _ = fitted(kind, [s for s in sites if s.name not in names], seed=seed)
                for site in group:
                    draws = measure(sample_at(site, model.card, model.logits(site.data)), 0)
                    found.append(
                        [draws[k].estimate().value for k in ("auroc", "observed_expected", "slope")]
                    )
            print(kind, seed, np.mean(found, 0).round(3), flush=True)


logging.getLogger("secondsite").setLevel(logging.ERROR)
with hide_progress():
    for part in sys.argv[1:] or ["relay", "countries"]:
        {"relay": relay, "countries": countries}[part]()
