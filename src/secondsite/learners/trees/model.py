"""The committee of trees as a kind of model: its members, its predictions and its file."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Self

import numpy as np
from pydantic import Field, TypeAdapter

from secondsite.arguments import MAX_SEED
from secondsite.disclosure import MIN_PATIENTS, rounded_down
from secondsite.errors import InputError
from secondsite.learners.base import PlannedVisit
from secondsite.learners.card import Card, StoredCard
from secondsite.learners.options import TrainOptions
from secondsite.learners.site_checks import note_differences, require_shared
from secondsite.learners.tabular.model import TabularModel, best_known, site_features
from secondsite.learners.tabular.summaries import Feature
from secondsite.learners.trees import merging
from secondsite.learners.trees.forest import LEAF, TYPES, Forest
from secondsite.learners.trees.growing import BAGS, boosting_for, grow
from secondsite.learners.trees.shapley import shapley_values
from secondsite.learners.variables import Variable, decimals_for, from_version_1, note_rare
from secondsite.metrics.censoring import CENSORED, FollowUp
from secondsite.notices import notice
from secondsite.sites.records.stays import LEVEL_MARK, Stays
from secondsite.sites.site import Site, SiteFragment, digests_in
from secondsite.storage.checkpoints import EpochFile
from secondsite.storage.model_file import ModelFile

if TYPE_CHECKING:
    from secondsite.learners.tabular.onnx_builder import Graph

FEWEST_OF_EACH = 10  # training patients with the event, and without it, for a site to grow trees


@dataclass(frozen=True)
class Member:
    """What is known of the trees of one fragment."""

    name: str
    key: str  # the same whenever the model visits this fragment
    weight: Annotated[int, Field(gt=0, le=10**12)]  # its patients with the rarer outcome, rounded
    variables: tuple[Variable, ...]
    features: tuple[Feature, ...]


@dataclass(frozen=True)
class _Details:
    """The JSON of a committee's model file."""

    card: StoredCard
    seed: Annotated[int, Field(ge=0, le=MAX_SEED)]
    members: tuple[Member, ...]


@dataclass
class TreesModel(TabularModel):
    """Boosted trees from each site. The logit is their mean, weighted by the sites' sizes."""

    kind = "trees"
    description = "a committee of trees"
    title = "Validation report for a committee of trees"
    memorises = True
    baseline = (
        "A contribution is a variable's Shapley value (TreeSHAP): how far it moves the logit from "
        "the mean among the training rows."
    )

    card: Card
    seed: int
    grown: dict[str, tuple[Member, Forest]] = field(default_factory=dict)  # by key

    @property
    def members(self) -> list[Member]:
        """The members in the order of their keys, so that the order of visits changes nothing."""
        return [self.grown[key][0] for key in sorted(self.grown)]

    @cached_property
    def variables(self) -> list[Variable]:
        return best_known(variable for member in self.members for variable in member.variables)

    @cached_property
    def features(self) -> list[Feature]:
        found = {own.key: own for member in self.members for own in member.features}
        return [found[key] for key in sorted(found)]

    @cached_property
    def forest(self) -> Forest:
        """All the members' trees as one forest, which reads `features`."""
        self.check_enough(())
        members, place = self.members, {own.key: at for at, own in enumerate(self.features)}
        total = sum(member.weight for member in members)
        return Forest.weighted_sum(
            [self.grown[member.key][1] for member in members],
            [member.weight / total for member in members],
            [np.array([place[own.key] for own in member.features]) for member in members],
        )

    def feature_logits(self, rows: np.ndarray) -> np.ndarray:
        return self.forest.logits(rows)

    def feature_contributions(self, rows: np.ndarray) -> tuple[float, np.ndarray]:
        return shapley_values(self.forest, rows)

    def add_to_graph(self, graph: "Graph", rows: str) -> str:
        from secondsite.learners.trees.export import forest_in_graph

        return forest_in_graph(graph, rows, self.forest)

    @classmethod
    def create(
        cls, first: SiteFragment[Stays], card: Card, options: TrainOptions, device: str
    ) -> Self:
        return cls(card, options.seed or 0)

    def configure(self, options: TrainOptions) -> None:
        self.seed = self.seed if options.seed is None else options.seed

    def check_sites(self, training: Sequence[SiteFragment], external: Sequence[Site]) -> None:
        """A returning site must be cut as before, and an external site must measure enough of the
        variables that the trees will read."""
        super().check_sites(training, external)
        kept = self.grown.keys() - {own.key for own in training}
        staying = {digest for key in kept for digest in digests_in(key)}
        if again := [own.name for own in training if digests_in(own.key) & staying]:
            raise InputError(
                f"The model has learned from the data of {again[0]}, but with other `fragments` or "
                "`pooled=True`, so its earlier trees cannot be replaced. Give the same."
            )
        if not external:
            return
        able = [own for own in training if _can_grow(own.train)]
        each = (variable for own in able for variable in site_features(own.train, own.name)[0])
        variables = best_known([*self.variables, *each])
        for site in external:
            require_shared(variables, site.data, site.name)

    def fit_site(self, visit: PlannedVisit, checkpoint: EpochFile | None) -> None:
        """Grow this fragment's trees, in place of any that it grew before."""
        name, key, train = visit.fragment.name, visit.fragment.key, visit.fragment.train
        if not _can_grow(train):
            notice(
                f"{name} has under {_fewest(train)} training patients with the event or without "
                "it, so it grows no trees.",
                name,
            )
            return
        variables, features = site_features(train, name)
        if not features:
            raise InputError(f"{name} has no measurement to train on. Check its columns.")
        note_rare({*train.measured_variables} - {v.name for v in variables}, train, name)
        note_differences(self.variables, train, name)
        rng = np.random.default_rng([self.seed, zlib.crc32(key.encode())])
        weight = rounded_down(_weight(train), train.limits.min_patients)
        member = Member(name, key, weight, tuple(variables), tuple(features))
        self.grown[key] = member, grow(name, train, variables, features, rng)
        self._forget_derived()

    def keep_the_rule(self) -> None:
        self.grown = {key: _from_version_1(*grown) for key, grown in self.grown.items()}
        self._forget_derived()
        notice(
            "These trees are from a file of format version 1. Their rare variables are left out, "
            "and their thresholds, ranges and counts are rounded, so risks may change slightly. "
            "That file does not say how many patients a leaf has. If a patient may have several "
            "rows, train the trees again before you share them."
        )

    def _forget_derived(self) -> None:
        for derived in ("variables", "features", "forest"):
            vars(self).pop(derived, None)

    def refitted_to(self, sites: Sequence[SiteFragment]) -> Self | None:
        digests = {site.key for site in sites}
        kept = {key: own for key, own in self.grown.items() if digests_in(key) & digests}
        if any(digests_in(key) - digests for key in kept):
            return None  # those trees were grown on pooled rows
        model = type(self)(replace(self.card), self.seed, kept)
        model.check_enough(())
        return model

    def check_enough(self, training: Sequence[SiteFragment]) -> None:
        if not (self.grown or any(_can_grow(fragment.train) for fragment in training)):
            fewest = min((_fewest(fragment.train) for fragment in training), default=FEWEST_OF_EACH)
            raise InputError(
                f"No site has {fewest} training patients with the event and as many "
                "without it, so none could grow trees. Use `train regression`, which learns from "
                "sites of any size."
            )

    def settings(self) -> dict[str, object]:
        boosting = vars(boosting_for(self.card.target.kind if self.card.target else "step"))
        return {
            "model": "a committee of boosted trees, grown with LightGBM",
            **self.input_settings(),
            "members": len(self.grown),
            "bags_in_a_member": BAGS,
            **boosting,
            "seed": self.seed,
        }

    def to_file(self) -> ModelFile:
        tensors = {
            f"{at}.{name}": array
            for at, member in enumerate(self.members)
            for name, array in vars(self.grown[member.key][1]).items()
        }
        details = _Details(self.card, self.seed, tuple(self.members))
        return ModelFile(self.kind, tensors, _DETAILS.dump_python(details, mode="json"))

    @classmethod
    def from_file(cls, file: ModelFile, device: str) -> Self:
        details, grown = _DETAILS.validate_python(file.details), {}
        for at, member in enumerate(details.members):
            forest = Forest(**{name: file.tensors[f"{at}.{name}"] for name in TYPES})
            forest.check(len(member.features))
            grown[member.key] = member, forest
        if len(file.tensors) != len(TYPES) * len(grown):
            raise ValueError("its trees do not fit its members")
        return cls(details.card, details.seed, grown)


_DETAILS = TypeAdapter(_Details)


def _from_version_1(member: Member, forest: Forest) -> tuple[Member, Forest]:
    """Return a member of an old file without its rare variables, and with all else rounded.

    The file does not count the patients in a category. One that is in under a sixth of the rows has
    a spread of 1, and is kept only if a split reads it.
    """
    read = {member.features[at].variable for at in forest.feature.tolist() if at != LEAF}
    variables = {
        v.name: v
        for v in member.variables
        if v.stays >= MIN_PATIENTS
        and (v.name in read or LEVEL_MARK not in v.name or v.centre or v.spread == 0.5)
    }
    decimals, dropped = {}, {}
    for at, feature in enumerate(member.features):
        if feature.variable not in variables:
            dropped[at] = 0.0 if feature.treatment or feature.summary == "count" else np.nan
        elif feature.summary.startswith(("last", "min", "max")):  # these are measured values
            decimals[at] = decimals_for(variables[feature.variable].spread or 1.0)
    patients = max(variable.stays for variable in member.variables)
    forest = merging.from_version_1(forest, patients, decimals, dropped)
    kept = np.array([at not in dropped for at in range(len(member.features))])
    member = replace(
        member,
        weight=rounded_down(member.weight, MIN_PATIENTS),
        variables=tuple(map(from_version_1, variables.values())),
        features=tuple(feature for feature in member.features if feature.variable in variables),
    )
    return member, Forest.weighted_sum([forest], [1.0], [kept.cumsum() - 1])


def _fewest(train: Stays) -> int:
    return max(FEWEST_OF_EACH, train.limits.min_patients)


def _can_grow(train: Stays) -> bool:
    return _weight(train) >= _fewest(train)


def _weight(train: Stays) -> int:
    """Count the patients with the event or those without it, whichever are fewer."""
    known = train.labels == 0
    if followed := train.followed():
        known[known] = FollowUp.of(followed[0][known], followed[1]).status != CENSORED
    without = train.patients.gather(np.unique(train.stay_of_row[known])).n_unique()
    return min(train.patients_with_event, without)
