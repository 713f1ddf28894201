"""The contract that every kind of model keeps, so that one engine trains and validates them all.

A new kind subclasses `Trainable`, and may add the abilities in `abilities.py`. CONTRIBUTING.md has
the steps. Nothing here imports torch.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from secondsite.calibration.calibrator import Calibrations
from secondsite.errors import InputError
from secondsite.learners.calibration import TuneRows, correct, move_threshold
from secondsite.learners.card import Card
from secondsite.learners.options import Penalties
from secondsite.learners.variables import Variable
from secondsite.notices import notice
from secondsite.sites.photos.photos import Photos
from secondsite.sites.predictions.table import REJECTED, UNFAMILIAR
from secondsite.sites.records.dictionary import Declared
from secondsite.sites.site import Data, Reader, Site, SiteFragment, TrainingReader
from secondsite.storage.checkpoints import EpochFile
from secondsite.storage.model_file import ModelFile


class ClassifierFailed(InputError):
    """A user's classifier raised an error. Its text may quote a value, so no report may have it."""


@dataclass(frozen=True)
class PlannedVisit:
    """One visit of a model to a fragment. The two flags let a model skip work that nothing uses."""

    fragment: SiteFragment
    final: bool = True  # whether the model is kept as it leaves this fragment's site
    fisher_needed: bool = True  # whether a later visit may be anchored by this one's Fisher
    others: Sequence[SiteFragment] = ()  # that a model which learns from totals takes with it


class Predictor(ABC):
    """Anything that gives risks: its logits, calibrated by its card."""

    uses_torch: ClassVar[bool] = False  # if not, it runs on the CPU, whatever `device` says
    prefers_mps: ClassVar[bool] = True  # whether the device 'auto' is an Apple GPU for it
    card: Card

    @abstractmethod
    def logits(self, data: Any) -> np.ndarray:
        """Return the (N, K) logits of the rows of `data`, before calibration."""

    def flags(self, data: Any) -> np.ndarray | None:
        """Return each row's reason not to be judged, as `Predictions.flags` numbers them, or
        None if this model flags nothing."""
        return None

    def rejected(self, data: Data) -> np.ndarray:
        """Return the (N,) mask of the photographs that get no risk, since they are unfamiliar."""
        flags = self.flags(data) if isinstance(data, Photos) else None
        return np.zeros(len(data.label_matrix), bool) if flags is None else flags == UNFAMILIAR

    def accepted_logits(self, data: Data) -> np.ndarray:
        """Return the logits, with NaN for what is `rejected`. Every risk and fit starts here."""
        logits = self.logits(data)
        return (
            np.where(out[:, None], np.nan, logits) if (out := self.rejected(data)).any() else logits
        )

    def imputed_logits(self, data: Any) -> np.ndarray | None:
        """Return the (N, M, K) logits in M imputations of `data`, or None if there are none.

        Only a validation asks for them, since the imputations use the outcome.
        """
        return None

    def check_site(self, site: Site) -> None:
        """Refuse a site that cannot be scored, and give notices of how it differs."""

    def require_defined(self, data: Any, name: str) -> None:
        """Refuse data for which one of the model's terms has no value."""


class Model(Predictor):
    """A model that has a file. This is all that `predict` and `recalibrate` need."""

    kind: ClassVar[str]  # its name in the registry and in its file
    description: ClassVar[str]  # what a message calls it, such as "a twin"
    memorises: ClassVar[bool] = False  # whether its training rows are no guide to its calibration

    @abstractmethod
    def reader(self, by: Sequence[str]) -> Reader:
        """Return a reader of sites for this model, which keeps the subgroup columns `by`."""

    @abstractmethod
    def settings(self) -> dict[str, object]:
        """Return the settings that a report lists."""

    @abstractmethod
    def to_file(self) -> ModelFile:
        """Return all that is needed to predict or to train on, with no patient's row."""

    @classmethod
    @abstractmethod
    def from_file(cls, file: ModelFile, device: str) -> Self:
        """Rebuild the model. Raise `ValueError` or `KeyError` if the file is not sound."""

    def learner_settings(self) -> dict[str, Any]:
        """Return the settings of its learner that the model records, for `load` to restore."""
        return {}

    def set_positive(self, positive: str) -> None:
        """Take the label that stands for the event at the sites that are read next."""
        self.card.positive = positive

    def learned_from(self) -> Sequence[Variable]:
        """Return what its file keeps of the distribution of each variable that it reads."""
        return ()

    @property
    def of_hazard(self) -> bool:
        """Whether an update corrects its log cumulative hazard, and not its logit."""
        return False

    def updated(self, fitted: Calibrations) -> Self:
        """Return a copy whose logits are corrected so. The caller adds that step to its record."""
        (new := copy.copy(self)).card = replace(self.card)
        correct(new.card, fitted)
        move_threshold(new.card, fitted)
        return new

    def keep_the_rule(self) -> None:
        """Take out of a model of format version 1 whatever may rest on too few patients.

        Every command that writes something from a model calls this first, through `shareable`.
        """

    def shareable(self) -> Self:
        """Return the model, after making sure that what is written from it keeps the rule."""
        if self.card.limits is None:
            self.keep_the_rule()
            self.card.keep_the_rule()
        return self


class Fittable(Predictor):
    """Something that is trained site by site. This is all that a study's baseline needs.

    Its methods take the `options` of its own learner, which are a kind of `TrainOptions`.
    """

    forgets: ClassVar[bool] = True  # whether a later visit can undo what an earlier one taught

    @classmethod
    def check_options(cls, options: Any) -> None:
        """Refuse options from which no model can be made, before any data is read."""

    @classmethod
    def declared(cls, options: Any) -> Declared:
        """Return what the options say of a table's columns."""
        return Declared()

    @classmethod
    def preset_penalties(cls, options: Any) -> Penalties:
        """Return the penalties that a new model has unless the options set their weights."""
        return Penalties()

    @classmethod
    @abstractmethod
    def create(cls, first: SiteFragment, card: Card, options: Any, device: str) -> Self:
        """Return an untrained model. `first` is the fragment that it will visit first."""

    def configure(self, options: Any) -> None:
        """Apply the options to a model that has been trained before, or refuse them."""

    def check_sites(self, training: Sequence[SiteFragment], external: Sequence[Site]) -> None:
        """Refuse, before training starts, sites at which training or scoring would fail."""

    def check_enough(self, training: Sequence[SiteFragment]) -> None:
        """Refuse a run whose fragments, all together, have too little to learn from."""

    @abstractmethod
    def fit_site(self, visit: PlannedVisit, checkpoint: EpochFile | None) -> None:
        """Train in place at one fragment. The engine calibrates the model after its last visit.

        A model that trains for long may keep its state in `checkpoint`, and resume from it.
        """

    @classmethod
    def needs_tune_part(cls, card: Card) -> bool:
        """Return whether a model with this card must keep some patients out of its training."""
        return True

    def refitted_to(self, sites: Sequence[SiteFragment]) -> Self | None:
        """Return the uncalibrated model that training at only these of its sites would give.

        Cross-validation asks for it, so that each site's work is done once. It must hold nothing
        of any other site. None means that there is no quicker way than to train afresh.
        """
        return None

    @property
    def fits_calibration(self) -> bool:
        """Whether training ends by fitting an intercept and a slope, and not only a threshold."""
        return True

    def tune_rows(self, site: SiteFragment) -> TuneRows | None:
        """Return a site's tune part as calibration takes it, or None if it would mislead."""
        logits = self.accepted_logits(site.tune)
        if count := self.rejected(site.tune).sum():
            notice(
                f"{site.name}: {count:,} tune photograph(s) are {REJECTED}, so no calibration or "
                "threshold rests on them."
            )
        return TuneRows.of(site.tune, logits, site.train)

    def cross_fitted_rows(
        self, site: SiteFragment, fragments: Sequence[SiteFragment]
    ) -> TuneRows | None:
        """Return a site's tune and training patients, each with the logit of a fit without them.

        Calibration asks for them if the tune parts have too few events. `fragments` are those of
        the site's training part. None means that the model cannot give them cheaply.
        """
        return None


class Trainable(Model, Fittable):
    """A kind of model that `train`, `study` and a consortium can make."""

    title: ClassVar[str]  # of its report
    data_type: ClassVar[type[Data]]  # what its sites hold

    @classmethod
    @abstractmethod
    def new_reader(cls, card: Card, by: Sequence[str]) -> TrainingReader:
        """Return a reader of sites for a model of which only the card exists so far."""

    def reader(self, by: Sequence[str]) -> TrainingReader:
        return self.new_reader(self.card, by)
