"""The card: what every kind of model stores beside its weights."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator, BeforeValidator, TypeAdapter

from secondsite.arguments import Label
from secondsite.calibration.calibrator import Calibrations, Spread, calibrated, risks_of
from secondsite.calibration.dynamic import Posterior
from secondsite.calibration.thresholds import rounded_threshold
from secondsite.disclosure import MIN_PATIENTS, Limits, is_small, rounded_down
from secondsite.errors import InputError
from secondsite.learners.record import GIVEN, MONITORED, UNRECORDED, Record
from secondsite.learners.record import Count as Count
from secondsite.metrics.calibration import Calibration
from secondsite.metrics.estimate import Estimate
from secondsite.metrics.sample import Outcome
from secondsite.metrics.sums import FEWEST_MASKED, summed, totals_of
from secondsite.metrics.validation import Role
from secondsite.sites.records.dictionary import Entry
from secondsite.sites.records.levels import Level
from secondsite.sites.records.stays import Step, Target
from secondsite.sites.site import Site, nominal_digest
from secondsite.sites.splits import TEST, TUNE
from secondsite.tables.durations import UNITS
from secondsite.version import __version__

PLACEHOLDER_THRESHOLD = 0.5  # until one is chosen on tune data


@dataclass(frozen=True)
class SeenSite:
    """A site whose rows shaped the model, so that it can never count as external."""

    name: str
    digest: str  # its `public_digest`
    simulated: bool
    trained: bool = False  # if not, it only pruned or recalibrated the model
    whole: bool = False  # whether training used its test part too
    drawn: bool = True  # as in `Site`

    @classmethod
    def trained_at(cls, site: Site, *, whole: bool = False) -> "SeenSite":
        """`whole` says that training used the test part too, if that was drawn."""
        whole = whole if site.drawn else site.fitted_whole
        return cls(site.name, site.public_digest, site.simulated, True, whole, site.drawn)


@dataclass(frozen=True)
class Development:
    """The labelled patients that training could use at all its sites, and those with each outcome.

    Counts are `rounded` up where they, or their differences from other counts, are small.
    """

    patients: Count = 0
    events: tuple[Count, ...] = ()
    rounded: bool = False


_VALIDATED_BY = {
    "internal test": "Internal test",
    "cross-validated": "Cross-validation",
    "apparent": "Apparent performance, in the patients that the model was fitted to",
    "left out": "Cross-validation with sites left out",
    "external": "External validation",
    "recalibrated here": "Test after recalibration",
}


@dataclass(frozen=True)
class Validated:
    """Where a model was validated and how it did there, as its report has published it."""

    role: Role
    sites: Count  # how many
    names: tuple[str, ...]  # of those sites, or none if they are many
    patients: Count | str  # a count that the report hides is text, such as "<11"
    events: Count | str
    auroc: Estimate  # its value is None if it is undefined or hidden
    observed_expected: Estimate
    slope: Estimate
    averaged: bool = False  # whether those are the means of a meta-analysis of the sites

    @property
    def words(self) -> str:
        """The kind of validation, as a heading."""
        return _VALIDATED_BY[self.role]


@dataclass(frozen=True)
class Monitored:
    """How `monitor` has updated a model, so that a later run can undo that or go on from it."""

    update: Calibrations
    posteriors: tuple[Posterior | None, ...]  # of the classes, or else of each outcome
    patients: Count  # whose outcomes it has learned from, rounded down
    delay: float | None  # in hours
    record: Record  # from before


@dataclass(frozen=True)
class SiteCounts:
    """What one site adds to a model's `Development`. `alone` says that its part can be told."""

    site: Site
    card: "Card"
    whole: bool
    alone: bool
    unscored: np.ndarray | None = None  # units that are fitted, and that no report counts

    @summed
    def patients(self, known: list[str]) -> np.ndarray:
        """Return `_safe_counts`, which are 0 for a site whose digest is among the `known`."""
        labels, patients = self.site.data.unit_labels(), self.site.data.patients
        part = self.site.part_of_units(self.card.split_seed)
        whole = self.whole and self.site.drawn
        tune, test = ((part == p) & (not whole) for p in (TUNE, TEST))
        new = self.site.public_digest not in known
        counts = [
            patients.filter(used & chosen & new).n_unique()
            for used in (~test, tune, test if self.unscored is None else test | self.unscored)
            for chosen in (~np.isnan(labels).all(1), *(labels == 1).T)
        ]
        found = np.r_[0, counts]
        return _safe_counts(found, self.card.limits or Limits()) if self.alone else found


def _safe_counts(found: np.ndarray, limits: Limits) -> np.ndarray:
    """Round counts up if any is small, or would give away one of another part that a report hides.

    They are: whether they are rounded, the patients, and those with each outcome. The same for the
    tune part and for the test part follow, which the result leaves at 0.
    """
    parts, both = found[1:].reshape(3, -1), max(limits.min_patients, limits.min_cell_count)
    small = is_small(parts[1, 0], limits.min_cell_count) or any(
        is_small(count, limit)
        for part, limit in zip(parts, [limits.min_patients] * 2 + [both], strict=True)
        for count in (*part, *(part[0] - part))
    )
    used = -rounded_down(-parts[0], both) if small else parts[0]
    return np.r_[found[0] or small, used, np.zeros(parts[1:].size)]


@dataclass
class Card:
    """What a model predicts, how its logits become risks and alarms, and what it learned from."""

    split_seed: int  # of the split of each development site into train, tune and test
    outcome: Outcome = field(default_factory=Outcome)
    calibration: Calibrations = (Calibration(),)
    threshold: float | None = PLACEHOLDER_THRESHOLD  # None for several classes or labels
    threshold_events: int = 0  # the tune patients with the event who chose it, rounded down
    positive: str | None = None  # the word for the event, where labels are words
    classes: tuple[Label, ...] = ()  # the two labels in order, if it was fitted to `X` and `y`
    step: Step | None = None  # the hours between the steps of a stay, or "visit"
    target: Target | None = None  # how its training labels were given
    dictionary: tuple[Entry, ...] = ()  # how the columns of its development sites were read
    sites: tuple[SeenSite, ...] = ()
    changes: tuple[str, ...] = ()  # pruning and recalibration since training, in words
    spread: tuple[Spread, ...] = ()  # of each outcome's calibration, from cross-validation
    # The strictest of its sites' limits. A file of format version 1 has none: it kept no such rule.
    limits: Limits | None = None
    development: Development | None = Development()  # None if its first file did not record it
    record: Record = UNRECORDED  # of how the calibration and the threshold were set
    # Those of the run that last changed a regression or an equation. They decide no risk.
    validations: tuple[Validated, ...] = field(default=(), compare=False)
    monitored: Monitored | None = None  # see `monitoring`

    @property
    def monitoring(self) -> Monitored | None:
        """The updates of `monitor`, unless the model has been changed since."""
        if not (state := self.monitored):
            return None
        steps = state.record.calibration + (MONITORED,) * any(state.posteriors)
        return state if self.record.calibration == steps else None

    @property
    def alarm_threshold(self) -> float | None:
        """The threshold, unless it is a placeholder, at which no alarm would mean anything."""
        return self.threshold if self.record.threshold else None

    @property
    def min_patients(self) -> int:
        return (self.limits or Limits()).min_patients

    @property
    def min_cell_count(self) -> int:
        return (self.limits or Limits()).min_cell_count

    @property
    def simulated(self) -> bool:
        """Whether the model has learned from simulated data."""
        return any(site.simulated for site in self.sites)

    @property
    def spreads(self) -> tuple[Spread, ...]:
        """How far each outcome's calibration is off at a new site: as measured, or as is usual."""
        return self.spread or (Spread(),) * len(self.outcome.names)

    def is_event(self, label: object) -> bool:
        """Return whether this label, as a user gives it in Python, stands for the event."""
        return label_name(label) == label_name(self.positive or 1)

    def risks(self, logits: np.ndarray) -> np.ndarray:
        """Return the calibrated (N, K) risks for the model's (N, K) logits."""
        return risks_of(self.outcome.task, calibrated(logits, self.calibration))

    def reset_calibration(self) -> None:
        """Give each outcome a calibration that changes nothing, and forget any threshold but the
        user's. Only a binary outcome has alarms."""
        self.calibration = (Calibration(),) * len(self.outcome.names)
        self.validations = ()
        given, self.threshold_events = self.record.threshold == GIVEN, 0
        self.record = Record(threshold=GIVEN if given else ())
        if not given:
            self.threshold = PLACEHOLDER_THRESHOLD if self.outcome.task == "binary" else None

    def give_threshold(self, threshold: float | None) -> None:
        """Take the user's threshold, if there is one. Nothing chooses or moves it afterwards."""
        if threshold is None:
            return
        if self.outcome.task != "binary":
            raise InputError(
                f"`threshold` is for one event, and this model has several {self.outcome.task}. "
                "Leave it out."
            )
        self.threshold, self.threshold_events = threshold, 0
        self.record = replace(self.record, threshold=GIVEN)

    def keep_the_rule(self) -> None:
        """Take on the usual limits, and round a threshold that is halfway between two risks."""
        self.limits = Limits()
        if self.threshold and self.threshold < 1:
            self.threshold = rounded_threshold(self.threshold)

    def adopt_limits(self, sites: Sequence[Site]) -> None:
        """Keep the strictest of its own limits and those of these sites, which it learns from."""
        earlier = [self.limits] if self.limits else []
        self.limits = Limits.strictest([*earlier, *(site.data.limits for site in sites)])

    def add_sites(
        self, sites: Sequence[Site], *, whole: bool = False, rounded: bool = False
    ) -> None:
        """Record that the model was trained at these sites, on their test parts too if `whole`.

        With `rounded`, their counts are rounded up even if none is small.
        """
        each = [SiteCounts(site, self, whole, len(sites) < FEWEST_MASKED) for site in sites]
        total = totals_of(each)(SiteCounts.patients, self.trained_at)
        if rounded:
            limit = max(self.min_patients, self.min_cell_count)
            total = np.array([1, *(-rounded_down(-int(count), limit) for count in total[1:])])
        self.add_counts(total)
        for site in sites:
            self.remember(SeenSite.trained_at(site, whole=whole))

    @property
    def trained_at(self) -> list[str]:
        """The digests of the sites that the model was trained at."""
        return [site.digest for site in self.sites if site.trained]

    def add_counts(self, total: np.ndarray) -> None:
        """Add the total of some new sites' `SiteCounts` to the development."""
        if before := self.development:
            rounded, patients, *events = map(int, _safe_counts(total, self.limits or Limits()))
            events = np.add(events[: len(self.outcome.names)], before.events or 0).tolist()
            self.development = Development(
                before.patients + patients, tuple(events), before.rounded or bool(rounded)
            )

    def remember(self, site: SeenSite) -> None:
        """Add a site, or replace its record by one that says more."""
        known = {(seen.name, seen.digest): seen for seen in self.sites}
        before = known.get((site.name, site.digest), site)
        known[site.name, site.digest] = max(
            before, site, key=lambda s: (s.whole, s.trained, not s.drawn)
        )
        self.sites = tuple(known.values())

    def add_change(self, change: str, sites: Sequence[Site]) -> None:
        """Record, in words, a change since training that was fitted on these sites."""
        self.changes, self.validations = (*self.changes, change), ()
        self.adopt_limits(sites)
        for site in sites:
            self.remember(SeenSite(site.name, site.public_digest, site.simulated))

    @property
    def event(self) -> str:
        """What the data calls the event, as "died" or "status = Expired", or "" if nothing does."""
        roles = ("event_time", "label")
        column = next((e.column for r in roles for e in self.dictionary if e.type == r), "")
        labels = self.positive or (self.target and self.target.positive) or "1"
        named = " or ".join([labels] if isinstance(labels, str) else labels)
        parts = (column * (column.casefold() not in roles), named * (label_name(named) != "1"))
        return " = ".join(filter(None, parts))

    @property
    def horizon(self) -> str | None:
        """How far ahead an event counts, as "12 hours", or None if the labels do not say.

        Follow-up that has no unit gives a bare number. Only the target's words hold the horizon of
        an event time.
        """
        found = re.match(r"an event (?:within|by time) ([^,]+)", (self.target or Target()).words)
        return found[1] if found else None

    def unit_of(self, name: str) -> str:
        """Return the unit of a variable at the development sites, or "" if none stated it."""
        key = name.casefold()
        return next(
            (e.unit for e in self.dictionary if e.unit and e.variable.casefold() == key), ""
        )

    def export_metadata(
        self, ranges: Mapping[str, tuple[float, float]] | None = None
    ) -> dict[str, str]:
        """Return the metadata that an exported model of any kind carries.

        `ranges` has the variables that it reads, in order, each with the range in the model's file.
        """
        inputs = {
            name: {"unit": None, "range": (0, 1)}
            if isinstance(name, Level)
            else {"unit": self.unit_of(name) or None, "range": ends if any(ends) else None}
            for name, ends in (ranges or {}).items()
        }
        outcome = {**vars(self.outcome), "positive": self.positive, "event": self.event or None}
        return {
            **(
                {"variables": json.dumps([*inputs]), "inputs": json.dumps(inputs)} if inputs else {}
            ),
            "outcome": json.dumps(outcome),
            **({"risk_of": self.target.words} if self.target else {}),
            "horizon": json.dumps(self.horizon),
            "threshold": json.dumps(self.threshold),
            "simulated": json.dumps(self.simulated),
            "made_by": f"secondsite {__version__}. Research software, not a medical device.",
        }

    def fitted_whole(self, site: Site) -> bool:
        """Return whether the model was fitted to every patient of a site, or of the site whose
        internal test this is."""
        digest = site.test_of or site.public_digest
        return any(seen.digest == digest and seen.whole for seen in self.sites)

    def has_seen(self, digest: str) -> bool:
        """Return whether the model has learned from the site that has this `public_digest`."""
        return any(site.digest == digest for site in self.sites)


def label_name(label: object) -> str:
    """Spell a label so that 1, 1.0, "1" and True are the same, as they are in a table."""
    name = str(label).casefold().removesuffix(".0")
    return {"true": "1", "false": "0"}.get(name, name)


def _checked(card: Card) -> Card:
    """Raise `ValueError` for a stored card that no training could have made."""
    count, binary = len(card.outcome.names), card.outcome.task == "binary"
    if len(card.calibration) != count or (count != 1 if binary else count < 2):
        raise ValueError("its outcomes and their calibration do not match")
    events = card.development.events if card.development else ()
    if len(card.spread) not in (0, count) or len(events) not in (0, count):
        raise ValueError("its outcomes and their counts or spreads do not match")
    if (state := card.monitored) and (
        len(state.update) != count
        or min(line.slope for line in state.update) <= 0
        or len(state.posteriors) != (1 if card.outcome.task == "classes" else count)
    ):
        raise ValueError("its outcomes and their updates do not match")
    if (card.threshold is None) == binary or not 0 <= (card.threshold or 0) <= 1:
        raise ValueError(f"its threshold is {card.threshold}")
    if len(card.classes) not in (0, 2):
        raise ValueError(f"it has {len(card.classes)} labels")
    if isinstance(card.step, float) and card.step <= 0:
        raise ValueError(f"its step is {card.step}")
    if (target := card.target) and (
        target.time_unit not in ("", *UNITS) or (target.horizon or 1) <= 0
    ):
        raise ValueError("its horizon is not a time")
    return card


def _upgraded(stored: Any) -> Any:
    """Add up the counts that format version 1 had for each site, and forget a tiny site's hash."""
    if not isinstance(stored, dict) or "development" in stored:
        return stored
    sites, counts = [], []
    for site in stored.get("sites", ()):
        patients = site.get("patients")
        tiny = (
            {"digest": nominal_digest(site["name"])} if 0 < (patients or 0) < MIN_PATIENTS else {}
        )
        sites.append(site | tiny | {"trained": patients != 0})
        counts += [[patients, *site.get("events", ())]] if patients != 0 else []
    development = None
    if counts and all(row[0] for row in counts):
        total = np.sum(counts, 0)
        rounded, patients, *events = map(
            int, _safe_counts(np.r_[0, total, 0 * total, 0 * total], Limits())
        )
        development = Development(patients, tuple(events[: len(total) - 1]), bool(rounded))
    tuned = stored.get("threshold_events", 0)
    return stored | {
        "sites": sites,
        "development": development if counts else Development(),
        "threshold_events": max(tuned, MIN_PATIENTS) if tuned else 0,
    }


# A card that is brought up to date and checked as it is read.
StoredCard = Annotated[Card, BeforeValidator(_upgraded), AfterValidator(_checked)]


def stored_card(details: object) -> Card:
    """Return the card in a model file's JSON, or raise `ValueError` if it is not sound."""
    return TypeAdapter(StoredCard).validate_python(details)
