"""Average tensors as Flower's FedAvg does."""

from collections.abc import Sequence

from flwr.app import Array, ArrayRecord, MetricRecord, RecordDict
from flwr.serverapp.strategy.strategy_utils import aggregate_arrayrecords

from secondsite.federation.coordinator import Tensors


def fedavg(each: Sequence[Tensors], weights: Sequence[int]) -> Tensors:
    """Return the weighted mean of each tensor.

    Only the strategy's aggregation is used. Its own loop would pass over a node that fails, where
    we must name it.
    """
    replies = []
    for tensors, weight in zip(each, weights, strict=True):
        arrays = ArrayRecord({name: Array(tensor) for name, tensor in tensors.items()})
        replies.append(RecordDict({"arrays": arrays, "metrics": MetricRecord({"size": weight})}))
    return {name: mean.numpy() for name, mean in aggregate_arrayrecords(replies, "size").items()}
