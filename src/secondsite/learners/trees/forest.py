"""Decision trees as plain arrays, which predict without the library that grew them."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from secondsite.parallel import kernel

if TYPE_CHECKING:
    from secondsite.learners.tabular.export import Graph

LEAF = -1
LARGEST = float(np.finfo(np.float32).max)
MAX_NODES = 127  # in one tree
BLOCK = 256  # rows that go through a tree together
TYPES = {
    "starts": np.int32,
    "feature": np.int32,
    "threshold": np.float32,
    "missing_left": np.bool_,
    "right": np.int32,
    "share": np.float32,
    "value": np.float64,
}


class Node(NamedTuple):
    """One node of a tree, with the fields that `Forest` explains. By default it is a leaf."""

    feature: int = LEAF
    threshold: float = 0.0
    missing_left: bool = False
    right: int = 0
    share: float = 0.0
    value: float = 0.0


@dataclass(frozen=True)
class Forest:
    """T trees with N nodes in all. A row's logit is the sum of the values of its T leaves.

    Each tree is stored depth first, so a split's left child is the node that follows it.
    """

    starts: np.ndarray  # (T + 1,) the root of each tree, and then N
    feature: np.ndarray  # (N,) the column that a split reads, or LEAF
    threshold: np.ndarray  # (N,) a row goes left if its value is at most this
    missing_left: np.ndarray  # (N,) whether a row with no value goes left
    right: np.ndarray  # (N,) how many nodes further on the right child is
    share: np.ndarray  # (N,) the share of the training rows at a split that went left, rounded
    value: np.ndarray  # (N,) at a leaf

    @classmethod
    def of(cls, trees: Sequence[Sequence[Node]]) -> Self:
        """Join trees, each of which is a list of its nodes, depth first."""
        starts = np.cumsum([0, *map(len, trees)])
        by_node = zip(*(node for tree in trees for node in tree), strict=True)
        arrays = zip(TYPES.items(), [starts, *by_node], strict=True)
        return cls(**{name: np.array(array, kind) for (name, kind), array in arrays})

    def check(self, features: int) -> None:
        """Raise `ValueError` unless these are whole trees that read so many columns."""
        starts, *by_node = vars(self).values()
        count = self.feature.size
        typed = all(getattr(self, name).dtype == kind for name, kind in TYPES.items())
        if not typed or starts.ndim != 1 or any(array.shape != (count,) for array in by_node):
            raise ValueError("the arrays of its trees do not match")
        sizes, split = np.diff(starts), self.feature != LEAF
        if not len(sizes) or (starts[0], starts[-1]) != (0, count) or sizes.min() < 1:
            raise ValueError("its trees do not cover their nodes")
        if sizes.max() > MAX_NODES or ((self.feature < LEAF) | (self.feature >= features)).any():
            raise ValueError("a tree is too large, or reads a feature that does not exist")
        ends = np.arange(count) + 1  # of the subtree under each node
        for node in np.flatnonzero(split)[::-1].tolist():
            right = node + int(self.right[node])
            if not node + 1 < right < count or ends[node + 1] != right:
                raise ValueError("a split does not lead to its two children")
            ends[node] = ends[right]
        shares = self.share[split]
        if (ends[starts[:-1]] != starts[1:]).any() or ((shares <= 0) | (shares >= 1)).any():
            raise ValueError("a tree is not whole")
        if np.abs(self.value).max() > 1e6:
            raise ValueError("a leaf is too large")

    @classmethod
    def weighted_sum(
        cls, forests: Sequence[Self], weights: Sequence[float], columns: Sequence[np.ndarray]
    ) -> Self:
        """Join forests into one. `columns` gives, for each, where its own features now are."""
        sizes = np.concatenate([[0], *(np.diff(forest.starts) for forest in forests)])
        parts = {array.name: [getattr(f, array.name) for f in forests] for array in fields(cls)}
        parts["starts"] = [sizes.cumsum()]
        parts["feature"] = [
            np.r_[c, LEAF][f.feature] for f, c in zip(forests, columns, strict=True)
        ]
        parts["value"] = [f.value * weight for f, weight in zip(forests, weights, strict=True)]
        return cls(**{n: np.concatenate([[], *each]).astype(TYPES[n]) for n, each in parts.items()})

    def shifted(self, shift: float) -> Self:
        """Return the forest with `shift` added to every logit, in the leaves of its first tree."""
        first = (np.arange(len(self.value)) < self.starts[1]) & (self.feature == LEAF)
        return replace(self, value=self.value + shift * first)

    def logits(self, rows: np.ndarray) -> np.ndarray:
        """Return the (N,) logits of (N, L) float32 features."""
        splits = self.feature, self.threshold, self.missing_left, self.right
        return _sum_leaves(np.ascontiguousarray(rows), self.starts, *splits, self.value)


@kernel
def _sum_leaves(
    rows: np.ndarray,
    starts: np.ndarray,
    feature: np.ndarray,
    threshold: np.ndarray,
    missing_left: np.ndarray,
    right: np.ndarray,
    value: np.ndarray,
) -> np.ndarray:
    """Try every split on a whole block of rows, which is quicker than following each row alone,
    because the processor has no branches to guess."""
    logits, at = np.zeros(len(rows)), np.empty(BLOCK, np.int32)
    for first in range(0, len(rows), BLOCK):
        block = np.ascontiguousarray(rows[first : first + BLOCK].T)
        count = block.shape[1]
        for tree in range(len(starts) - 1):
            at[:] = starts[tree]
            for node in range(starts[tree], starts[tree + 1]):
                if feature[node] == LEAF:
                    continue
                x, limit = block[feature[node]], threshold[node]
                here, low, high = np.int32(node), np.int32(node + 1), np.int32(node + right[node])
                if missing_left[node]:
                    for i in range(count):
                        at[i] = (high if x[i] > limit else low) if at[i] == here else at[i]
                else:
                    for i in range(count):
                        at[i] = (low if x[i] <= limit else high) if at[i] == here else at[i]
            for i in range(count):
                logits[first + i] += value[at[i]]
    return logits


def forest_in_graph(graph: "Graph", rows: str, forest: Forest) -> str:
    """Write the forest into an ONNX graph, and return the (N, 1) logits."""
    sizes, leaf = np.diff(forest.starts), forest.feature == LEAF
    tree = np.repeat(np.arange(len(sizes)), sizes)
    node = np.arange(len(tree)) - forest.starts[tree]
    attributes = {
        "nodes_treeids": tree,
        "nodes_nodeids": node,
        "nodes_modes": np.where(leaf, "LEAF", "BRANCH_LEQ"),
        "nodes_featureids": forest.feature.clip(0),
        "nodes_values": forest.threshold,
        "nodes_missing_value_tracks_true": forest.missing_left.astype(int),
        "nodes_truenodeids": np.where(leaf, 0, node + 1),
        "nodes_falsenodeids": np.where(leaf, 0, node + forest.right),
        "target_treeids": tree[leaf],
        "target_nodeids": node[leaf],
        "target_ids": np.zeros(leaf.sum(), int),
        "target_weights": forest.value[leaf],
    }
    lists = {name: array.tolist() for name, array in attributes.items()}
    logits = graph("TreeEnsembleRegressor", rows, domain="ai.onnx.ml", n_targets=1, **lists)
    return graph.cast(logits, np.float64)


DEEPEST = MAX_NODES // 2 + 1


def shapley_values(forest: Forest, rows: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the mean logit in training, and the (N, L) values that add up to the rest."""
    longest = min(DEEPEST, int(np.diff(forest.starts).max(initial=0)) // 2 + 1)
    # A Shapley weight is the integral of tᵏ(1 − t)ⁿ⁻ᵏ⁻¹, for which this quadrature is exact.
    points, weights = np.polynomial.legendre.leggauss(longest // 2 + 1)
    values = np.zeros(rows.shape)
    arrays = forest.feature, forest.threshold, forest.missing_left, forest.right, forest.share
    base = _add_leaves(
        rows, forest.starts, *arrays, forest.value, (points + 1) / 2, weights / 2, values
    )
    return base, values


@kernel
def _add_leaves(
    rows: np.ndarray,
    starts: np.ndarray,
    feature: np.ndarray,
    threshold: np.ndarray,
    missing_left: np.ndarray,
    right: np.ndarray,
    share: np.ndarray,
    value: np.ndarray,
    points: np.ndarray,
    weights: np.ndarray,
    out: np.ndarray,
) -> float:
    """Add each leaf's part to `out`, and return the mean logit.

    For each feature on the path to a leaf, `reach` is the share of training that passes its splits
    and `passes` is whether the row does.
    """
    base, read, reach = 0.0, np.empty(DEEPEST, np.int64), np.empty(DEEPEST)
    passes = np.empty((DEEPEST, len(rows)))
    for tree in range(len(starts) - 1):
        for leaf in range(starts[tree], starts[tree + 1]):
            if feature[leaf] != LEAF:
                continue
            node, count = starts[tree], 0
            while node != leaf:
                left, slot = leaf < node + right[node], 0
                while slot < count and read[slot] != feature[node]:
                    slot += 1
                if slot == count:
                    read[slot], reach[slot], passes[slot] = feature[node], 1.0, 1.0
                    count += 1
                reach[slot] *= np.float64(share[node]) if left else 1 - np.float64(share[node])
                for i in range(len(rows)):
                    x = rows[i, feature[node]]
                    if (missing_left[node] if np.isnan(x) else x <= threshold[node]) != left:
                        passes[slot, i] = 0.0
                node += 1 if left else right[node]
            base += value[leaf] * reach[:count].prod()
            for i in range(len(rows)):
                for k in range(len(points)):
                    product = value[leaf] * weights[k]
                    for slot in range(count):
                        product *= reach[slot] + points[k] * (passes[slot, i] - reach[slot])
                    for slot in range(count):
                        gap = passes[slot, i] - reach[slot]
                        out[i, read[slot]] += product * gap / (reach[slot] + points[k] * gap)
    return base
