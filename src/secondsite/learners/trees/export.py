"""Write a forest into an ONNX graph."""

import numpy as np

from secondsite.learners.tabular.onnx_builder import Graph
from secondsite.learners.trees.forest import LEAF, Forest


def forest_in_graph(graph: Graph, rows: str, forest: Forest) -> str:
    """Return the (N, 1) logits."""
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
