"""Export any torch module as an ONNX graph."""

import contextlib
import io
import logging
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from secondsite.errors import InputError


def onnx_bytes(
    module: nn.Module,
    examples: Mapping[str, Tensor],
    outputs: Sequence[str],
    description: Mapping[str, str],
    name: str,
) -> bytes:
    """Return the content of an ONNX file that computes the module.

    `examples` gives each input's name and a sample value, whose first axis may have any length in
    the file. `description` becomes the file's metadata, and `name` is what an error calls the
    model.
    """
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        try:
            program: Any = torch.onnx.export(
                module,
                tuple(examples.values()),
                input_names=list(examples),
                output_names=list(outputs),
                dynamic_shapes=({0: torch.export.Dim.DYNAMIC},) * len(examples),
                dynamo=True,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).splitlines()[0][:200]
            raise InputError(f"PyTorch cannot write {name} as ONNX: {cause}") from None
    inner = (value for node in program.model.graph for value in node.outputs)
    # The exporter names a value after its operation, such as "mean", which may clash with ours.
    for value in inner:
        if value.name in (*examples, *outputs) and not value.is_graph_output():
            value.name = f"inner_{value.name}"
    graph = program.model_proto
    for body in (graph.graph, *graph.functions):
        _drop_traces(body)
    for key, value in description.items():
        graph.metadata_props.add(key=key, value=value)
    return graph.SerializeToString()


def _drop_traces(body: Any) -> None:
    """Remove the exporter's stack traces, which hold this machine's paths, from every branch."""
    del body.metadata_props[:]
    for node in body.node:
        del node.metadata_props[:]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _drop_traces(attribute.g)
