"""Simulate hospitals whose truth is known. Nothing here describes a real patient.

A hidden severity drives the vital signs, the laboratory results and the outcome. Two treatments
lower it. Patients whose vital signs look worse are treated more often, so a naive comparison finds
the treatments harmful. All random numbers are drawn first, as `Noise`, so that the same patients
can be simulated again under other treatments.
"""

from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from secondsite.sites.site import SIMULATED_ID

HOURS = 72  # the longest stay
PERSISTENCE = 0.92  # the share of severity's distance from its long-run level left after an hour
SEVERITY_SD = 0.3  # the standard deviation of severity's random change in an hour
EFFECTS = {"antibiotic": -0.15, "fluids": -0.08}  # what a dose adds to the next hour's severity
FLUIDS_ON_MAP = 4.0  # mmHg, in the next hour
ONSET_SEVERITY = 2.0  # the event occurs in the first hour that severity exceeds this
# As in PhysioNet 2019, the label turns 1 before the onset, and the record ends soon after it.
WARNING_HOURS, HOURS_AFTER_ONSET = 6, 3


@dataclass(frozen=True)
class SimulatedVariable:
    """How one vital sign or laboratory test depends on severity, and how much it varies."""

    unit: str
    normal: float
    per_severity: float
    between_patients: float  # a standard deviation, as is the next
    between_hours: float
    decimals: int
    lab: bool = False


VARIABLES = {
    "HR": SimulatedVariable("/min", 82, 9, 7, 4, 0),
    "MAP": SimulatedVariable("mmHg", 82, -6, 6, 4, 0),
    "Resp": SimulatedVariable("/min", 18, 2.5, 2, 2, 0),
    "Temp": SimulatedVariable("C", 37, 0.4, 0.25, 0.2, 1),
    "O2Sat": SimulatedVariable("percent", 95, -1.2, 1, 1, 0),
    "Lactate": SimulatedVariable("mmol/L", 2.4, 0.6, 0.25, 0.2, 1, lab=True),
    "WBC": SimulatedVariable("10^9/L", 10, 2, 1.5, 0.8, 1, lab=True),
    "Creatinine": SimulatedVariable("mg/dL", 1.3, 0.2, 0.2, 0.08, 2, lab=True),
}
_NORMAL, _PER_SEVERITY, _BETWEEN_PATIENTS, _BETWEEN_HOURS = np.array(
    [(m.normal, m.per_severity, m.between_patients, m.between_hours) for m in VARIABLES.values()]
).T
_LAB = np.array([measure.lab for measure in VARIABLES.values()])


@dataclass(frozen=True)
class Hospital:
    """A simulated hospital's patients, devices and habits of testing and treating."""

    name: str
    age: float = 62.0  # the case mix: mean age, and the mean level of severity at age 62
    severity: float = 0.7
    lab_rate: float = 0.08  # the chance of a lab in an hour, at severity 0
    treatment_rate: float = 0.12  # the chance of each treatment in an hour, at severity 0
    offsets: dict[str, float] = field(default_factory=dict)  # what its devices add
    confounding: float = 0.0  # 0 treats by the vital signs, and 1 by the hidden severity

    def shifted(self, times: float) -> "Hospital":
        """Return a hospital that differs from the default one `times` as much as this one does."""
        usual = Hospital(self.name)
        return replace(
            self,
            age=usual.age + times * (self.age - usual.age),
            severity=usual.severity + times * (self.severity - usual.severity),
            lab_rate=usual.lab_rate * (self.lab_rate / usual.lab_rate) ** times,
            treatment_rate=usual.treatment_rate
            * (self.treatment_rate / usual.treatment_rate) ** times,
            offsets={name: times * offset for name, offset in self.offsets.items()},
        )


HOSPITALS = (
    Hospital("north"),
    Hospital("south", 68, 0.9, 0.12, 0.16, {"HR": 3, "Temp": -0.2}),
    Hospital("east", 57, 0.6, 0.04, 0.10, {"MAP": -4, "Resp": 1.5, "Temp": 0.2}),
)


@dataclass(frozen=True)
class Noise:
    """All the random draws for S stays of H hours, with M measures and A treatments."""

    age: np.ndarray  # (S,) standard normal, as are the next five
    level: np.ndarray  # (S,)
    start: np.ndarray  # (S,)
    shocks: np.ndarray  # (S, H)
    baselines: np.ndarray  # (S, 1, M)
    errors: np.ndarray  # (S, H, M)
    measuring: np.ndarray  # (S, H, M) uniform, as is the next
    treating: np.ndarray  # (S, H, A)
    discharge: np.ndarray  # (S,) hours

    @classmethod
    def draw(cls, stays: int, rng: np.random.Generator) -> "Noise":
        measures = (stays, HOURS, len(VARIABLES))
        return cls(
            age=rng.normal(size=stays),
            level=rng.normal(size=stays),
            start=rng.normal(size=stays),
            shocks=rng.normal(size=(stays, HOURS)),
            baselines=rng.normal(size=(stays, 1, len(VARIABLES))),
            errors=rng.normal(size=measures),
            measuring=rng.random(measures),
            treating=rng.random((stays, HOURS, len(EFFECTS))),
            discharge=rng.integers(12, HOURS + 1, stays),
        )


@dataclass(frozen=True)
class SimulatedStays:
    """All that happened, including the hours after a record ends and values nobody measured."""

    age: np.ndarray  # (S,)
    severity: np.ndarray  # (S, H)
    treatments: np.ndarray  # (S, H, A) 0 or 1
    values: np.ndarray  # (S, H, M)
    measured: np.ndarray  # (S, H, M)
    onset: np.ndarray  # (S,) the index of the event's hour; infinite with no event in the stay
    lengths: np.ndarray  # (S,)

    def records(self, site: str, first: int = 1) -> pl.DataFrame:
        """Return a table with a row for each stay and hour. The ids count from `first`."""
        stay, hour = np.nonzero(np.arange(HOURS) < self.lengths[:, None])
        seen = np.where(self.measured, self.values, np.nan)[stay, hour]
        columns = {
            "id": f"{SIMULATED_ID}{site}-" + pl.Series(stay + first).cast(pl.String).str.zfill(6),
            "time": hour + 1,
            "label": (hour >= self.onset[stay] - WARNING_HOURS).astype(np.int8),
            "Age": self.age[stay],
            **{name: seen[:, i].round(m.decimals) for i, (name, m) in enumerate(VARIABLES.items())},
            **{name: self.treatments[stay, hour, i] for i, name in enumerate(EFFECTS)},
        }
        return pl.DataFrame(columns, nan_to_null=True)


def run_cohort(hospital: Hospital, noise: Noise, plan: np.ndarray | None = None) -> SimulatedStays:
    """Simulate the stays under usual care, or under a `plan` (S, H, A) wherever that is not NaN."""
    age = np.clip(hospital.age + 14 * noise.age, 18, 99).round()
    level = hospital.severity + 0.02 * (age - 62) + 0.9 * noise.level  # where it drifts, untreated
    severity = np.empty(noise.shocks.shape)
    treatments = np.zeros(noise.treating.shape, np.int8)
    values, measured = np.empty(noise.errors.shape), np.empty(noise.errors.shape, bool)
    now, effects = 0.3 * level + 0.5 * noise.start, np.array(list(EFFECTS.values()))
    signs, given = np.zeros(noise.baselines[:, 0].shape), treatments[:, 0] > 0
    for hour in range(HOURS):
        severity[:, hour] = now
        values[:, hour], measured[:, hour] = _measure(hospital, noise, hour, now, given)
        signs = np.where(measured[:, hour], (values[:, hour] - _NORMAL) / _PER_SEVERITY, signs)
        apparent = hospital.confounding * now + (1 - hospital.confounding) * signs[:, ~_LAB].mean(1)
        given = noise.treating[:, hour] < _chance(hospital.treatment_rate, apparent)[:, None]
        if plan is not None:
            given = np.where(np.isnan(plan[:, hour]), given, plan[:, hour])
        treatments[:, hour] = given
        now = level + PERSISTENCE * (now - level) + treatments[:, hour] @ effects
        now = now + SEVERITY_SD * noise.shocks[:, hour]

    over = (severity > ONSET_SEVERITY) & (np.arange(HOURS) < noise.discharge[:, None])
    onset = np.where(over.any(1), over.argmax(1), np.inf)
    ends = np.where(over.any(1), np.minimum(onset + HOURS_AFTER_ONSET + 1, HOURS), noise.discharge)
    return SimulatedStays(age, severity, treatments, values, measured, onset, ends.astype(np.int64))


def _chance(rate: float, severity: np.ndarray) -> np.ndarray:
    """Return a probability that is `rate` at severity 0, and whose log-odds rise with severity."""
    from scipy.special import expit  # slow to import

    return expit(np.log(rate / (1 - rate)) + severity)


def _measure(
    hospital: Hospital, noise: Noise, hour: int, severity: np.ndarray, given: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return one hour's (S, M) values and which are measured. `given` has the last hour's doses."""
    values = np.maximum(
        _NORMAL
        + [hospital.offsets.get(name, 0.0) for name in VARIABLES]
        + _PER_SEVERITY * severity[:, None]
        + _BETWEEN_PATIENTS * noise.baselines[:, 0]
        + _BETWEEN_HOURS * noise.errors[:, hour],
        0.1 * _NORMAL,
    )
    values[:, list(VARIABLES).index("MAP")] += (
        FLUIDS_ON_MAP * given[:, list(EFFECTS).index("fluids")]
    )
    saturation = values[:, list(VARIABLES).index("O2Sat")]
    np.minimum(saturation, 100, out=saturation)
    chance = np.where(_LAB, _chance(hospital.lab_rate, 0.6 * severity)[:, None], 0.9)
    return values, noise.measuring[:, hour] < chance
