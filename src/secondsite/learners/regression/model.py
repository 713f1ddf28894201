"""The regression as a kind of model: what it predicts, which sites it takes and how it is stored.

The modules that fit and describe it build on this class, so the methods that call them import them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from pydantic import TypeAdapter

from secondsite.disclosure import rounded_down
from secondsite.errors import InputError
from secondsite.learners.abilities import AnyHorizon, Contributions, Summable
from secondsite.learners.base import PlannedVisit
from secondsite.learners.card import Card, Count, StoredCard
from secondsite.learners.options import TrainOptions
from secondsite.learners.regression.design import LARGEST, Design, Input
from secondsite.learners.regression.hazards import LEAST_RISK, Hazards
from secondsite.learners.regression.likelihood import Term
from secondsite.learners.regression.survey import SurveySums, common_names
from secondsite.learners.site_checks import note_differences, note_unknown, require_shared
from secondsite.learners.sums import Totals
from secondsite.learners.tabular.model import TabularModel
from secondsite.learners.tabular.summaries import Feature
from secondsite.learners.variables import Variable
from secondsite.metrics.special import logit
from secondsite.notices import notice
from secondsite.sites.records.follow_up import event_within
from secondsite.sites.records.stays import LEVEL_MARK, Stays, category
from secondsite.sites.site import Site, SiteFragment, digests_in
from secondsite.storage.checkpoints import EpochFile
from secondsite.storage.model_file import ModelFile

if TYPE_CHECKING:
    from secondsite.learners.tabular.onnx_builder import Graph


@dataclass(frozen=True)
class Stop:
    """A fragment whose term is in the model."""

    name: str
    key: str  # its `public_digest`, by which it is known when it returns
    joint: bool = False  # whether its term was made to be hidden only in a total


@dataclass(frozen=True)
class _Details:
    """The JSON of a regression's model file. `Regression` has the same fields."""

    card: StoredCard
    ridge: float
    inputs: tuple[Input, ...]
    variables: tuple[Variable, ...]
    stops: tuple[Stop, ...]
    patients: Count
    events: Count
    followed: float
    clustered: bool
    withheld: tuple[Count, ...]
    hazards: Hazards | None = None


@dataclass
class RegressionModel(TabularModel, Summable, AnyHorizon):
    """A ridge regression with restricted cubic splines: logistic or, with follow-up, of hazards.

    Attributes:
        hazards: The layout of the parameters, if the sites give follow-up.
        parameters: All the parameters, in the features' own units.
        parameter_covariance: Their covariance within each variable, and 0 between variables. The
            whole matrix would give the sums away.
        total: The sums, for scaled columns, by which further sites can be added. There are none if
            they could not be hidden.
        left_at: The scaled parameters at which each stop made its term.
        events: The training patients with the event.
        followed: The hours up to which it has learned from follow-up.
        clustered: Whether a patient had several rows at its first sites.
        withheld: The columns that rest on fewer patients than a report may show.
    """

    kind = "regression"
    description = "a regression"
    title = "Regression validation report"
    baseline = (
        "A contribution is the sum of a variable's terms in the risk equation. It is 0 at the "
        "variable's centre, or in its reference category."
    )

    card: Card
    ridge: float = 0.0
    design: Design = Design(())  # noqa: RUF009
    known: tuple[Variable, ...] = ()
    hazards: Hazards | None = None
    stops: tuple[Stop, ...] = ()
    patients: int = 0
    events: int = 0
    followed: float = 0.0
    clustered: bool = False
    withheld: tuple[int, ...] = ()
    parameters: np.ndarray = field(default_factory=lambda: np.zeros(1))
    parameter_covariance: np.ndarray = field(default_factory=lambda: np.zeros((1, 1)))
    total: Term | None = None
    left_at: np.ndarray = field(default_factory=lambda: np.empty((0, 1)))
    _names: list[str] | None = None  # that a consortium has agreed on; never stored

    @property
    def variables(self) -> Sequence[Variable]:
        return self.known

    @property
    def features(self) -> list[Feature]:
        return self.design.features

    @property
    def scales(self) -> np.ndarray:
        """The scale of every parameter."""
        return self.hazards.spread(self.design.scales, 1.0) if self.hazards else self.design.scales

    def released_counts(self) -> tuple[int, int]:
        """Return its patients and events. If the card's are rounded, so are these, or the small
        counts of the other parts would follow from Table 1."""
        whole, card = self.card.development, self.card
        step = max(card.min_patients, card.min_cell_count) if whole and whole.rounded else 1
        return rounded_down(self.patients, step), rounded_down(self.events, step)

    def set_fit(self, beta: np.ndarray, covariance: np.ndarray) -> None:
        """Take on the parameters of scaled columns, and their covariance."""
        kinds = ["", *(category(feature.variable) for feature in self.features)]
        variable = np.unique(kinds, return_inverse=True)[1][self.design.owners + 1]
        alike = np.eye(len(beta), dtype=bool)
        alike[: len(variable), : len(variable)] = variable[:, None] == variable
        self.parameters = beta / self.scales
        self.parameter_covariance = covariance * alike / np.outer(self.scales, self.scales)

    @property
    def coefficients(self) -> np.ndarray:
        """The coefficient of each column in the logit, or in the log hazard of the event."""
        return self.parameters[: len(self.design.owners)]

    @property
    def covariance(self) -> np.ndarray:
        return self.parameter_covariance[: len(self.design.owners), : len(self.design.owners)]

    def set_horizon(self, hours: float) -> None:
        target = self.card.target
        assert target is not None
        if hours > self.followed:
            raise InputError(
                f"`horizon` is past all the follow-up that the model learned from, which is about "
                f"{self.followed / target.unit:.3g} {target.time_unit or 'units'} at most."
            )
        words = event_within(hours, target.time_unit)
        self.card.target = replace(target, horizon=hours, words=words)

    @property
    def fits_calibration(self) -> bool:
        """The fit to a cohort is calibrated as it is. The strong penalty on a time series shrinks
        the risks towards their mean, which a calibration undoes."""
        return self.card.step is not None

    def feature_logits(self, rows: np.ndarray) -> np.ndarray:
        columns, target = self.design.columns(rows), self.card.target
        if not (self.hazards and target and target.horizon):
            return columns @ self.coefficients
        risks = self.hazards.risks(columns, self.parameters, target.horizon)
        return logit(risks.clip(LEAST_RISK, 1 - LEAST_RISK))

    def contributions(self, data: Stays, chosen: np.ndarray) -> Contributions:
        found = super().contributions(data, chosen)
        if not self.hazards:
            return found
        meaning = (
            "A contribution is the sum of a variable's terms in the log hazard of the event. It is "
            "0 at the variable's centre, or in its reference category."
        )
        return replace(found, base=None, meaning=meaning)

    def feature_contributions(self, rows: np.ndarray) -> tuple[float, np.ndarray]:
        design, beta = self.design, self.coefficients
        weights = beta[:, None] * (design.owners[:, None] == np.arange(len(design.inputs)))
        centred = design.columns(design.bounds[:1])
        return float(centred[0] @ beta), (design.columns(rows) - centred) @ weights

    def add_to_graph(self, graph: "Graph", rows: str) -> str:
        from secondsite.learners.regression.export import equation_in_graph, hazards_in_graph

        if self.hazards:
            return hazards_in_graph(graph, rows, self.design, self.hazards, self.parameters)
        return equation_in_graph(graph, rows, self.design, self.coefficients)

    @classmethod
    def create(
        cls, first: SiteFragment[Stays], card: Card, options: TrainOptions, device: str
    ) -> Self:
        return cls(card)

    @classmethod
    def needs_tune_part(cls, card: Card) -> bool:
        return card.step is not None

    def refitted_to(self, sites: Sequence[SiteFragment[Stays]]) -> Self:
        from secondsite.learners.regression.fit import fit_here

        fit_here(model := type(self)(replace(self.card)), sites, kept=False)
        return model

    def check_sites(self, training: Sequence[SiteFragment], external: Sequence[Site]) -> None:
        super().check_sites(training, external)
        for fragment in training:
            self.earlier_stop(fragment)
        for site in external:
            require_shared(self.known, site.data, site.name)

    def require_sums(self) -> None:
        if self.stops and self.total is None:
            raise InputError(
                "No site can be added to `from_model`, because its file holds the coefficients "
                "without the sums behind them. Those could have given away a patient's row: it had "
                "too few patients for its terms, or was made by secondsite 0.2.0 or earlier. Train "
                "at all the sites afresh, in one run or with `federate`."
            )

    def check_site(self, site: Site[Stays]) -> None:
        super().check_site(site)
        self._note_limits(site.data, site.name)

    def _note_limits(self, stays: Stays, site: str) -> None:
        """Give a notice of a cohort's values that the limits change, such as a 9 among 0 and 1."""
        limited = [own for own in self.design.inputs if own.limits and not stays.target.timed]
        for own, column in zip(
            limited, stays.columns([o.feature.variable for o in limited]), strict=True
        ):
            low, high = np.array(own.limits, np.float32)
            values = stays.column(column) if column >= 0 else np.empty(0)
            if count := np.count_nonzero((values < low) | (values > high)):
                notice(
                    f"{site}: {count:,} value(s) of {own.feature.variable} lie outside {low:g} to "
                    f"{high:g}, and count as the nearer of the two. If they are codes, list them "
                    "under missing in site.toml.",
                    site,
                )

    def stop_of(self, name: str, key: str) -> Stop | None:
        """Return the stop that has these rows, under this name or under one that is now free."""
        found = [stop for stop in self.stops if stop.key == key]
        if any(stop.name == name for stop in self.stops):
            found = [stop for stop in found if stop.name == name]
        return next(iter(found), None)

    def earlier_stop(self, fragment: SiteFragment[Stays]) -> Stop | None:
        """Return a returning fragment's stop, and refuse a fragment that has changed.

        An earlier term can be taken out only with the very rows that made it.
        """
        if not self.stops:
            return None
        if stop := self.stop_of(fragment.name, fragment.public_digest):
            return stop
        if {site.digest for site in self.card.sites} & digests_in(fragment.key):
            raise InputError(
                f"The model has learned from the data of {fragment.name}, but with another split, "
                "`fragments` or `pooled=True`, so its earlier term cannot be replaced. Give the "
                "same, and the rows in the same order if they have no ids."
            )
        if fragment.name in {stop.name for stop in self.stops} | {s.name for s in self.card.sites}:
            raise InputError(
                f"The model has a term from a site named {fragment.name} with other data, and only "
                "that data can take it out. If this is another hospital, give it a name of its "
                "own in site.toml. If its data has changed, train the model afresh."
            )
        return None

    def fit_site(self, visit: PlannedVisit, checkpoint: EpochFile | None) -> None:
        from secondsite.learners.regression.fit import fit_here

        fragments, adding = [visit.fragment, *visit.others], bool(self.stops)
        fit_here(self, fragments, kept=True)
        for fragment in fragments:
            note_differences(self.known, fragment.train, fragment.name)
            self._note_limits(fragment.train, fragment.name)
            if adding:
                note_unknown(self.known, fragment.train, fragment.name)

    def contributor(self, fragment: SiteFragment[Stays]) -> object:
        from secondsite.learners.regression.fit import FragmentSums

        return FragmentSums(self, fragment)

    def agree_on_variables(self, totals: Totals) -> bool:
        """A variable that has only numbers at one hospital may be a category at the others."""
        if self.stops:
            return True
        names = common_names(totals, self.card.min_patients)
        if totals(SurveySums.read_as_numbers, names).any():
            self.known = tuple(Variable(name) for name in names if LEVEL_MARK in name)
            return False
        self._names = names
        return True

    def fit_totals(self, totals: Totals, fragments: Mapping[str, str], *, alone: bool) -> None:
        from secondsite.learners.regression.fit import add_sites, fit_new

        if self.stops:
            add_sites(self, totals, fragments)
        else:
            fit_new(self, totals, fragments, names=self._names, alone=alone)

    def keep_the_rule(self) -> None:
        from secondsite.learners.regression.version1 import without_rare_terms

        without_rare_terms(self)

    def settings(self) -> dict[str, object]:
        kind = "hazard" if self.hazards else "logistic"
        return {
            "model": f"ridge {kind} regression with restricted cubic splines",
            **self.input_settings(),
            "coefficients": len(self.design.owners),
            "ridge": self.ridge,
            "training_patients": self.released_counts()[0],
        }

    def to_file(self) -> ModelFile:
        stored: dict[str, Any] = vars(self) | {
            "inputs": self.design.inputs,
            "variables": self.known,
        }
        stored["patients"], stored["events"] = self.released_counts()
        details = _Details(*(stored[key.name] for key in fields(_Details)))
        tensors = {"parameters": self.parameters, "covariance": self.parameter_covariance}
        if self.total:
            tensors |= vars(self.total) | {"left_at": self.left_at}
        plain = _DETAILS.dump_python(
            details, mode="json", exclude=None if self.hazards else {"hazards"}
        )
        return ModelFile(self.kind, tensors, plain)

    @classmethod
    def from_file(cls, file: ModelFile, device: str) -> Self:
        from secondsite.learners.regression.version1 import upgraded_details

        is_old = "summaries" in file.details
        details = _DETAILS.validate_python(upgraded_details(file) if is_old else file.details)
        stored = dict(vars(details))
        model = cls(design=Design(stored.pop("inputs")), known=stored.pop("variables"), **stored)
        hazards, target, columns = model.hazards, model.card.target, len(model.design.owners)
        if len({feature.key for feature in model.features}) < len(model.features):
            raise ValueError("it has a predictor twice")
        if max(model.withheld, default=0) >= columns or (hazards and hazards.columns != columns):
            raise ValueError("its columns do not fit its predictors")
        if model.stops and bool(hazards) != bool(target and target.horizon):
            raise ValueError("its hazards do not fit its outcome")
        with np.errstate(all="ignore"):
            model._take_tensors(file.tensors, is_old=is_old)
            if not np.abs(model.parameters).max() < LARGEST:
                raise ValueError("its coefficients are too large")
        return model

    def _take_tensors(self, tensors: dict[str, np.ndarray], *, is_old: bool) -> None:
        """A file of format version 1 has only the sums, from which its parameters follow."""
        count, has_sums = len(self.scales), is_old or "precision" in tensors
        square, shapes = (count, count), dict[str, tuple[int, ...]]()
        if has_sums:
            shapes |= {"precision": square, "information": (count,), "variability": square}
            shapes |= {"left_at": (len(self.stops), count)}
        if not is_old:
            shapes |= {"parameters": (count,), "covariance": square}
        found = {name: array.shape for name, array in tensors.items() if array.dtype == np.float64}
        if found != shapes:
            raise ValueError("its sums do not fit its predictors")
        if has_sums:
            self.total = Term(*(tensors[key.name] for key in fields(Term)))
            self.left_at = tensors["left_at"]
            np.linalg.cholesky(self.total.precision)  # a ValueError if no fit could have made it
        if is_old and self.total:
            self.set_fit(self.total.mean(), self.total.covariance())
        else:
            self.parameters = tensors["parameters"]
            self.parameter_covariance = tensors["covariance"]


_DETAILS = TypeAdapter(_Details)
