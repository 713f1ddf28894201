"""What a model predicts, and one site's predictions of it as arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from secondsite.metrics.censoring import FollowUp
from secondsite.metrics.stays import Unit

Task = Literal["binary", "classes", "labels"]


@dataclass(frozen=True)
class Outcome:
    """The kind of outcome and its names.

    Labels and risks are (N, K) arrays with a column for each name, and a binary outcome has one
    name.
    """

    task: Task = "binary"
    names: tuple[str, ...] = ("event",)


@dataclass(frozen=True)
class Grouping:
    """Rows sorted into named subgroups."""

    names: tuple[str, ...]
    of_row: np.ndarray  # (N,) an index into the names


@dataclass(frozen=True)
class Sample:
    """One site's labels and risks for N rows and K outcomes.

    The rows of stays are in order of stay and time.
    """

    outcome: Outcome
    labels: np.ndarray  # (N, K) 0, 1, or NaN where unknown
    risks: np.ndarray  # (N, K) NaN where missing
    patient: np.ndarray  # (N,) whole numbers
    alarms: np.ndarray | None = None  # (N, K) bool, by a rule that was fixed beforehand
    threshold: float | None = None  # the threshold of that rule, if it is known
    stay: np.ndarray | None = None  # (N,) whole numbers
    hour: np.ndarray | None = None  # (N,) the hour of the stay
    groups: dict[str, Grouping] = field(default_factory=dict)
    seed: int = 0  # the seed of the bootstrap resamples
    is_score: bool = False  # `risks` holds the points of a score, which only orders the rows
    year: np.ndarray | None = None  # (N,) since the first visit, if the rows are visits
    # (N, 2) how long each row was followed and how that ended, if some may have been censored
    # before the `horizon`. Those have the label 0. A third column has any delayed entry.
    follow_up: np.ndarray | None = None
    horizon: float | None = None
    drawn_from: int | None = None  # how many patients are resampled, if some of them have no row
    imputed: np.ndarray | None = None  # (N, M, K) the risks in M imputations, which are measured

    @classmethod
    def joined(cls, parts: Sequence["Sample"]) -> "Sample":
        """Join the samples that one table of predictions gives. Their patients stay distinct."""
        first, numbered = parts[0], [np.unique(part.patient, return_inverse=True) for part in parts]
        starts = np.cumsum([0, *(len(distinct) for distinct, _ in numbered)])
        arrays: dict[str, Any] = {
            name: np.concatenate([vars(part)[name] for part in parts])
            for name, array in vars(first).items()
            if isinstance(array, np.ndarray)
        }
        arrays["patient"] = np.concatenate([n + starts[at] for at, (_, n) in enumerate(numbered)])
        groups = {
            name: replace(one, of_row=np.concatenate([p.groups[name].of_row for p in parts]))
            for name, one in first.groups.items()
        }
        return replace(first, groups=groups, seed=0, **arrays)

    @property
    def usable(self) -> np.ndarray:
        """Return an (N, K) mask of where there is both a label and a risk."""
        return ~np.isnan(self.labels + self.risks)

    @property
    def patient_count(self) -> int:
        """How many patients are resampled."""
        return self.drawn_from or int(self.patient.max(initial=-1)) + 1

    def copies(self) -> list["Sample"]:
        """Return the sample in each of its imputations, or an empty list if none changes a risk.

        Alarms follow the risks if their threshold is known.
        """
        if self.imputed is None or not (np.ptp(self.imputed, axis=1) > 0).any():
            return []
        return [
            replace(
                self,
                risks=risks,
                alarms=self.alarms if self.threshold is None else risks >= self.threshold,
                imputed=None,
            )
            for risks in np.ascontiguousarray(self.imputed.swapaxes(0, 1))
        ]

    def followed(self) -> FollowUp:
        """Return the follow-up up to the horizon, of a sample that has it in every row."""
        assert self.follow_up is not None
        assert self.horizon is not None
        return FollowUp.of(self.follow_up, self.horizon)

    def weights(self) -> np.ndarray:
        """Return the (N,) weights that make up for censoring, which are 1 if there is none."""
        return np.ones(len(self.patient)) if self.follow_up is None else self.followed().weights

    def timing(self, rows: np.ndarray) -> tuple[np.ndarray, Unit] | None:
        """Return these rows' hours in their stays or years since their first visits, if known."""
        if self.stay is not None and self.hour is not None:
            return self.hour[rows], "hour"
        return None if self.year is None else (self.year[rows], "year")

    def scorable(self) -> "Sample":
        """Return the rows that have a label and a risk.

        If no stay has two such rows, the stays and hours are dropped, since nothing can be followed
        over time.
        """
        rows = self.select(np.any(self.usable, axis=1))
        single = rows.stay is not None and len(rows.stay) and np.diff(rows.stay).all()
        return replace(rows, stay=None, hour=None, year=None) if single else rows

    def select(self, rows: np.ndarray) -> "Sample":
        """Return the rows where the (N,) mask is true, with their patients renumbered from 0."""
        names = ("alarms", "stay", "hour", "year", "follow_up", "imputed")
        optional = {name: getattr(self, name) for name in names}
        return replace(
            self,
            labels=self.labels[rows],
            risks=self.risks[rows],
            patient=np.unique(self.patient[rows], return_inverse=True)[1],
            drawn_from=None,
            groups={name: replace(g, of_row=g.of_row[rows]) for name, g in self.groups.items()},
            **{name: array[rows] for name, array in optional.items() if array is not None},
        )
