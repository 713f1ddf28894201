"""Store and load a torch module with its Fisher and its visits, or write it as an ONNX graph."""

import contextlib
import io
import logging
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import polars as pl
import torch
from torch import Tensor, nn

from secondsite.disclosure import rounded_down
from secondsite.errors import InputError
from secondsite.storage.model_file import ModelFile
from secondsite.training.devices import device_of
from secondsite.training.fisher import Anchor
from secondsite.training.fit import Recipe, named_arrays
from secondsite.training.loop import Journey, Visit

LOSS_DIGITS = 4  # the significant digits of a loss in a model's file


def stored_tensors(module: nn.Module, journey: Journey) -> dict[str, np.ndarray]:
    """Return the weights and the Fisher under the names that they have in a model file."""
    return named_arrays({"weights": module.state_dict(), "fisher": journey.anchor.total})


def load_into(module: nn.Module, file: ModelFile, visits: tuple[Visit, ...]) -> Journey:
    """Give the module its stored weights, and return the stored Fisher with these visits.

    Raises `ValueError` or `RuntimeError` if the tensors do not fit the module.
    """
    weights, fisher = (
        {name: torch.from_numpy(a).to(device_of(module)) for name, a in file.group(g).items()}
        for g in ("weights", "fisher")
    )
    expected = module.state_dict()
    for name, tensor in (*weights.items(), *fisher.items()):
        if name not in expected or tensor.dtype != expected[name].dtype:
            raise ValueError(f"its network has no {name} of that type")
    for name, tensor in fisher.items():  # it is smaller if variables were added since
        if not expected[name].ndim:  # a file holds a scalar as one element
            fisher[name] = tensor = tensor.reshape(())
        shapes = tensor.shape, expected[name].shape
        if (tensor < 0).any() or any(a > b for a, b in zip(*shapes, strict=True)):
            raise ValueError(f"its Fisher of {name} does not fit")
    module.load_state_dict(weights)
    return Journey(Anchor(fisher), visits)


def load_if_alike(module: nn.Module, stored: Mapping[str, np.ndarray]) -> list[str]:
    """Give a user's module its stored weights, unless any differ in name, shape or type. Return
    the names of those that do."""
    weights = {name: torch.from_numpy(array) for name, array in stored.items()}
    kept, given = (
        {name: (tensor.dtype, tensor.shape or (1,)) for name, tensor in state.items()}
        for state in (weights, module.state_dict())
    )
    if not (other := [name for name in kept | given if kept.get(name) != given.get(name)]):
        module.load_state_dict(weights)
    return other


def training_settings(recipe: Recipe, journey: Journey) -> dict[str, object]:
    """Return the recipe and the visits as a report lists them."""
    visits = []
    for visit in journey.visits:
        schedule = ", by the short schedule" * ("short schedule" in (visit.applied or ()))
        visits.append(f"{visit.name} (epoch {visit.kept_epoch} of {visit.epochs}{schedule})")
    anchored = ", ".join(recipe.anchored) or "all"
    precision = "where the device has it" if recipe.mixed_precision else "never"
    settings = asdict(recipe)
    del settings["large"], settings["muon"]
    return settings | {
        "anchored": anchored,
        "mixed_precision": precision,
        "visits": "; ".join(visits),
    }


def rounded_visits(
    visits: tuple[Visit, ...], limit: int, first: int = 0, tune_patients: int = 0
) -> tuple[Visit, ...]:
    """Return the visits as a model's file may hold them, changing those from the `first` on.

    Their samples are rounded down, so that they differ by no small number from another count of
    the same site. Their losses are rounded, and the tune losses are withheld if there are under
    `limit` of the `tune_patients`. No model trains on fewer patients than that.
    """
    shown = tune_patients >= limit

    def rounded(visit: Visit) -> Visit:
        losses = tuple(
            (_rounded(train), _rounded(tune) if shown and tune is not None else None)
            for train, tune in visit.losses
        )
        samples, improving = rounded_down(visit.samples, limit), shown and visit.still_improving
        return replace(visit, samples=samples, losses=losses, still_improving=improving)

    return (*visits[:first], *map(rounded, visits[first:]))


def _rounded(loss: float) -> float:
    return float(f"{loss:.{LOSS_DIGITS}g}")


def merged_visits(
    shared: tuple[Visit, ...], copies: Iterable[tuple[Visit, ...]]
) -> tuple[Visit, ...]:
    """Return a model's visits, and after them those that each of its copies has added."""
    return (*shared, *(visit for visits in copies for visit in visits[len(shared) :]))


def numbered_rounds(visits: Iterable[Visit]) -> list[tuple[int, Visit]]:
    """Return each visit that has losses, with the number of times its fragment was visited."""
    counts, numbered = Counter[str](), []
    for visit in visits:
        counts[visit.key] += 1
        numbered.append((counts[visit.key], visit))
    return [(count, visit) for count, visit in numbered if visit.losses]


def history_of(visits: Iterable[Visit]) -> pl.DataFrame:
    """Return a frame with the losses of each epoch at each site or fragment."""
    rows = [
        (visit.name, count, epoch, *losses, epoch == visit.kept_epoch)
        for count, visit in numbered_rounds(visits)
        for epoch, losses in enumerate(visit.losses, 1)
    ]
    columns = {"site": str, "round": int, "epoch": int, "train_loss": float, "tune_loss": float}
    return pl.DataFrame(rows, columns | {"kept": bool}, orient="row")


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
