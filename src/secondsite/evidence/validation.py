"""The evidence at every site of a validation, with what each site was to the model."""

from dataclasses import dataclass, field
from typing import Literal

from secondsite.evidence.outcome import Outcome
from secondsite.evidence.site import Comparison, SiteEvidence

Role = Literal["internal test", "external", "recalibrated here"]


@dataclass(frozen=True, eq=False)
class EvaluatedSite:
    name: str
    role: Role | None  # None where nobody said
    simulated: bool
    evidence: SiteEvidence

    @property
    def heading(self) -> str:
        notes = [note for note in ("simulated" * self.simulated, self.role) if note]
        return f"{self.name} ({', '.join(notes)})" if notes else self.name


@dataclass(frozen=True)
class Validation:
    outcome: Outcome
    sites: list[EvaluatedSite]
    threshold: float | None
    resamples: int
    comparisons: dict[str, Comparison] = field(default_factory=dict)  # by site
    compared: tuple[str, str] = ("", "")  # what the comparisons' first and second models are called
