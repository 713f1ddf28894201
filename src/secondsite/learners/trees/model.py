"""The committee of trees as a kind of model: its members, its predictions and its file."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np
from pydantic import TypeAdapter

from secondsite.disclosure import MIN_PATIENTS, rounded_down
from secondsite.learners.tabular.model import Committee, CommitteeDetails, Member, TabularModel
from secondsite.learners.trees.forest import (
    LARGEST,
    LEAF,
    TYPES,
    Forest,
    Node,
    forest_in_graph,
    shapley_values,
)
from secondsite.learners.trees.growing import BAGS, boosting_for, grow, is_undersampled
from secondsite.learners.trees.refit import rounded_share
from secondsite.learners.variables import decimals_for, from_version_1
from secondsite.notices import notice
from secondsite.sites.records.levels import Level
from secondsite.sites.records.stays import Stays
from secondsite.storage.model_file import ModelFile

if TYPE_CHECKING:
    from secondsite.learners.tabular.export import Graph


@dataclass
class TreesModel(Committee[Forest], TabularModel):
    """Boosted trees from each site. The logit is their mean, weighted by the sites' sizes."""

    kind = "trees"
    description = "a committee of trees"
    title = "Validation report for a committee of trees"
    no_member = "grows no trees"
    otherwise = "Use `train regression`, which learns from sites of any size."
    baseline = (
        "A contribution is a variable's Shapley value (TreeSHAP): how far it moves the logit from "
        "the mean among the training rows."
    )

    @cached_property
    def forest(self) -> Forest:
        """All the members' trees as one forest, which reads `features`."""
        self.check_enough(())
        members, place = self.members, {f.key: at for at, f in enumerate(self.features)}
        total = sum(member.weight for member in members)
        return Forest.weighted_sum(
            self.fits,
            [member.weight / total for member in members],
            [np.array([place[f.key] for f in member.features]) for member in members],
        )

    def feature_logits(self, rows: np.ndarray) -> np.ndarray:
        return self.forest.logits(rows)

    def feature_contributions(self, rows: np.ndarray) -> tuple[float, np.ndarray]:
        return shapley_values(self.forest, rows)

    def add_to_graph(self, graph: "Graph", rows: str) -> str:
        return forest_in_graph(graph, rows, self.forest)

    def learn(self, member: Member, train: Stays) -> Forest:
        rng = np.random.default_rng([self.seed, len(train.time), int(np.nansum(train.labels))])
        return grow(member.name, train, member.variables, member.features, rng)

    def undersamples(self, train: Stays) -> bool:
        return is_undersampled(train)

    def keep_the_rule(self) -> None:
        self.grown = {key: _from_version_1(*grown) for key, grown in self.grown.items()}
        self._forget_derived()
        notice(
            "These trees are from a file of format version 1. Their rare variables are left out, "
            "and their thresholds, ranges and counts are rounded, so risks may change slightly. "
            "That file does not say how many patients a leaf has. If a patient may have several "
            "rows, train the trees again before you share them."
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
            for at, forest in enumerate(self.fits)
            for name, array in vars(forest).items()
        }
        details = CommitteeDetails(self.card, self.seed, tuple(self.members))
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


_DETAILS = TypeAdapter(CommitteeDetails)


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
        and (v.name in read or not isinstance(v.name, Level) or v.centre or v.spread == 0.5)
    }
    decimals, dropped = {}, {}
    for at, feature in enumerate(member.features):
        if feature.variable not in variables:
            dropped[at] = 0.0 if feature.treatment or feature.summary == "count" else np.nan
        elif feature.summary.startswith(("last", "min", "max")):  # these are measured values
            decimals[at] = decimals_for(variables[feature.variable].spread or 1.0)
    patients = max(variable.stays for variable in member.variables)
    forest = _rounded_forest(forest, patients, decimals, dropped)
    kept = np.array([at not in dropped for at in range(len(member.features))])
    member = replace(
        member,
        weight=rounded_down(member.weight, MIN_PATIENTS),
        variables=tuple(map(from_version_1, variables.values())),
        features=tuple(feature for feature in member.features if feature.variable in variables),
    )
    return member, Forest.weighted_sum([forest], [1.0], [kept.cumsum() - 1])


def _rounded_forest(
    forest: Forest, patients: int, decimals: Mapping[int, int], dropped: Mapping[int, float]
) -> Forest:
    """Round the shares and thresholds of trees whose training rows are gone, and drop some splits.

    `decimals` gives the places to which the thresholds of a feature are rounded. A threshold then
    lies midway between two such numbers, so it still parts values that have no more places. At a
    split on a `dropped` feature, all rows go the way of the value that is given for it.
    """

    def nodes_from(node: int, reaching: float) -> list[Node]:
        feature, threshold = int(forest.feature[node]), float(forest.threshold[node])
        if feature == LEAF:
            return [Node(value=float(forest.value[node]))]
        missing_left, share = bool(forest.missing_left[node]), float(forest.share[node])
        children = node + 1, node + int(forest.right[node])
        if feature in dropped:
            goes_left = (
                missing_left if math.isnan(value := dropped[feature]) else value <= threshold
            )
            return nodes_from(children[not goes_left], reaching)
        if feature in decimals and abs(threshold) < LARGEST:
            scale = 10.0 ** decimals[feature]
            threshold = (math.floor(threshold * scale) + 0.5) / scale
        left = nodes_from(children[0], reaching * share)
        right = nodes_from(children[1], reaching * (1 - share))
        share = rounded_share(share, reaching, MIN_PATIENTS)
        return [Node(feature, threshold, missing_left, 1 + len(left), share), *left, *right]

    return Forest.of([nodes_from(root, patients) for root in forest.starts[:-1].tolist()])
