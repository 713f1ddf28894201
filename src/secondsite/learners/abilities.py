"""What only some kinds of model can do. A command that serves several asks for the ability."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from secondsite.errors import InputError
from secondsite.learners.base import Model, Trainable
from secondsite.metrics.sums import Totals, totals_of
from secondsite.pruning.heads import LinearHead
from secondsite.sites.site import SiteFragment

if TYPE_CHECKING:
    from secondsite.training import Recipe


class Summable(Trainable):
    """A model that is fitted to totals over all its sites at once, which a consortium masks."""

    @abstractmethod
    def contributor(self, fragment: SiteFragment) -> object:
        """Return the object that adds up one hospital's part of the totals."""

    @abstractmethod
    def agree_on_variables(self, totals: Totals) -> bool:
        """Find the variables of a new model, and return whether the hospitals have read them alike.
        If not, they will once they have read their data again with this model's reader."""

    @abstractmethod
    def fit_totals(self, totals: Totals, fragments: Mapping[str, str], *, alone: bool) -> None:
        """Fit the model. `fragments` has the `public_digest` of each training part, by its name.

        With `alone`, each hospital's part can be worked out, and must keep the rule by itself.
        """

    @abstractmethod
    def require_sums(self) -> None:
        """Refuse a trained model to which no site can be added."""


class Prunable(Model):
    """A model whose logits are a linear head on features, so that `prune` can drop some."""

    @property
    @abstractmethod
    def head(self) -> LinearHead:
        """The linear layer from the features to the logits."""

    @property
    @abstractmethod
    def mask(self) -> np.ndarray:
        """The (L,) flags of the features that are still in use."""

    @abstractmethod
    def features(self, data: Any) -> np.ndarray:
        """Return the (N, L) features that the head reads, with 0 for those that are masked."""

    def features_under(self, data: Any, head: LinearHead, mask: np.ndarray) -> np.ndarray | None:
        """Return the features that this other head and mask would be given, or None if the head
        has no say in the features."""
        return None

    def keeping_features(self) -> AbstractContextManager[None]:
        """Return a block within which the model may keep in memory what it reads again."""
        return nullcontext()

    @abstractmethod
    def replace_head(self, head: LinearHead, mask: np.ndarray) -> None:
        """Take on the head and the mask that pruning has chosen."""


@dataclass(frozen=True)
class OnnxFile:
    """A model in the ONNX format, checked with ONNX Runtime."""

    content: bytes
    description: dict[str, str]  # of its inputs and outputs, as in the file's metadata
    largest_gap: float  # between ONNX Runtime's risks and the model's


def agreeing(gap: float, most: float, off: str = "") -> float:
    """Return the gap between an ONNX file's risks and the model's. Refuse the file if that is over
    `most`, or if `off` tells of another output that differs."""
    if off or not gap <= most:
        raise InputError(
            f"ONNX Runtime's risks differ from the model's by up to {gap:.2g}"
            f"{off and f', and {off}'}. Nothing was written. Upgrade the extra 'onnx'."
        )
    return gap


def onnx_runner(content: bytes) -> Callable[[dict[str, np.ndarray]], list[np.ndarray]]:
    """Return a function that runs an ONNX file on its named inputs, and gives all its outputs."""
    from onnxruntime import InferenceSession

    return partial(InferenceSession(content, providers=["CPUExecutionProvider"]).run, None)


class Exportable(Model):
    """A model that `export` can write as ONNX."""

    @abstractmethod
    def to_onnx(self) -> OnnxFile:
        """Return the file, or raise `InputError` if ONNX Runtime gives other risks."""


@dataclass(frozen=True)
class Contributions:
    """How far each of V variables moves the logit of N rows, before calibration."""

    variables: list[str]
    values: np.ndarray  # (N, V)
    base: float | None  # what they are added to, to give the logit; None if they do not add up
    meaning: str  # what a contribution is, in words


class Explainable(Model):
    """A model of tables, for which `explain` shows what each variable does to the risk."""

    @abstractmethod
    def contributions(self, data: Any, chosen: np.ndarray) -> Contributions:
        """Return the contributions at the rows in the mask `chosen`."""


class Forecaster(Model):
    """A model that gives forecasts with intervals, which `recalibrate` renews at a new site."""

    @property
    @abstractmethod
    def forecasts(self) -> bool:
        """Whether it has learned to forecast. From a cohort table it learns only a risk."""

    @abstractmethod
    def calibrate_intervals(self, data: Any) -> None:
        """Set the intervals, and how often paths measure each variable, from `data`, which the
        model has not learned from."""

    @property
    @abstractmethod
    def gives_effects(self) -> bool:
        """Whether it gives the effects of treatments, which are corrected from totals."""

    @abstractmethod
    def effect_sums(self, site: SiteFragment) -> object:
        """Return the contributor of a site's sums for that correction."""

    @abstractmethod
    def correct_effects(self, totals: Totals) -> None:
        """Correct each effect from the totals, unless it has a more precise correction already."""

    def correct_effects_at(self, sites: Sequence[SiteFragment]) -> None:
        """Do on one machine just what a consortium of these sites does."""
        if self.gives_effects:
            self.correct_effects(totals_of([self.effect_sums(site) for site in sites]))


class AnyHorizon(Model):
    """A model that, if it has learned from follow-up, gives the risk by any time within that."""

    @abstractmethod
    def set_horizon(self, hours: float) -> None:
        """Give the risk by this time from now on, or refuse a time past all the follow-up."""


class Averageable(Trainable):
    """A model whose tensors can be averaged over hospitals, as FedAvg does."""

    @property
    @abstractmethod
    def recipe(self) -> "Recipe":
        """The settings of its training, from which FedAvg takes the epochs and the seed."""

    @abstractmethod
    def drop_anchor(self) -> None:
        """Estimate and use no Fisher from now on, and keep the shape that can be averaged."""

    @abstractmethod
    def adopt_inputs(self, fragment: SiteFragment) -> None:
        """Take on a fragment's variables and scales without training, so that all copies agree."""

    @abstractmethod
    def add_visits(self, copies: Sequence[Self]) -> None:
        """Record the visits that copies of this model have made since they were copied."""

    def finish_averaging(self, tune: Any) -> None:
        """Renew, on a site's tune part, whatever a final visit sets and averaging has outdated."""
