"""The regression as a kind of model: what it reads, how it tours the sites and how it is stored."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Self

import numpy as np
from pydantic import TypeAdapter

from secondsite.data.site import Site, SiteFragment, digests_in
from secondsite.data.stays.follow_up import event_within
from secondsite.data.stays.stays import VISIT, Stays
from secondsite.errors import InputError
from secondsite.evidence.calibration import Calibration
from secondsite.evidence.special import logit
from secondsite.models.abilities import AnyHorizon, Contributions
from secondsite.models.base import PlannedVisit, Supplement
from secondsite.models.card import Card, StoredCard
from secondsite.models.options import TrainOptions
from secondsite.models.regression import relay
from secondsite.models.regression.design import LARGEST, Design, Input, design_of, variables_of
from secondsite.models.regression.disclosure import (
    longest_follow_up,
    note_lone_follow_up,
    require_hidden,
)
from secondsite.models.regression.hazards import LEAST_RISK, STEP_RIDGE, Hazards
from secondsite.models.regression.relay import Term
from secondsite.models.regression.rows import site_rows
from secondsite.models.regression.survey import SiteSummary, distributions, summarise
from secondsite.models.site_checks import note_differences, note_unknown, require_shared
from secondsite.models.tabular.model import TabularModel
from secondsite.models.tabular.summaries import Feature
from secondsite.models.variables import Variable
from secondsite.notices import notice
from secondsite.storage.checkpoints import EpochFile
from secondsite.storage.model_file import ModelFile

if TYPE_CHECKING:
    from secondsite.models.tabular.onnx_builder import Graph

# The weight of the penalty, by the kind of outcome. A time series has hundreds of features, and
# where each step has a label, the rows of a stay largely repeat each other.
RIDGE = {"patient": 1.0, "stay": 300.0, "step": 5000.0, "event": 5000.0}
MOST_RIDGE_OF_VISITS = 1000.0  # a record has far fewer rows than a stay
INTERCEPT_RIDGE = 0.01  # it keeps the intercept finite at a first site with one outcome
MAX_COEFFICIENTS = 2000
SETTLED = 1e-6  # the furthest that a scaled coefficient may be from where any site left it


@dataclass(frozen=True)
class Stop:
    """A fragment whose term is in the model."""

    name: str
    key: str  # the digest of its training rows, from which it can make that term again
    patients: int
    events: int  # its patients with the event
    followed: float = 0.0  # the longest follow-up in hours, rounded up to two digits


@dataclass(frozen=True)
class _Details:
    """The JSON of a regression's model file."""

    card: StoredCard
    ridge: float
    summaries: tuple[SiteSummary, ...]
    inputs: tuple[Input, ...]
    variables: tuple[Variable, ...]
    stops: tuple[Stop, ...]
    visits: int


@dataclass
class Regression(TabularModel, AnyHorizon):
    """A ridge regression with restricted cubic splines: logistic or, with follow-up, of hazards.

    It gathers the sites' summaries until its first visit. That fixes its design, and the summaries
    are dropped. Its total and the β at which each stop left are for scaled columns.
    """

    kind = "regression"
    description = "a regression"
    title = "Regression validation report"
    baseline = (
        "A contribution is the sum of a variable's terms in the risk equation. It is 0 at the "
        "variable's centre, or in its reference category."
    )
    surveys = settles = True

    card: Card
    ridge: float
    summaries: dict[str, SiteSummary] = field(default_factory=dict)
    design: Design = Design(())  # noqa: RUF009
    known: tuple[Variable, ...] = ()
    total: Term = field(default_factory=lambda: Term.prior(np.ones(1)))
    stops: dict[str, tuple[Stop, np.ndarray]] = field(default_factory=dict)  # by name
    visits: int = 0
    _surveyed: bool = True  # whether the design follows from all the summaries
    _made: dict[str, SiteSummary] = field(default_factory=dict)  # by this process; never stored
    _trained_horizon: float | None = None  # once the card has been given another

    @property
    def variables(self) -> Sequence[Variable]:
        return self.known

    @property
    def features(self) -> list[Feature]:
        return [own.feature for own in self.design.inputs]

    @property
    def hazards(self) -> Hazards | None:
        """The layout of the parameters, if the sites give follow-up."""
        if not ((target := self.card.target) and target.horizon):
            return None
        horizon, count = self._trained_horizon or target.horizon, len(self.design.owners)
        return Hazards(horizon, count, bool(target.competing), target.timed)

    @property
    def _scales(self) -> np.ndarray:
        return self.hazards.spread(self.design.scales, 1.0) if self.hazards else self.design.scales

    @property
    def parameters(self) -> np.ndarray:
        """All the parameters, in the features' own units."""
        return self.total.mean() / self._scales

    @property
    def parameter_covariance(self) -> np.ndarray:
        return self.total.covariance() / np.outer(self._scales, self._scales)

    @property
    def coefficients(self) -> np.ndarray:
        """The coefficient of each column in the logit, or in the log hazard of the event."""
        return self.parameters[: len(self.design.owners)]

    @property
    def covariance(self) -> np.ndarray:
        return self.parameter_covariance[: len(self.design.owners), : len(self.design.owners)]

    def set_horizon(self, hours: float) -> None:
        hazards, target = self.hazards, self.card.target
        assert hazards is not None
        assert target is not None
        if hours > (longest := max(stop.followed for stop, _ in self.stops.values())):
            raise InputError(
                f"--horizon is past all the follow-up that the model learned from, which is about "
                f"{longest / target.unit:.3g} {target.time_unit or 'units'} at most."
            )
        words = event_within(hours, target.time_unit)
        self._trained_horizon = hazards.horizon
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
        from secondsite.models.regression.export import equation_in_graph, hazards_in_graph

        if self.hazards:
            return hazards_in_graph(graph, rows, self.design, self.hazards, self.parameters)
        return equation_in_graph(graph, rows, self.design, self.coefficients)

    @classmethod
    def create(
        cls, first: SiteFragment[Stays], card: Card, options: TrainOptions, device: str
    ) -> Self:
        one_row_each = len(first.train.time) == len(first.train)
        ridge = RIDGE["patient" if one_row_each else first.train.target.kind]
        return cls(card, min(ridge, MOST_RIDGE_OF_VISITS) if card.step == VISIT else ridge)

    def survey(self, site: SiteFragment[Stays], *, leaves: bool) -> None:
        self.summaries[site.name], self._surveyed = summarise(site.name, site.train, leaves), False
        self._made[site.name] = self.summaries[site.name]

    @classmethod
    def needs_tune_part(cls, card: Card) -> bool:
        return card.step is not None

    def refitted_to(self, sites: Sequence[SiteFragment[Stays]]) -> Self:
        """Choose the design from these sites' summaries, and fit their pooled rows at one go,
        which is what the tour would end in."""
        summaries = {
            site.name: self._made.get(site.name) or summarise(site.name, site.train, leaves=False)
            for site in sites
        }
        model = type(self)(replace(self.card), self.ridge, summaries, _surveyed=False)
        model.fit_site(PlannedVisit(SiteFragment.pooled(sites)), None)
        return model

    def _finish_survey(self) -> None:
        """Choose the design from the summaries so far, and start from the prior."""
        if self._surveyed:
            return
        found = distributions(list(self.summaries.values()))
        self.design, self._surveyed = design_of(found), True
        count = len(self.design.owners)
        if (size := len(self._scales)) > MAX_COEFFICIENTS:
            raise InputError(
                f"The regression would have {size:,} coefficients; the limit is "
                f"{MAX_COEFFICIENTS:,}. List fewer predictors in site.toml."
            )
        ridge = np.r_[INTERCEPT_RIDGE, np.full(count - 1, self.ridge)]
        self.total = Term.prior(self.hazards.spread(ridge, STEP_RIDGE) if self.hazards else ridge)
        self.known = variables_of(found, self.design)

    def check_sites(self, training: Sequence[SiteFragment], external: Sequence[Site]) -> None:
        super().check_sites(training, external)
        self._finish_survey()
        for fragment in training:
            note_differences(self.known, fragment.train, fragment.name)
            self._note_limits(fragment.train, fragment.name)
        for fragment in training if self.stops else ():
            note_unknown(self.known, fragment.train, fragment.name)
            self._recognise(fragment)
        for site in external:
            require_shared(self.known, site.data, site.name)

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

    def _recognise(self, fragment: SiteFragment[Stays]) -> None:
        """File a returning fragment's stop under its present name, or refuse one that has changed.

        An earlier term can be taken out only with the very rows that made it.
        """
        key, digests = fragment.train.digest(), {site.digest for site in self.card.sites}
        if earlier := [name for name, (stop, _) in self.stops.items() if stop.key == key]:
            name = fragment.name if fragment.name in earlier else earlier[0]
            if name == fragment.name or fragment.name not in self.stops:
                stop, beta = self.stops.pop(name) if name != fragment.name else self.stops[name]
                self.stops[fragment.name] = replace(stop, name=fragment.name), beta
                return
        if digests & digests_in(fragment.key):
            raise InputError(
                f"The model has learned from the data of {fragment.name}, but with another split, "
                "--fragments or --pooled, so its earlier term cannot be replaced. Give the same, "
                "and the rows in the same order if they have no ids."
            )
        if fragment.name in self.stops or fragment.name in (s.name for s in self.card.sites):
            raise InputError(
                f"The model has a term from a site named {fragment.name} with other data, and only "
                "that data can take it out. If this is another hospital, give it a name of its "
                "own in site.toml. If its data has changed, train the model afresh."
            )

    def check_leaving(self, site: SiteFragment[Stays]) -> None:
        self._finish_survey()
        require_hidden(site, len(self.design.owners), self.patients if self.stops else None)
        if self.hazards:
            note_lone_follow_up(site, self.hazards)

    @property
    def patients(self) -> int:
        return sum(stop.patients for stop, _ in self.stops.values())

    def fit_site(self, visit: PlannedVisit, checkpoint: EpochFile | None) -> None:
        self._finish_survey()
        name, train = visit.fragment.name, visit.fragment.train
        rows = site_rows(train, self.design)
        stop, left_at = self.stops.get(name) or (
            Stop(
                name,
                train.digest(),
                rows.patients,
                train.patients_with_event,
                longest_follow_up(train),
            ),
            None,
        )
        self.total, beta = relay.visit(
            self.total, rows, left_at, self.hazards.term_at if self.hazards else relay.term_at
        )
        self.stops[name], self.summaries, self.visits = (stop, beta), {}, self.visits + 1
        if not self.fits_calibration:
            self.card.calibration = (Calibration(),)  # an earlier recalibration no longer fits

    def has_settled(self, fragments: Collection[str]) -> bool:
        """The total is exact where every site's term was made at the coefficients themselves."""
        beta = self.total.mean()
        return all(
            name in self.stops and np.abs(self.stops[name][1] - beta).max() < SETTLED
            for name in fragments
        )

    def describe(self) -> Supplement:
        from secondsite.models.regression.report import regression_supplement

        return regression_supplement(self)

    def settings(self) -> dict[str, object]:
        kind = "hazard" if self.hazards else "logistic"
        return {
            "model": f"ridge {kind} regression with restricted cubic splines",
            **self.input_settings(),
            "coefficients": len(self.design.owners),
            "ridge": self.ridge,
            "training_patients": self.patients,
            "visits": self.visits,
        }

    def to_file(self) -> ModelFile:
        self._finish_survey()
        stops, summaries = tuple(s for s, _ in self.stops.values()), tuple(self.summaries.values())
        details = _Details(
            self.card, self.ridge, summaries, self.design.inputs, self.known, stops, self.visits
        )
        left_at = np.array([beta for _, beta in self.stops.values()])
        tensors = vars(self.total) | {"left_at": left_at.reshape(-1, len(self._scales))}
        return ModelFile(self.kind, tensors, _DETAILS.dump_python(details, mode="json"))

    @classmethod
    def from_file(cls, file: ModelFile, device: str) -> Self:
        details = _DETAILS.validate_python(file.details)
        design, left_at = Design(details.inputs), file.tensors["left_at"]
        total = Term(*(file.tensors[own.name] for own in fields(Term)))
        count = len(cls(details.card, details.ridge, design=design)._scales)
        arrays = *vars(total).values(), left_at
        shapes = (count, count), (count,), (count, count), (len(details.stops), count)
        if [(a.shape, a.dtype) for a in arrays] != [(shape, np.float64) for shape in shapes]:
            raise ValueError("its sums do not fit its predictors")
        np.linalg.cholesky(total.precision)  # it raises a ValueError if no fit could have made it
        if len({feature.key for feature in (own.feature for own in design.inputs)}) < len(
            design.inputs
        ):
            raise ValueError("it has a predictor twice")
        stops = {stop.name: (stop, beta) for stop, beta in zip(details.stops, left_at, strict=True)}
        summaries = {summary.name: summary for summary in details.summaries}
        known = details.variables
        model = cls(
            details.card, details.ridge, summaries, design, known, total, stops, details.visits
        )
        with np.errstate(all="ignore"):
            if not np.abs(model.parameters).max() < LARGEST:
                raise ValueError("its coefficients are too large")
        return model


_DETAILS = TypeAdapter(_Details)
