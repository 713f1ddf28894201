"""Count the patients, rows and events that were scored at a site."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from secondsite.disclosure import WITHHELD, Count
from secondsite.metrics import special
from secondsite.metrics.bootstrap import LEVEL
from secondsite.metrics.calibration import clipped
from secondsite.metrics.censoring import CENSORED, COMPETING, EVENT
from secondsite.metrics.sample import Sample
from secondsite.metrics.small_samples import FEWEST_EVENTS


@dataclass(frozen=True)
class Counts:
    """Counts of what was scored at a site, and of the rows that lacked a label or a risk.

    Each list has an entry for each outcome.
    """

    patients: int
    stays: int | None
    rows: int
    patients_with_event: list[int]
    patients_without_event: list[int]  # patients with at least one row without the event
    rows_with_event: list[int]
    expected_rows: list[float]  # with the event, by the sum of the risks; 0 for a score
    missing_label: int
    missing_risk: int
    clipped: int  # risks so near 0 or 1 that logits and log loss use a clipped value
    patients_without_label: int  # those who are not among `patients`, since no row has a label
    patients_without_risk: int  # and those with labels, but with no risk in a labelled row
    # With follow-up: the rows lost before the horizon and those with a competing event by then,
    # and the time, in horizons, for which all rows were followed and could have been.
    censored: int | None = None
    competing: int | None = None
    time_followed: float | None = None
    time_possible: float | None = None
    # What is published in the place of each hidden count, by its name and any outcome's number. The
    # field then says only whether there are enough: it is 1 if not, and else at most the limit.
    hidden: dict[str, str] = field(default_factory=dict)

    def shown(self, name: str, outcome: int | None = None) -> Count:
        """Return a count as it is published."""
        if outcome is None:
            return self.hidden.get(name, getattr(self, name))
        return self.hidden.get(f"{name} {outcome}", getattr(self, name)[outcome])

    def hides(self, name: str, outcome: int | None = None) -> bool:
        return isinstance(self.shown(name, outcome), str)

    @property
    def hides_events(self) -> bool:
        """Whether the number of patients with any of the outcomes is hidden."""
        return any(name.startswith("patients_with_event") for name in self.hidden)

    @property
    def followed(self) -> int:
        """The rows that were followed to the horizon, and had no event of any kind."""
        return self.rows - self.rows_with_event[0] - (self.competing or 0) - (self.censored or 0)

    def as_json(self) -> dict[str, object]:
        return {
            name: [self.shown(name, k) for k in range(len(value))]
            if isinstance(value, list)
            else self.shown(name)
            for name, value in vars(self).items()
            if name != "hidden"
        }

    @property
    def occurring(self) -> tuple[bool, ...]:
        """Return whether each outcome has rows both with and without it."""
        pairs = zip(self.patients_with_event, self.patients_without_event, strict=True)
        return tuple(map(all, pairs))

    def rarer(self, outcome: int) -> int:
        """Count the patients with this outcome or those without it, whichever are fewer."""
        return min(self.patients_with_event[outcome], self.patients_without_event[outcome])

    def shortfall(self, outcome: int, tests: int = 1) -> int:
        """Say whether an outcome is rare although the risks made it common, beyond chance.

        The result is −1 if the risks are then too high, 1 if they are too low, and otherwise 0. The
        exact Poisson test is corrected for the number of `tests`, and needs a row per patient.
        """
        events, others = self.patients_with_event[outcome], self.patients_without_event[outcome]
        expected = self.expected_rows[outcome]
        if self.rows > self.patients or self.censored or not expected or self.has_enough(outcome):
            return 0
        side, wanted = (-1, expected) if events < others else (1, events + others - expected)
        most = special.gammaincinv(min(events, others) + 1, 1 - (1 - LEVEL) / 2 / tests)
        return side if wanted > max(most, FEWEST_EVENTS) else 0

    def has_enough(self, outcome: int | None = None) -> bool:
        """Return whether an outcome, or any of them, has enough events for a verdict."""
        chosen = range(len(self.patients_with_event)) if outcome is None else [outcome]
        return any(self.rarer(k) >= FEWEST_EVENTS for k in chosen)


def patients_with_event(sample: Sample) -> list[int]:
    """Count the patients with the event, for each outcome."""
    events = (sample.labels == 1) & sample.usable
    return [len(np.unique(sample.patient[rows])) for rows in events.T]


def counts_of(given: Sample, sample: Sample) -> Counts:
    extreme = (clipped(sample.risks) != sample.risks) & sample.usable
    risks = sample.risks if sample.imputed is None else sample.imputed.mean(1)
    labelled = given.patient[~np.isnan(given.labels).all(1)]
    every, labelled, scored = (len(np.unique(p)) for p in (given.patient, labelled, sample.patient))
    counts = Counts(
        patients=scored,
        stays=None if sample.stay is None else len(np.unique(sample.stay)),
        rows=len(sample.patient),
        patients_with_event=patients_with_event(sample),
        patients_without_event=patients_with_event(replace(sample, labels=1 - sample.labels)),
        rows_with_event=((sample.labels == 1) & sample.usable).sum(0).tolist(),
        expected_rows=np.sum(risks, 0, where=sample.usable & (not sample.is_score)).tolist(),
        missing_label=int(np.isnan(given.labels).any(1).sum()),
        missing_risk=int(np.isnan(given.risks).any(1).sum()),
        clipped=0 if sample.is_score else int(extreme.any(1).sum()),
        patients_without_label=every - labelled,
        patients_without_risk=labelled - scored,
    )
    if sample.follow_up is None:
        return counts
    follow_up = sample.followed()
    lost, time = follow_up.status == CENSORED, follow_up.time / follow_up.horizon
    entry = follow_up.entry / follow_up.horizon
    return replace(
        counts,
        patients_without_event=[len(np.unique(sample.patient[follow_up.status > EVENT]))],
        censored=int(lost.sum()),
        competing=int((follow_up.status == COMPETING).sum()),
        time_followed=round(float((time - entry).sum()), 1),
        time_possible=round(float((np.where(lost, 1, time) - entry).sum()), 1),
    )


def total_counts(each: Sequence[Counts]) -> Counts:
    """Add up the counts. A total is withheld if any of its terms is hidden."""
    columns = {name: [vars(counts)[name] for counts in each] for name in vars(each[0])}
    hidden = {name: WITHHELD for names in columns.pop("hidden") for name in names}
    totals = {name: None if None in n else np.sum(n, 0).tolist() for name, n in columns.items()}
    return Counts(**totals, hidden=hidden)  # type: ignore[arg-type]
