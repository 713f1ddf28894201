"""A model that is only a linear head, for features that somebody else's backbone has made."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl

from secondsite.errors import InputError, listed
from secondsite.learners.abilities import Prunable
from secondsite.learners.card import Card, stored_card
from secondsite.metrics.sample import Outcome
from secondsite.notices import notice
from secondsite.pruning.heads import (
    LinearHead,
    linear_head,
    masked_logits,
    outcome_of,
    with_one_output,
)
from secondsite.sites.features import Arrays, FeatureRows, features_path, read_features
from secondsite.sites.site import Reader, Site, site_name
from secondsite.storage.model_file import ModelFile
from secondsite.tables.labels import binary_labels
from secondsite.tables.table import Table

WEIGHT_NAMES = ("weight", "W", "coef", "coef_")
BIAS_NAMES = ("bias", "b", "intercept", "intercept_")


class LinearHeadModel(Prunable):
    """A linear head. A binary one has a single output.

    `classes` are spelled as in the labels, and are in the order of the head's original outputs.
    """

    kind = "head"
    description = "a bare head"

    def __init__(self, head: LinearHead, mask: np.ndarray, classes: np.ndarray, card: Card) -> None:
        self._head, self._mask, self.classes, self.card = head, mask, classes, card

    @property
    def head(self) -> LinearHead:
        return self._head

    @property
    def mask(self) -> np.ndarray:
        return self._mask

    def replace_head(self, head: LinearHead, mask: np.ndarray) -> None:
        self._head, self._mask = head, mask

    def reader(self, by: Sequence[str]) -> Reader[FeatureRows]:
        def read(source: Any) -> list[Site[FeatureRows]]:
            path = features_path(source)
            rows, split = read_features(path, self.card.outcome, self.classes, by)
            return [Site(site_name(path), str(path), rows, given_split=split)]

        return read

    def set_positive(self, positive: str) -> None:
        """The event was fixed when the head was imported, so only the same one is accepted."""
        if (names := self.card.outcome.names) != (positive,):
            raise InputError(f"The model predicts {listed(names)}. Leave `positive` out.")

    def check_site(self, site: Site[FeatureRows]) -> None:
        try:
            linear_head(self.head.weight, self.head.bias, site.data.features.shape[1])
        except InputError as error:
            raise InputError(f"{site.source}: {error}") from None

    def features(self, data: FeatureRows) -> np.ndarray:
        return data.features if self.mask.all() else data.features * self.mask

    def logits(self, data: FeatureRows) -> np.ndarray:
        return masked_logits(self.head, data.features, self.mask)

    def settings(self) -> dict[str, object]:
        return {"model": f"a linear head on {len(self.mask):,} features"}

    def to_file(self) -> ModelFile:
        tensors = {"weight": self.head.weight, "bias": self.head.bias, "mask": self.mask}
        details = {"classes": self.classes.tolist(), "card": asdict(self.card)}
        return ModelFile(self.kind, tensors, details)

    @classmethod
    def from_file(cls, file: ModelFile, device: str) -> Self:
        mask, classes = file.tensors["mask"], np.array(file.details["classes"])
        head = linear_head(file.tensors["weight"], file.tensors["bias"], len(mask))
        card = stored_card(file.details["card"])
        outputs = len(card.outcome.names)
        mask_fits = mask.dtype.kind == "b" and mask.ndim == 1
        classes_fit = classes.shape == (max(outputs, 2),) and classes.dtype.kind in "biufU"
        if not (mask_fits and classes_fit and len(head.bias) == outputs):
            raise ValueError("its mask, classes and head do not match")
        return cls(head, mask, classes, card)


def imported_head(
    arrays: Arrays, several_labels: Callable[[], bool], positive: str | None, split_seed: int
) -> LinearHeadModel:
    """Make a model of `weight`, `bias` and optionally `classes`, or of a state dict's only layer.

    `several_labels` tells whether the outputs are separate labels, and not classes.
    """
    layers = [name for name in arrays.names if name.endswith(".weight")]
    weight = arrays.require(*WEIGHT_NAMES, *(layers if len(layers) == 1 else []))
    bias = arrays.find(*BIAS_NAMES, weight.removesuffix("weight") + "bias")
    if not bias:
        notice(f"{arrays.path.name} has no array named bias, so the head's bias is taken as 0.")
    try:
        head = linear_head(arrays[weight], arrays[bias] if bias else None)
    except InputError as error:
        raise InputError(f"{arrays.path}: {error}") from None
    outputs, named = len(head.bias), arrays.find("classes", "classes_")
    classes = arrays[named].ravel() if named else np.arange(max(outputs, 2))
    classes = classes.astype(str) if classes.dtype.kind == "S" else classes
    if len(set(classes.tolist())) != max(outputs, 2) or len(classes) != max(outputs, 2):
        raise InputError(f"{arrays.path}: classes must be {max(outputs, 2)} different names.")
    outcome = outcome_of(several_labels(), outputs, [str(name) for name in classes])
    if outcome.task == "binary" and outputs == 2:
        head = with_one_output(head)
    if outcome.task == "binary" and _event_is_first(arrays.path, classes, positive):
        head, classes = LinearHead(-head.weight, -head.bias), classes[::-1]
        outcome = Outcome("binary", (str(classes[1]),))
    elif outcome.task != "binary" and positive is not None:
        raise InputError(f"{arrays.path} predicts several outcomes. Leave `positive` out.")
    card = Card(split_seed, outcome)
    card.reset_calibration()
    return LinearHeadModel(head, np.ones(head.weight.shape[1], bool), classes, card)


def _event_is_first(path: Path, classes: np.ndarray, positive: str | None) -> bool:
    """Return whether the event is the first class. A binary head's logit is for the second, which
    may be second only by alphabetical order."""
    names = pl.DataFrame({"classes": classes.astype(str)})
    return bool(binary_labels(Table(str(path), names, np.arange(2)), "classes", positive)[0])
