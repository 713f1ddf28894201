"""The bases of the kinds of model that read summaries of a stay's past, or a cohort's values."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Generic, Self, TypeVar

import numpy as np
from pydantic import Field

from secondsite.arguments import MAX_SEED
from secondsite.disclosure import rounded_down
from secondsite.errors import InputError
from secondsite.learners.abilities import Contributions, Explainable, Exportable, OnnxFile
from secondsite.learners.base import ClassifierFailed, PlannedVisit, Trainable
from secondsite.learners.calibration import TuneRows
from secondsite.learners.card import Card, StoredCard
from secondsite.learners.site_checks import check_stays, note_differences, require_shared, row_flags
from secondsite.learners.tabular.summaries import Feature, feature_chunks, features_of
from secondsite.learners.variables import Variable, by_variable, note_rare, updated_variables
from secondsite.metrics.censoring import CENSORED, FollowUp
from secondsite.notices import keep_notices, notice
from secondsite.parallel import ahead
from secondsite.progress import hide_progress, progress
from secondsite.sites.records.reader import StayReader
from secondsite.sites.records.stays import Stays, step_setting
from secondsite.sites.records.visits import Visits
from secondsite.sites.site import Site, SiteFragment, digests_in
from secondsite.sites.splits import uniform_hash
from secondsite.storage.checkpoints import EpochFile

if TYPE_CHECKING:
    from secondsite.learners.tabular.export import Graph


class FeatureModel(Trainable):
    """A model of a fixed list of features. It needs no torch, and no visit undoes another."""

    data_type = Stays
    forgets = False
    threads: ClassVar[int | None] = None  # that may compute its logits at once; None for any

    @property
    @abstractmethod
    def variables(self) -> Sequence[Variable]:
        """The variables that it reads."""

    @property
    @abstractmethod
    def features(self) -> Sequence[Feature]:
        """The L features that it reads."""

    @abstractmethod
    def feature_logits(self, rows: np.ndarray) -> np.ndarray:
        """Return the (N,) logits for (N, L) features."""

    @classmethod
    def new_reader(cls, card: Card, by: Sequence[str]) -> StayReader:
        return StayReader(
            card.positive, by, card.step, target=card.target, dictionary=card.dictionary
        )

    def reader(self, by: Sequence[str]) -> StayReader:
        return replace(self.new_reader(self.card, by), known=[v.name for v in self.variables])

    def check_site(self, site: Site[Stays]) -> None:
        check_stays(self, self.variables, site)

    def flags(self, data: Stays) -> np.ndarray | None:
        return row_flags(self.variables, data)

    def check_sites(self, training: Sequence[SiteFragment], external: Sequence[Site]) -> None:
        if any(isinstance(f.train, Visits) and f.train.photographed.any() for f in training):
            notice("Only a twin reads the photographs of visits, so this model leaves them out.")

    def logits(self, data: Stays) -> np.ndarray:
        logits, chunks = [np.empty(0)], feature_chunks(data, self.features)
        if not data.target.timed:
            return np.concatenate([*logits, *map(self.feature_logits, chunks)])[:, None]
        with progress("Predicting", len(data.time)) as advance:
            for chunk in ahead(self.feature_logits, chunks, self.threads):
                logits.append(chunk)
                advance(len(chunk))
        return np.concatenate(logits)[:, None]

    def input_settings(self) -> dict[str, object]:
        """Return the settings that describe what the model reads."""
        names, _ = by_variable([variable.name for variable in self.variables])
        return {"inputs": ", ".join(names), **step_setting(self.card.step)}


class TabularModel(FeatureModel, Explainable, Exportable):
    """Such a model whose form we know, so that it can be explained and exported."""

    baseline: ClassVar[str]  # what a contribution of 0 stands for, in words

    @abstractmethod
    def feature_contributions(self, rows: np.ndarray) -> tuple[float, np.ndarray]:
        """Return a baseline and (N, L) contributions, which add up to those logits."""

    @abstractmethod
    def add_to_graph(self, graph: "Graph", rows: str) -> str:
        """Compute the (N, 1) float64 logits of float32 features in an ONNX graph."""

    def contributions(self, data: Stays, chosen: np.ndarray) -> Contributions:
        names, place = by_variable([feature.variable for feature in self.features])
        parts = list(ahead(self.feature_contributions, feature_chunks(data, self.features, chosen)))
        each = np.concatenate([values @ np.eye(len(names))[place] for _, values in parts])
        return Contributions(names, each, parts[0][0], self.baseline)

    def ranges(self) -> dict[str, tuple[float, float]]:
        """Return the range that it learned from for each variable, by the name in lower case."""
        return {v.name.casefold(): (v.low, v.high) for v in self.variables}

    def learned_from(self) -> Sequence[Variable]:
        ranges = self.ranges()
        ends = (ranges.get(v.name.casefold(), (0.0, 0.0)) for v in self.variables)
        return [replace(v, low=a, high=b) for v, (a, b) in zip(self.variables, ends, strict=True)]

    def to_onnx(self) -> OnnxFile:
        from secondsite.learners.tabular.export import tabular_as_onnx  # it needs the extra

        return tabular_as_onnx(self)


def site_features(stays: Stays, site: str) -> tuple[list[Variable], list[Feature]]:
    """Return the variables that a site measures, and their features."""
    with keep_notices(quietly=True):  # they tell how a twin's variables change from site to site
        variables = [variable for variable in updated_variables([], stays, site) if variable.stays]
    return variables, features_of(variables, stays.target.timed)


def best_known(variables: Iterable[Variable]) -> list[Variable]:
    """Of several sites' accounts of each variable, keep the one that rests on the most patients."""
    ordered = sorted(variables, key=lambda v: (v.stays, v.name, v.centre, v.spread, v.frequency))
    found = {variable.name.casefold(): variable for variable in ordered}
    blank = {variable.name.casefold() for variable in ordered if not variable.complete}
    return [replace(found[key], blanks=key in blank) for key in sorted(found)]


FEWEST_OF_EACH = 10  # training patients with the event, and without it, for a site to be a member
CROSS_FOLDS = 5
MOST_CROSS_FITTED = 2**25  # the rows times the features of a fragment that is cross-fitted
T = TypeVar("T")


@dataclass(frozen=True)
class Member:
    """What is known of the fit at one fragment."""

    name: str
    key: str  # the same whenever the model visits this fragment
    weight: Annotated[int, Field(gt=0, le=10**12)]  # its patients with the rarer outcome, rounded
    variables: tuple[Variable, ...]
    features: tuple[Feature, ...]
    undersampled: bool | None = None  # the rows without the event; None if its file does not say


@dataclass(frozen=True)
class CommitteeDetails:
    """The JSON of a committee's model file."""

    card: StoredCard
    seed: Annotated[int, Field(ge=0, le=MAX_SEED)]
    members: tuple[Member, ...]


@dataclass
class Committee(FeatureModel, Generic[T]):
    """A model to which each fragment adds a member, whose fit has the type T.

    The logit is the members' weighted mean, so the order of the visits changes nothing.
    """

    memorises = True
    no_member: ClassVar[str]  # what is said of a site that is too small
    otherwise: ClassVar[str]  # the advice if every site is

    card: Card
    seed: int
    grown: dict[str, tuple[Member, T]] = field(default_factory=dict)  # by key
    held_out: dict[str, np.ndarray] = field(default_factory=dict, kw_only=True)  # never stored

    @property
    def members(self) -> list[Member]:
        return [self.grown[key][0] for key in sorted(self.grown)]

    @property
    def fits(self) -> list[T]:
        """Each member's fit, in the order of `members`."""
        return [self.grown[key][1] for key in sorted(self.grown)]

    @cached_property
    def variables(self) -> list[Variable]:
        return best_known(variable for member in self.members for variable in member.variables)

    @cached_property
    def features(self) -> list[Feature]:
        found = {feature.key: feature for member in self.members for feature in member.features}
        return [found[key] for key in sorted(found)]

    def _forget_derived(self) -> None:
        for name in list(vars(self)):
            if isinstance(getattr(type(self), name, None), cached_property):
                delattr(self, name)

    @abstractmethod
    def learn(self, member: Member, train: Stays) -> T:
        """Return the fit to a fragment's training rows."""

    def undersamples(self, train: Stays) -> bool:
        """Return whether `learn` takes a smaller share of the rows without the event."""
        return False

    @classmethod
    def create(cls, first: SiteFragment[Stays], card: Card, options: Any, device: str) -> Self:
        (model := cls(card, 0)).configure(options)
        return model

    def configure(self, options: Any) -> None:
        self.seed = self.seed if options.seed is None else options.seed

    def check_sites(self, training: Sequence[SiteFragment], external: Sequence[Site]) -> None:
        """A returning site must be cut as before, and an external site must measure enough of the
        variables that the members will read."""
        super().check_sites(training, external)
        kept = self.grown.keys() - {fragment.key for fragment in training}
        staying = {digest for key in kept for digest in digests_in(key)}
        if again := [fragment.name for fragment in training if digests_in(fragment.key) & staying]:
            raise InputError(
                f"The model has learned from the data of {again[0]}, but with another `fragments` "
                "or `pooled`, so its earlier member cannot be replaced. Give the same."
            )
        if not external:
            return
        able = [fragment for fragment in training if _is_enough(fragment.train)]
        each = (variable for f in able for variable in site_features(f.train, f.name)[0])
        variables = best_known([*self.variables, *each])
        for site in external:
            require_shared(variables, site.data, site.name)

    def check_enough(self, training: Sequence[SiteFragment]) -> None:
        if not (self.grown or any(_is_enough(fragment.train) for fragment in training)):
            fewest = min((_fewest(fragment.train) for fragment in training), default=FEWEST_OF_EACH)
            raise InputError(
                f"No site has {fewest} training patients with the event and as many without it, "
                f"and a smaller one {self.no_member}. {self.otherwise}"
            )

    def fit_site(self, visit: PlannedVisit, checkpoint: EpochFile | None) -> None:
        """Fit this fragment's member, in place of any that it had before."""
        name, key, train = visit.fragment.name, visit.fragment.key, visit.fragment.train
        if not _is_enough(train):
            notice(
                f"{name} has under {_fewest(train)} training patients with the event or without "
                f"it, so it {self.no_member}.",
                name,
            )
            return
        variables, features = site_features(train, name)
        if not features:
            raise InputError(f"{name} has no measurement to train on. Check its columns.")
        note_rare({*train.measured_variables} - {v.name for v in variables}, train, name)
        note_differences(self.variables, train, name)
        weight = rounded_down(_weight(train), train.limits.min_patients)
        member = Member(
            name, key, weight, tuple(variables), tuple(features), self.undersamples(train)
        )
        self.grown[key] = member, self.learn(member, train)
        self.held_out.pop(key, None)
        self._forget_derived()

    def cross_fitted_rows(
        self, site: SiteFragment[Stays], fragments: Sequence[SiteFragment[Stays]]
    ) -> TuneRows | None:
        """Only a fragment's own member has seen its patients, so only that one is fitted again.

        A site with no member has so few events that a consortium's totals might tell their number.
        """
        if not any(fragment.key in self.grown for fragment in fragments):
            return None
        if any(len(f.train.time) * len(self.features) > MOST_CROSS_FITTED for f in fragments):
            return None
        parts, logits = [site.tune], [self.logits(site.tune)]
        total = sum(member.weight for member in self.members)
        for fragment in fragments:
            parts.append(fragment.train)
            logits.append(self.logits(fragment.train))
            if fragment.key in self.grown:
                if (change := self._held_out_change(fragment)) is None:
                    return None
                logits[-1] += self.grown[fragment.key][0].weight / total * change
        rows = TuneRows.of(site.tune.pool(parts), np.concatenate(logits))
        return replace(rows, among="cross-fitted")

    def _held_out_change(self, fragment: SiteFragment[Stays]) -> np.ndarray | None:
        """Return how far a member's logit of each training row moves if it is fitted without the
        row's fold, or None if it cannot be. The folds' models of a cross-validation share this."""
        key, train = fragment.key, fragment.train
        member, fitted = self.grown[key]
        if key not in self.held_out:
            folds, change = _stratified_folds(train), np.empty((len(train.time), 1))
            whole = replace(self, grown={key: (member, fitted)})
            try:
                with keep_notices(quietly=True), hide_progress():
                    for fold in range(CROSS_FOLDS):
                        rest, left = train.select(folds != fold), train.select(folds == fold)
                        without = replace(self, grown={key: (member, self.learn(member, rest))})
                        moved = without.logits(left) - whole.logits(left)
                        change[folds[train.stay_of_row] == fold] = moved
            except ClassifierFailed:  # it may need more rows than a fold leaves
                return None
            self.held_out[key] = change
        return self.held_out[key]

    def refitted_to(self, sites: Sequence[SiteFragment]) -> Self | None:
        digests = {site.key for site in sites}
        kept = {key: pair for key, pair in self.grown.items() if digests_in(key) & digests}
        if any(digests_in(key) - digests for key in kept):
            return None  # that member was fitted to pooled rows
        model = replace(self, card=replace(self.card), grown=kept)
        model.check_enough(())
        return model


def _stratified_folds(train: Stays) -> np.ndarray:
    """Deal the patients into folds, first those with the event, and return each stay's fold."""
    hashes, patient = np.unique(uniform_hash(train.patients, 0, "fold"), return_inverse=True)
    with_event = np.bincount(patient[train.stay_of_row], train.labels == 1, len(hashes)) > 0
    return (np.argsort(np.argsort(~with_event, kind="stable")) % CROSS_FOLDS)[patient]


def _fewest(train: Stays) -> int:
    return max(FEWEST_OF_EACH, train.limits.min_patients)


def _is_enough(train: Stays) -> bool:
    return _weight(train) >= _fewest(train)


def _weight(train: Stays) -> int:
    """Count the patients with the event or those without it, whichever are fewer.

    As a member's weight, that did as well as equal weights in trials with sites of similar size,
    and better with unequal ones.
    """
    known = train.labels == 0
    if followed := train.followed():
        known[known] = FollowUp.of(followed[0][known], followed[1]).status != CENSORED
    without = train.patients.gather(np.unique(train.stay_of_row[known])).n_unique()
    return min(train.patients_with_event, without)
