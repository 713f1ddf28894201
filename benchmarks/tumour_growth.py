"""Simulated lung tumours under chemotherapy and radiotherapy (Geng et al. 2017; Bica et al. 2020).

Written from the published formulas. The test sets follow Melnychuk et al., arXiv 2204.07258.
"""

from dataclasses import dataclass

import numpy as np
import polars as pl
from scipy.special import expit
from scipy.stats import truncnorm

DAYS, WINDOW, SLID = 60, 15, 5
GRAY, CHEMO_DOSE, CELLS = 2.0, 5.0, 5.8e8
# weight, then the mean and SD of the log diameter, and the largest diameter
STAGES = np.array(
    [
        (1432, 1.72, 4.70, 5),
        (128, 1.96, 1.63, 13),
        (1306, 1.91, 9.40, 13),
        (7248, 2.76, 6.87, 13),
        (12840, 3.86, 8.82, 13),
    ]
)


def sphere(diameter):
    return np.pi / 6 * diameter**3


DEATH, CAPACITY = sphere(13), sphere(30)


@dataclass(frozen=True)
class Patients:
    kind: np.ndarray  # (N,) 0, 1 or 2, as are the next four
    start: np.ndarray
    alpha: np.ndarray
    rho: np.ndarray
    beta_c: np.ndarray
    noise: np.ndarray  # (N, days)

    @classmethod
    def draw(cls, count, rng):
        _, mean, sd, largest = STAGES[rng.choice(5, count, p=STAGES[:, 0] / STAGES[:, 0].sum())].T
        ends = (np.log(0.3) - mean) / sd, (np.log(largest) - mean) / sd
        start = sphere(np.exp(truncnorm.rvs(*ends, mean, sd, random_state=rng)))
        sds = np.array([0.168, 7.23e-3])
        covariance = np.outer(sds, sds) * [[1, 0.87], [0.87, 1]]
        drawn = rng.multivariate_normal([0.0398, 7e-5], covariance, 4 * count + 100)
        alpha, rho = drawn[(drawn > 0).all(1)][:count].T
        kind = rng.integers(3, size=count)
        beta_c = rng.normal(0.028, 0.0007, count) + 0.0028 * (kind == 2)
        noise = rng.normal(0, 0.01, (count, DAYS + SLID))
        return cls(kind, start, alpha + 0.00398 * (kind == 0), rho, beta_c, noise)

    def grow(self, who, day, volume, drug, given):
        """The next day's volume and drug level, after `given` (·, 2): chemo, radiotherapy."""
        drug, dose, alpha = (
            drug / 2 + CHEMO_DOSE * given[..., 0],
            GRAY * given[..., 1],
            self.alpha[who],
        )
        with np.errstate(invalid="ignore"):
            growth = self.rho[who] * np.log(CAPACITY / (volume + 1e-30))
        killed = self.beta_c[who] * drug + alpha * dose + alpha / 10 * dose**2
        return volume * (1 + growth - killed + self.noise[who, day]), drug


@dataclass(frozen=True)
class Courses:
    patients: Patients
    volume: np.ndarray  # (N, DAYS)
    drug: np.ndarray  # (N, DAYS) left from the days before
    given: np.ndarray  # (N, DAYS, 2)
    last: np.ndarray  # (N,) the day of death, recovery or the end

    @property
    def recorded(self):
        return np.arange(DAYS) <= self.last[:, None]

    def table(self):
        who, day = np.nonzero(self.recorded)
        volume, given = self.volume[who, day], self.given[who, day]
        columns = {"id": who, "time": day, "label": (volume >= DEATH).astype(int), "volume": volume}
        columns |= {f"type{kind}": (self.patients.kind[who] == kind) * 1 for kind in range(3)}
        return pl.DataFrame(columns | {"chemotherapy": given[:, 0], "radiotherapy": given[:, 1]})


def treat(count, gamma, rng, *, blind=False):
    """`blind` doctors take every tumour as tiny, much as in the published code's test sets."""
    patients, everyone = Patients.draw(count, rng), np.arange(count)
    volume, drug, given = (
        np.zeros((count, DAYS)),
        np.zeros((count, DAYS)),
        np.zeros((count, DAYS, 2)),
    )
    volume[:, 0], last = patients.start, np.full(count, DAYS - 1)
    for day in range(DAYS - 1):
        recent = np.cbrt(volume[:, max(day + 1 - WINDOW, 0) : day + 1] * 6 / np.pi).mean(1)
        chance = expit(gamma / 13 * ((np.zeros_like(recent) if blind else recent) - 6.5))
        given[:, day] = rng.random((count, 2)) < chance[:, None]
        grown, drug[:, day + 1] = patients.grow(
            everyone, day, volume[:, day], drug[:, day], given[:, day]
        )
        cured = rng.random(count) < np.exp(-CELLS * grown.clip(0))
        volume[:, day + 1] = grown.clip(0, DEATH) * ~cured
        last = np.where(cured | (grown >= DEATH), np.minimum(last, day + 1), last)
    return Courses(patients, volume, drug, given, last)


def questions(courses, steps):
    """Each plan (steps, O, 2) from every day but a course's last, with the true final volumes.

    One step tries all four choices. Six keep the day's own choice, and slide one treatment over
    the five days after it. There a volume may pass that of death, and is NaN after a negative one.
    """
    who, day = np.nonzero(np.arange(DAYS) < courses.last[:, None])
    choices = (
        np.eye(2 * SLID).reshape(-1, SLID, 2) if steps > 1 else [[0, 0], [0, 1], [1, 0], [1, 1]]
    )
    for choice in choices:
        plan = np.repeat(np.reshape(choice, (-1, 1, 2)), len(who), axis=1).astype(float)
        if steps > 1:
            plan = np.concatenate([courses.given[who, day][None], plan])
        volume, drug = courses.volume[who, day], courses.drug[who, day]
        for ahead, given in enumerate(plan):
            volume, drug = courses.patients.grow(who, day + ahead, volume, drug, given)
            if steps > 1 and not ahead:
                volume = volume.clip(0, DEATH)
        yield plan, volume
