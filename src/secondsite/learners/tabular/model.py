"""The base of the kinds of model that read summaries of a stay's past, or a cohort's values."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from secondsite.learners.abilities import Contributions, Explainable, Exportable, OnnxFile
from secondsite.learners.base import Trainable
from secondsite.learners.card import Card
from secondsite.learners.site_checks import check_stays
from secondsite.learners.tabular.summaries import Feature, feature_chunks, features_of
from secondsite.learners.variables import Variable, by_variable, updated_variables
from secondsite.notices import keep_notices, notice
from secondsite.parallel import ahead
from secondsite.progress import progress
from secondsite.sites.records.reader import StayReader
from secondsite.sites.records.stays import Stays, step_setting
from secondsite.sites.records.visits import Visits
from secondsite.sites.site import Site, SiteFragment

if TYPE_CHECKING:
    from secondsite.learners.tabular.export import Graph


class FeatureModel(Trainable):
    """A model of a fixed list of features. It needs no torch, and no visit undoes another."""

    data_type = Stays
    forgets = False
    threads: ClassVar[int | None] = None  # that may compute its logits at once; None for any

    @property
    @abstractmethod
    def variables(self) -> Sequence[Variable]:
        """The variables that it reads."""

    @property
    @abstractmethod
    def features(self) -> Sequence[Feature]:
        """The L features that it reads."""

    @abstractmethod
    def feature_logits(self, rows: np.ndarray) -> np.ndarray:
        """Return the (N,) logits for (N, L) features."""

    @classmethod
    def new_reader(cls, card: Card, by: Sequence[str]) -> StayReader:
        return StayReader(card.positive, by, card.step, target=card.target)

    def reader(self, by: Sequence[str]) -> StayReader:
        return replace(self.new_reader(self.card, by), known=[v.name for v in self.variables])

    def check_site(self, site: Site[Stays]) -> None:
        check_stays(self.variables, self.card, site)

    def check_sites(self, training: Sequence[SiteFragment], external: Sequence[Site]) -> None:
        if any(isinstance(f.train, Visits) and f.train.photographed.any() for f in training):
            notice("Only a twin reads the photographs of visits, so this model leaves them out.")

    def logits(self, data: Stays) -> np.ndarray:
        logits, chunks = [np.empty(0)], feature_chunks(data, self.features)
        if not data.target.timed:
            return np.concatenate([*logits, *map(self.feature_logits, chunks)])[:, None]
        with progress("Predicting", len(data.time)) as advance:
            for chunk in ahead(self.feature_logits, chunks, self.threads):
                logits.append(chunk)
                advance(len(chunk))
        return np.concatenate(logits)[:, None]

    def input_settings(self) -> dict[str, object]:
        """Return the settings that describe what the model reads."""
        names, _ = by_variable([variable.name for variable in self.variables])
        return {"inputs": ", ".join(names), **step_setting(self.card.step)}


class TabularModel(FeatureModel, Explainable, Exportable):
    """Such a model whose form we know, so that it can be explained and exported."""

    baseline: ClassVar[str]  # what a contribution of 0 stands for, in words

    @abstractmethod
    def feature_contributions(self, rows: np.ndarray) -> tuple[float, np.ndarray]:
        """Return a baseline and (N, L) contributions, which add up to those logits."""

    @abstractmethod
    def add_to_graph(self, graph: "Graph", rows: str) -> str:
        """Compute the (N, 1) float64 logits of float32 features in an ONNX graph."""

    def contributions(self, data: Stays, chosen: np.ndarray) -> Contributions:
        names, place = by_variable([feature.variable for feature in self.features])
        parts = list(ahead(self.feature_contributions, feature_chunks(data, self.features, chosen)))
        each = np.concatenate([values @ np.eye(len(names))[place] for _, values in parts])
        return Contributions(names, each, parts[0][0], self.baseline)

    def to_onnx(self) -> OnnxFile:
        from secondsite.learners.tabular.export import tabular_as_onnx  # it needs the extra

        return tabular_as_onnx(self)


def site_features(stays: Stays, site: str) -> tuple[list[Variable], list[Feature]]:
    """Return the variables that a site measures, and their features."""
    with keep_notices(quietly=True):  # they tell how a twin's variables change from site to site
        variables = [variable for variable in updated_variables([], stays, site) if variable.stays]
    return variables, features_of(variables, stays.target.timed)


def best_known(variables: Iterable[Variable]) -> list[Variable]:
    """Of several sites' accounts of each variable, keep the one that rests on the most patients."""
    ordered = sorted(variables, key=lambda v: (v.stays, v.name, v.centre, v.spread, v.frequency))
    found = {variable.name.casefold(): variable for variable in ordered}
    return [found[key] for key in sorted(found)]
