"""Simulated sites whose true calibration is known, and a validation of them with no report."""

import numpy as np
from scipy.special import expit, ndtri

from secondsite.metrics.sample import Outcome, Sample
from secondsite.metrics.site import evaluate_site
from secondsite.metrics.validation import EvaluatedSite, Validation

SPREAD = 1.2  # of the logits of the risks


def true_risks(risks, shift, hazards):
    return (
        1 - (1 - risks) ** np.exp(shift) if hazards else expit(np.log(risks / (1 - risks)) + shift)
    )


def true_ratio(shift, base=-1.6, ends=(), **_):
    """Observed/expected at a site whose true calibration intercept is `shift`."""
    risks = expit(base + SPREAD * ndtri(np.arange(0.5, 1000) / 1000))
    return true_risks(risks, shift, bool(ends)).mean() / risks.mean()


def simulated_site(
    rng, patients, shift, base=-1.6, most_rows=1, ends=(), competing=False, delayed=False
):
    """A patient has up to `most_rows` equal rows. With `ends`, the horizon is 1, and follow-up is
    censored evenly up to one of those times. Most events then come early, as after a stroke."""
    risks, chance = expit(rng.normal(base, SPREAD, patients)), rng.random(patients)
    truth = true_risks(risks, shift, bool(ends))
    patient = np.arange(patients).repeat(rng.integers(1, most_rows + 1, patients))
    labels, more = chance < truth, {}
    if ends:
        time, ending = (np.log1p(-chance) / np.log1p(-truth)) ** 2, np.ones(patients)
        if competing:  # it comes only to those who would not have had the event by the horizon
            other = ~labels & (rng.random(patients) < 0.3)
            time, ending = np.where(other, rng.random(patients), time), ending + other
        end = rng.uniform(0, rng.choice(ends), patients)
        entry = rng.uniform(-0.5, 0.5, patients).clip(min=0) * delayed
        time, ending = np.minimum(time, end), ending * (time <= end)
        labels, patient = (time <= 1) & (ending == 1), patient[(time > entry)[patient]]
        more = {"follow_up": np.c_[time, ending, entry][patient], "horizon": 1.0}
    seed = int(rng.integers(2**32))
    return Sample(
        Outcome(), labels[patient, None] * 1.0, risks[patient, None], patient, seed=seed, **more
    )


def validation_of(samples, resamples=40):
    sites = [
        EvaluatedSite(f"h{at}", None, True, evaluate_site(sample, resamples, curves=False))
        for at, sample in enumerate(samples)
    ]
    return Validation(Outcome(), sites, None, resamples, limit=1)
