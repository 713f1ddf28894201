"""The coverage of the pooled calibration curve's two bands, and its bias with small sites.

calibration_band.py [REPEATS]

All the data is simulated.
"""

import sys
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

from secondsite.metrics.counts import counts_of
from secondsite.metrics.pooling import curve_of_samples, with_added
from secondsite.metrics.sample import Outcome, Sample
from secondsite.metrics.site import SiteEvidence, coarse_curves
from secondsite.metrics.validation import EvaluatedSite, Validation

RISKS = np.array([0.05, 0.2, 0.5])  # at which the bands are judged
NEW_SITES, LIMIT = 2000, 11
# The SDs between sites of the true intercept, slope and curvature.
LITTLE, MUCH, BENT = (0.1, 0.04, 0), (0.4, 0.15, 0), (0.4, 0.15, 0.08)


class Case(NamedTuple):
    sites: int
    spread: tuple[float, float, float]
    median: int = 400  # patients at a site; the logarithm of their number has an SD of 0.8
    kind: str = "plain"


CASES = [
    *(Case(sites, spread) for spread in (LITTLE, MUCH) for sites in (3, 10, 30)),
    Case(466, MUCH, 20),
    Case(10, BENT),
    Case(10, MUCH, kind="censored"),
    Case(100, MUCH, 20, kind="censored"),
    Case(10, MUCH, kind="five rows"),
    Case(10, MUCH, kind="consortium"),
]


def true_risk(risk, shift=0.0, tilt=0.0, bend=0.0):
    z = logit(risk) + 1.5
    return expit(-1.6 + shift + (0.9 + tilt) * z + bend * (z**2 - 1))


def site(rng, case):
    size = int(case.median * np.exp(rng.normal(0, 0.8))) + 1
    patient = np.arange(size).repeat(5 if case.kind == "five rows" else 1)
    z = rng.normal(rng.normal(0, 0.2), 1.2, size)[patient] + rng.normal(0, 0.3, len(patient))
    risk = expit(z - 1.5)
    truth, chance = true_risk(risk, *rng.normal(0, case.spread)), rng.random(size)[patient]
    label, more = chance < truth, {}
    if case.kind == "censored":  # at a rate that differs between sites
        event = np.log1p(-chance) / np.log1p(-truth)
        end = rng.exponential(1 / rng.uniform(0.1, 0.9), size)
        label &= event < end
        more = {"follow_up": np.c_[np.minimum(event, end), event < end], "horizon": 1.0}
    return Sample(Outcome(), label[:, None] * 1.0, risk[:, None], patient, **more)


def curve(samples, case):
    if case.kind != "consortium":
        return curve_of_samples(samples, 0, LIMIT)
    sent = (SiteEvidence(counts_of(s, s), {}, {}, coarse_curves(s, 0, LIMIT), {}) for s in samples)
    sites = [EvaluatedSite(str(at), "external", True, one) for at, one in enumerate(sent)]
    return with_added(Validation(Outcome(), sites, None, 0)).pooled_curves.get("event")


def main(repeats=200):
    print(f"At risks of {RISKS}: the average's coverage, a new site's, its width, and the bias")
    for case in CASES:
        rng, found, failed = np.random.default_rng(0), [], 0
        for _ in range(repeats):
            if not (fit := curve([site(rng, case) for _ in range(case.sites)], case)):
                failed += 1
                continue
            lines = fit.observed, fit.lower, fit.upper, fit.prediction_lower, fit.prediction_upper
            mean, lower, upper, least, most = (np.interp(RISKS, fit.risk, one) for one in lines)
            new = true_risk(RISKS, *rng.normal(0, case.spread, (NEW_SITES, 3)).T[..., None])
            average, inside = true_risk(RISKS), ((least < new) & (new < most)).mean(0)
            each = (lower < average) & (average < upper), inside, most - least, mean - average
            found.append(np.where((fit.risk[0] < RISKS) & (fit.risk[-1] > RISKS), each, np.nan))
        print(case, *(100 * np.nanmean(found, 0)).round(1), f"no curve: {failed}", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
