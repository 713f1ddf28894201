"""Open the model that a user names, which is one of our files or somebody else's linear head."""

from functools import partial
from pathlib import Path

from secondsite.arguments import MAX_SEED, HoldsModel, Label, ModelSource, Sources
from secondsite.errors import InputError, require_range
from secondsite.learners.base import Model
from secondsite.learners.linear_head import imported_head
from secondsite.learners.registry import load, name_of
from secondsite.sites.features import has_several_labels, open_arrays
from secondsite.sites.sources import first_source
from secondsite.storage.model_file import is_model_file

_TORCH_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin")


def is_ours(given: ModelSource) -> bool:
    """Return whether a model is a fitted learner, a run or a file that secondsite wrote."""
    return isinstance(given, HoldsModel) or is_model_file(Path(name_of(given)))


def open_model(
    given: ModelSource, sites: Sources, positive: Label | None, device: str, seed: int | None = None
) -> Model:
    """Load a model file, or import a head from a file of arrays.

    For such a head, the first of `sites` shows whether its outputs are classes or labels, and
    `seed` sets the split. A model file has both already.
    """
    require_range("seed", seed, 0, MAX_SEED)
    positive = None if positive is None else str(positive)
    if not is_ours(given):
        path = Path(name_of(given))
        if path.suffix.lower() in _TORCH_SUFFIXES:
            raise InputError(
                f"{path} is a PyTorch checkpoint. Make a model of it first: "
                f"secondsite train images SITE --backbone {path} --epochs 0 --out DIR"
            )
        with open_arrays(path) as arrays:
            several_labels = partial(has_several_labels, first_source(sites))
            return imported_head(arrays, several_labels, positive, seed or 0)
    model = load(given, device)
    if positive is not None:
        model.set_positive(positive)
    if seed not in (None, model.card.split_seed):
        raise InputError("The model file fixes the split that it was made on. Leave `seed` out.")
    return model
