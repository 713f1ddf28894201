"""How well a patient's loss tells a model's training patients from its test patients.

membership.py [stroke] [sepsis]

This is the loss-threshold attack: whoever holds the model and a patient's record guesses that a low
loss means a training patient. Each line gives the attack's AUROC, where 0.5 is chance, among all
patients, among those with the event and among those without it. The outcome decides much of a
patient's loss, which is why those two are given. A stay's loss is the mean over its steps.
"""

import logging
import sys
from dataclasses import replace

import numpy as np
from common import physionet, read_site
from stroke import BASELINE, trial

from secondsite.learners.card import Card
from secondsite.learners.fit import fit, with_tests
from secondsite.learners.options import options_of
from secondsite.progress import hide_progress
from secondsite.sites.splits import TEST, TRAIN, uniform_hash

RESAMPLES, SMALL_SEEDS = 500, 5
TABLE_KINDS = ("regression", "trees", "twin")


def fitted(kind, site, card, seed):
    schedule = with_tests(options := options_of(kind, seed=seed), [site], seed)
    return fit(options, schedule, card, visits=schedule.scoring_visits())


def losses(model, data):
    """Return each patient's mean log loss over their rows, and whether they had the event."""
    data = data.trainable()
    labels, risks = data.label_matrix[:, 0], model.card.risks(model.logits(data))[:, 0]
    known = ~np.isnan(labels)
    patient = np.unique(data.keys()["patient"].to_numpy()[known], return_inverse=True)[1]
    loss = -np.log(np.where(labels == 1, risks, 1 - risks)[known].clip(1e-12))
    return np.bincount(patient, loss) / np.bincount(patient), np.bincount(
        patient, labels[known]
    ) > 0


def attack(member, loss, rng):
    """Return the attack's AUROC, and then its value in each resample of the patients."""
    rank, found = np.unique(-loss, return_inverse=True)[1], []
    for weights in [np.ones(len(loss)), *rng.poisson(size=(RESAMPLES, len(loss)))]:
        inside, outside = np.bincount(rank, weights * member), np.bincount(rank, weights * ~member)
        found.append(inside @ (outside.cumsum() - outside / 2) / inside.sum() / outside.sum())
    return found


def measure(name, kind, site, card, size=None, seeds=1):
    """Train on about `size` patients of the site, or on all, and attack the model.

    The patients who are not members are the whole site's test part. With several seeds, each draws
    its patients and its split afresh, and the interval covers both seeds and patients.
    """
    rng, found, counts = np.random.default_rng(0), [], []
    for seed in range(seeds):
        data, part = site.data, site.part_of_units(seed)
        chosen = uniform_hash(data.patients, seed, "size") < (size or len(data)) / len(data)
        model = fitted(kind, replace(site, data=data.select(chosen)), card, seed)
        inside, outside = (
            losses(model, data.select(units)) for units in (chosen & (part == TRAIN), part == TEST)
        )
        loss, event = np.concatenate([inside, outside], axis=1)
        member = np.arange(len(loss)) < len(inside[0])
        groups = event >= 0, event == 1, event == 0
        found.append([attack(member[rows], loss[rows], rng) for rows in groups])
        counts.append([member.sum(), event[member].sum(), (~member).sum()])
    each, figures = np.array(found), []
    for group in each.transpose(1, 0, 2):
        drawn = rng.integers(seeds, size=(seeds, RESAMPLES))
        low, high = np.quantile(group[drawn, 1 + np.arange(RESAMPLES)].mean(0), [0.025, 0.975])
        figures.append(f"{group[:, 0].mean():.3f} ({low:.3f} to {high:.3f})")
    patients = "{:,.0f} training patients, {:,.0f} with the event, {:,.0f} test patients"
    print(name, kind, patients.format(*np.mean(counts, 0)), *figures, sep=" | ", flush=True)


def tables(name, site, small):
    card = Card(0, target=site.data.target)
    for kind in TABLE_KINDS:
        measure(name, kind, site, card)
        measure(name, kind, site, card, small, SMALL_SEEDS)


def stroke():
    tables("IST", read_site(trial("COUNTRY", *BASELINE).drop("site")), 300)


def sepsis():
    tables("PhysioNet 2019 A", read_site(physionet("A.zip")), 1000)


if __name__ == "__main__":
    logging.getLogger("secondsite").setLevel(logging.ERROR)
    with hide_progress():
        parts = {part.__name__: part for part in (stroke, sepsis)}
        for name in sys.argv[1:] or parts:
            parts[name]()
