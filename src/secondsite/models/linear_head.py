"""A model that is only a linear head, for features that somebody else's backbone has made."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from pydantic import TypeAdapter

from secondsite.data.arrays import Arrays
from secondsite.data.features import FeatureRows, features_path, read_features
from secondsite.data.site import Site, site_name
from secondsite.data.tables.labels import binary_labels
from secondsite.data.tables.table import Table
from secondsite.errors import InputError
from secondsite.evidence.calibration import Calibration
from secondsite.evidence.outcome import Outcome
from secondsite.models.card import Card, StoredCard
from secondsite.notices import notice
from secondsite.pruning.heads import LinearHead, linear_head, with_one_output
from secondsite.pruning.inputs import masked_logits, outcome_of
from secondsite.storage.model_file import ModelFile, damaged

KIND = "head"
WEIGHT_NAMES, BIAS_NAMES = (
    ("weight", "W", "coef", "coef_"),
    ("bias", "b", "intercept", "intercept_"),
)


@dataclass
class LinearHeadModel:
    head: LinearHead  # with one output if binary
    mask: np.ndarray
    classes: np.ndarray  # as the labels spell them, in the order of the original outputs
    card: Card

    def reader(self, by: Sequence[str]) -> Callable[[Any], list[Site[FeatureRows]]]:
        def read(source: Any) -> list[Site[FeatureRows]]:
            path = features_path(source)
            rows, own_split = read_features(path, self.card.outcome, self.classes, by)
            return [Site(site_name(path), str(path), rows, own_split=own_split)]

        return read

    def meet(self, site: Site[FeatureRows]) -> None:
        try:
            linear_head(self.head.weight, self.head.bias, site.data.features.shape[1])
        except InputError as error:
            raise InputError(f"{site.source}: {error}") from None

    def features(self, data: FeatureRows) -> np.ndarray:
        return data.features if self.mask.all() else data.features * self.mask

    def logits(self, data: FeatureRows) -> np.ndarray:
        return masked_logits(self.head, data.features, self.mask)

    def replace_head(self, head: LinearHead, mask: np.ndarray) -> None:
        self.head, self.mask = head, mask

    def settings(self) -> dict[str, object]:
        return {"model": f"a linear head on {len(self.mask):,} features"}

    def to_file(self) -> ModelFile:
        tensors = {"weight": self.head.weight, "bias": self.head.bias, "mask": self.mask}
        return ModelFile(
            KIND, tensors, {"classes": self.classes.tolist(), "card": asdict(self.card)}
        )


def stored_head(path: Path, file: ModelFile) -> LinearHeadModel:
    try:
        mask, classes = file.tensors["mask"], np.array(file.details["classes"])
        head = linear_head(file.tensors["weight"], file.tensors["bias"], len(mask))
        card: Card = TypeAdapter(StoredCard).validate_python(file.details["card"])
        outputs = len(card.outcome.names)
        found = (
            mask.dtype.kind,
            mask.ndim,
            len(head.bias),
            classes.shape,
            classes.dtype.kind in "biufU",
        )
        if not file.is_finite() or found != ("b", 1, outputs, (max(outputs, 2),), True):
            raise ValueError("its mask, classes and head do not match, or are not finite")
        return LinearHeadModel(head, mask, classes, card)
    except (KeyError, TypeError, ValueError) as error:
        raise damaged(path, error) from None


def imported_head(
    arrays: Arrays, several_labels: Callable[[], bool], positive: str | None, split_seed: int
) -> LinearHeadModel:
    """From `weight`, `bias` and optionally `classes`, or from a state dict's only layer."""
    layers = [name for name in arrays.names if name.endswith(".weight")]
    weight = arrays.require(*WEIGHT_NAMES, *layers * (len(layers) == 1))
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
        raise InputError(f"{arrays.path} predicts several outcomes. Leave --positive out.")
    card = Card(split_seed, outcome, (Calibration(),) * len(outcome.names))
    card.threshold = card.threshold if outcome.task == "binary" else None
    return LinearHeadModel(head, np.ones(head.weight.shape[1], bool), classes, card)


def _event_is_first(path: Path, classes: np.ndarray, positive: str | None) -> bool:
    """A binary head's logit is for its second class, which the alphabet may have put there."""
    names = pl.DataFrame({"classes": classes.astype(str)})
    return bool(binary_labels(Table(str(path), names, np.arange(2)), "classes", positive)[0])
