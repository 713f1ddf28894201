"""The results of a validation at every site."""

from dataclasses import dataclass, field, replace
from typing import Literal

from secondsite.evidence.outcome import Outcome
from secondsite.evidence.site import Comparison, SiteEvidence

Role = Literal["internal test", "external", "recalibrated here"]


@dataclass(frozen=True, eq=False)
class EvaluatedSite:
    """One site's results, with its role in the model's development."""

    name: str
    role: Role | None  # None if it is not known
    simulated: bool
    evidence: SiteEvidence

    @property
    def heading(self) -> str:
        notes = ["simulated"] if self.simulated else []
        if self.role:
            notes.append(self.role)
        return f"{self.name} ({', '.join(notes)})" if notes else self.name


@dataclass(frozen=True)
class Validation:
    """All results of a validation, from which the report is written."""

    outcome: Outcome
    sites: list[EvaluatedSite]
    threshold: float | None
    resamples: int
    comparisons: dict[str, Comparison] = field(default_factory=dict)  # by site
    compared: tuple[str, str] = ("", "")  # the names of the first and the second model
    together: "Validation | None" = None  # of many internal tests, taken as one site

    @property
    def shown(self) -> "Validation":
        """The results that a report shows, with many internal tests as one."""
        if self.together is None:
            return self
        others = [site for site in self.sites if site.role != "internal test"]
        comparisons = self.comparisons | self.together.comparisons
        sites = [*self.together.sites, *others]
        return replace(self, sites=sites, comparisons=comparisons, together=None)
