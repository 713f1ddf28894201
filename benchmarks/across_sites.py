"""Results across sites: the prediction interval's coverage, the bias of the average site, and how
often a calibrated site is named.

across_sites.py [large] [little] [follow-up] [small] [hidden] [named]

All the data is simulated. `large`, `little` and `follow-up` draw 400 meta-analyses from a pool of
2,000 sites with 100 to 2,000 patients each, and test each interval on 400 new sites. They do so for
the paired differences from a second model too. A coverage is uncertain by about one point.
`follow-up` censors up to a third of the patients. SPREADS says how much the sites differ.
`small` takes the sizes of the stroke trial's hospitals, and `hidden` has counts under the limit.
`named` makes 300 validations of 12 sites whose risks are right, with 20 to 1,000 patients each.
"""

import logging
import sys
from dataclasses import replace

import numpy as np
import polars as pl
from common import real_data
from scipy import stats
from scipy.special import expit
from site_samples import simulated_site, true_ratio, validation_of

from secondsite.metrics.comparison import Comparison
from secondsite.metrics.measures import measure
from secondsite.metrics.meta_analysis import (
    AS_IT_IS,
    DIFFERENCE_SCALES,
    LOG,
    SCALES,
    meta_analysis,
    on_scale,
)
from secondsite.metrics.sample import Outcome, Sample
from secondsite.metrics.site import evaluate_site
from secondsite.metrics.validation import EvaluatedSite, Validation
from secondsite.report.across import outliers

THRESHOLD, RESAMPLES = 0.2, 200
SITES, NEW_SITES, ANALYSES = 2000, 400, 400
# The SDs between sites of the true intercept, the true slope and the logarithm of the case mix.
SPREADS = {"large": (0.4, 0.15, 0.15), "small": (0.1, 0.04, 0.04)}


def usual_width(estimates, scale):
    """The width of μ ± t(k − 2) · √(τ² + 1/Σw), which takes τ as known, on the pooling scale."""
    variances = on_scale(estimates, scale)[1]
    variances, tau = variances[np.isfinite(variances)], meta_analysis(estimates, scale).tau
    if tau is None:
        return np.nan
    error = 1 / (1 / (variances + tau**2)).sum()
    return 2 * stats.t.ppf(0.975, len(variances) - 2) * np.sqrt(tau**2 + error)


def judged(pooled, truths, estimates, scale):
    """The share of the truths that the interval holds, and its width against the usual one."""
    if pooled.value is None:
        return np.nan, np.nan, np.nan
    low, high = ends = np.array([pooled.prediction_lower, pooled.prediction_upper])
    width = np.ptp(scale.forward(ends))
    return np.mean((low <= truths) & (truths <= high)), width, usual_width(estimates, scale)


def show(name, found):
    """Print each measure's coverage, and the ratio of the median widths."""
    cells = (
        f"{key} {np.nanmean(covered):.1%} {np.nanmedian(width) / np.nanmedian(usual):.2f}×"
        for key, rows in found.items()
        for covered, width, usual in [np.transpose(rows)]
    )
    print(f"{name}:", "; ".join(cells), flush=True)


def two_models(rng, patients, spread, censored):
    """A site's sample for the model, and for another that knows a share of what that one does."""
    shift, tilt, mix = rng.normal(0, spread)
    z = rng.normal(0, 1.3 * np.exp(mix), patients)
    noise = rng.normal(0, 0.8 * np.exp(rng.normal(0, spread[2])), patients)
    truth, more = expit(-1.5 + shift + (1 + tilt) * z), {}
    label = rng.random(patients) < truth
    if censored:
        time, end = rng.exponential(-1 / np.log1p(-truth)), rng.uniform(0, 3, patients)
        label = time <= np.minimum(end, 1)
        more = {"follow_up": np.c_[np.minimum(time, end), time <= end], "horizon": 1.0}
    more |= {"threshold": THRESHOLD, "seed": int(rng.integers(2**32))}
    first = Sample(Outcome(), label[:, None] * 1.0, z[:, None], np.arange(patients), **more)
    each = expit(z - 1.5)[:, None], expit(0.7 * (z + noise) - 1.4)[:, None]
    return [replace(first, risks=risks, alarms=risks >= THRESHOLD) for risks in each]


def coverage(names, censored=False):
    """Draw each analysis from a pool of sites. A new site's truth comes from 100,000 patients,
    or from 30,000 with follow-up."""
    keys = [key for key in SCALES if censored or not key.endswith("_c")]
    paired = [] if censored else list(DIFFERENCE_SCALES)
    for name in names:
        rng, spread, pool, truths = np.random.default_rng(0), SPREADS[name], [], []
        for at, size in enumerate(np.exp(rng.uniform(np.log(100), np.log(2000), SITES))):
            sample, other = two_models(rng, int(size), spread, censored)
            own = evaluate_site(sample, RESAMPLES, curves=False)
            theirs = measure(other, len(own.draws["auroc"].values) - 1) if paired else {}
            gaps = {key: (own.draws[key] - theirs[key]).estimate() for key in paired}
            pool.append(
                EvaluatedSite(str(at), None, True, own, {"other": Comparison({}, {}, gaps)})
            )
        for _ in range(NEW_SITES):
            sample, other = two_models(rng, 30_000 if censored else 100_000, spread, censored)
            own, theirs = measure(sample, 0), measure(other, 0) if paired else {}
            gaps = {f"Δ{key}": own[key] - theirs[key] for key in paired}
            truths.append({key: draws.values[0] for key, draws in (own | gaps).items()})
        truths = pl.DataFrame(truths)
        for count in (3, 10, 30):
            found = {}
            for _ in range(ANALYSES):
                sites = [pool[at] for at in rng.choice(SITES, count, replace=False)]
                run = Validation(Outcome(), sites, THRESHOLD, RESAMPLES, compared=("", "other"))
                for key in keys:
                    each = [site.evidence.measures[key] for site in run.eligible()]
                    row = judged(run.across[key], truths[key].to_numpy(), each, SCALES[key])
                    found.setdefault(key, []).append(row)
                for key in paired:
                    each = [site.comparisons["other"].difference[key] for site in run.eligible()]
                    pooled, true = run.differences_across["other"][key], truths[f"Δ{key}"]
                    row = judged(pooled, true.to_numpy(), each, AS_IT_IS)
                    found.setdefault(f"Δ{key}", []).append(row)
            show(f"{name}, {count}", found)


def small():
    """The average site's observed/expected, at sites of the sizes of the stroke trial's."""
    rows = pl.read_csv(real_data("cohorts/ist.csv.gz"), encoding="utf8-lossy", infer_schema=False)
    sizes, rng = np.sort(rows["HOSPNUM"].value_counts()["count"]), np.random.default_rng(0)
    print("truth; all sites, with its standard error; sites with ten events; intercept")
    for name, (mean, tau, options) in {
        "calibrated everywhere": (0, 0, {}),
        "sites differ": (0, 0.4, {}),
        "risks too high, and sites differ much": (-0.5, 0.7, {}),
        "a rare event": (0, 0.4, {"base": -3.5}),
        "a common event": (0, 0.4, {"base": 1.5}),
        "several rows for each patient": (0, 0.4, {"most_rows": 10}),
        "follow-up that ends early": (0, 0.4, {"ends": (0.3, 1.2, 3)}),
    }.items():
        shifts = stats.norm.ppf(np.arange(0.5, 200) / 200) * tau + mean
        truths, found = np.array([true_ratio(shift, **options) for shift in shifts]), []
        for _ in range(10):
            run = validation_of(
                simulated_site(rng, size, rng.normal(mean, tau), **options) for size in sizes
            )
            ratio = run.across["observed_expected"]
            each = [site.evidence.measures["observed_expected"] for site in run.eligible()]
            large = meta_analysis(each, LOG).value or np.nan
            found.append([ratio.value, large, run.across["intercept"].value - mean])
        ratio, large, bias = np.nanmean(found, 0)
        error = stats.sem(np.array(found)[:, 0])
        print(
            f"{name}: {stats.gmean(truths):.3f}; {ratio:.3f} ± {error:.3f}; {large:.3f}; "
            f"off by {bias:.3f}",
            flush=True,
        )


def hidden():
    """The same at five sites with a rare event, where one or two small counts are hidden."""
    options, rng = {"base": -4.5}, np.random.default_rng(0)
    truths = np.array([true_ratio(shift, **options) for shift in rng.normal(0, 0.5, 4000)])
    found = {1: [], 11: []}
    for _ in range(400):
        shifts = rng.normal(0, 0.5, 5)
        run = validation_of(simulated_site(rng, 1000, shift, **options) for shift in shifts)
        for limit, each in found.items():
            ratio = replace(run, limit=limit).across["observed_expected"]
            inside = (ratio.prediction_lower <= truths) & (truths <= ratio.prediction_upper)
            each.append([np.log(ratio.value), inside.mean()])
    print(f"truth {stats.gmean(truths):.3f}")
    for limit, each in found.items():
        (mean, covered), errors = np.mean(each, 0), stats.sem(each)
        print(f"limit {limit}: {np.exp(mean):.3f}; covers {covered:.1%}; SEs {errors.round(3)}")


def named():
    """How often a report names a site, although the risks are right at every site."""
    rng = np.random.default_rng(0)
    print("by either measure; by observed/expected; by the slope")
    for name, options in {
        "one row for each patient": {},
        "a rare event": {"base": -3.5},
        "several rows for each patient": {"most_rows": 10},
        "follow-up that ends early": {"ends": (0.3, 1.2, 3)},
        "and a competing event": {"ends": (0.3, 1.2, 3), "competing": True},
        "and delayed entry": {"ends": (0.3, 1.2, 3), "delayed": True},
    }.items():
        found = []
        for _ in range(300):
            sizes = np.exp(rng.uniform(np.log(20), np.log(1000), 12)).astype(int)
            run = validation_of((simulated_site(rng, n, 0, **options) for n in sizes), RESAMPLES)
            text = " ".join(outliers(run))
            found.append([bool(text), "expected" in text, "slope" in text])
        print(name, *(f"{share:.1%}" for share in np.mean(found, 0)), flush=True)


logging.getLogger("secondsite").setLevel(logging.ERROR)
PARTS = {
    "large": lambda: coverage(["large"]),
    "little": lambda: coverage(["small"]),
    "follow-up": lambda: coverage(["large"], censored=True),
    "small": small,
    "hidden": hidden,
    "named": named,
}
for part in sys.argv[1:] or PARTS:
    PARTS[part]()
