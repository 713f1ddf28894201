"""What a fitted regression holds, and its equation: the logits, their parts and their ONNX form."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np
from scipy.special import log_expit, logit

from secondsite.disclosure import rounded_down
from secondsite.errors import InputError
from secondsite.learners.abilities import AnyHorizon, Contributions, Summable
from secondsite.learners.card import Card
from secondsite.learners.regression.design import Design, spline_weights
from secondsite.learners.regression.likelihood import LEAST_RISK, MOST_LOG_HAZARD, Hazards, Term
from secondsite.learners.tabular.model import TabularModel
from secondsite.learners.tabular.summaries import Feature
from secondsite.learners.variables import Variable
from secondsite.metrics.calibration import Calibration
from secondsite.sites.records.levels import category
from secondsite.sites.records.outcomes import event_within
from secondsite.sites.records.stays import Stays
from secondsite.sites.site import SiteFragment, digests_in

if TYPE_CHECKING:
    from secondsite.learners.tabular.export import Graph


@dataclass(frozen=True)
class Contributor:
    """A fragment whose term is in the model."""

    name: str
    key: str  # its `public_digest`, by which it is known when it returns
    joint: bool = False  # whether its term was made to be hidden only in a total


@dataclass
class FittedRegression(TabularModel, Summable, AnyHorizon):
    """A ridge regression with restricted cubic splines: logistic or, with follow-up, of hazards.

    Attributes:
        hazards: The layout of the parameters, if the sites give follow-up.
        parameters: All the parameters, in the features' own units.
        parameter_covariance: Their covariance within each variable, and 0 between variables. The
            whole matrix would give the sums away.
        total: The sums, for scaled columns, by which further sites can be added. There are none if
            they could not be hidden.
        left_at: The scaled parameters at which each contributor made its term.
        events: The training patients with the event.
        followed: The hours up to which it has learned from follow-up.
        clustered: Whether a patient had several rows at its first sites.
        withheld: The columns that rest on fewer patients than a report may show.
    """

    baseline = (
        "A contribution is the sum of a variable's terms in the risk equation. It is 0 at the "
        "variable's centre, or in its reference category."
    )

    card: Card
    ridge: float = 0.0
    design: Design = Design(())  # noqa: RUF009
    known: tuple[Variable, ...] = ()
    hazards: Hazards | None = None
    contributors: tuple[Contributor, ...] = ()
    patients: int = 0
    events: int = 0
    followed: float = 0.0
    clustered: bool = False
    withheld: tuple[int, ...] = ()
    parameters: np.ndarray = field(default_factory=lambda: np.zeros(1))
    parameter_covariance: np.ndarray = field(default_factory=lambda: np.zeros((1, 1)))
    total: Term | None = None
    left_at: np.ndarray = field(default_factory=lambda: np.empty((0, 1)))
    _carried: Calibration | None = None  # from its own horizon to another; never stored

    @property
    def _flagged(self) -> set[str]:
        """The variables that have a term for being missing."""
        return {category(i.feature.variable) for i in self.design.inputs if i.flags_missing}

    @property
    def variables(self) -> Sequence[Variable]:
        flagged = self._flagged
        return [replace(one, blanks=category(one.name) in flagged) for one in self.known]

    @property
    def stand_ins(self) -> np.ndarray:
        """The (L,) value that a missing feature counts as when a row is scored.

        That is its centre. The centre of a level or a binary is its reference, so unless a term
        says that it is missing, it counts as its mean.
        """
        flagged = self._flagged
        means = {
            one.name: one.mean
            for one in self.known
            if not one.treatment and category(one.name) not in flagged
        }
        each = (
            (one.centre, means.get(one.feature.variable) if one.feature.summary == "last" else None)
            for one in self.design.inputs
        )
        return np.array([centre if mean is None else mean for centre, mean in each])

    def _columns(self, rows: np.ndarray) -> np.ndarray:
        return self.design.columns(rows, self.stand_ins)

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
        variable = self.design.variable_of_column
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
        if self.hazards and self.hazards.scaled and not self._carried:
            (self._carried,), self.card.calibration = self.card.calibration, (Calibration(),)

    @property
    def fits_calibration(self) -> bool:
        """The fit to a cohort is calibrated as it is. The strong penalty on a time series shrinks
        the risks towards their mean, which a calibration undoes."""
        return self.card.step is not None

    def feature_logits(self, rows: np.ndarray) -> np.ndarray:
        columns, target = self._columns(rows), self.card.target
        if not (self.hazards and target and target.horizon):
            return columns @ self.coefficients
        risks = self.hazards.risks(columns, self.parameters, target.horizon)
        risks = risks.clip(LEAST_RISK, 1 - LEAST_RISK)
        if self._carried:
            # A row's cumulative hazard changes by the same factor as at the model's own horizon.
            own = self.hazards.risks(columns, self.parameters, self.hazards.horizon)
            own = own.clip(LEAST_RISK, 1 - LEAST_RISK)
            calibrated = self._carried.intercept + self._carried.slope * logit(own)
            risks = -np.expm1(np.log1p(-risks) * log_expit(-calibrated) / np.log1p(-own))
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
        return float(centred[0] @ beta), (self._columns(rows) - centred) @ weights

    def add_to_graph(self, graph: "Graph", rows: str) -> str:
        means = self.stand_ins != self.design.bounds[0]
        blank = graph("And", graph("IsNaN", rows), means)
        rows = graph("Where", blank, self.stand_ins, graph.cast(rows, np.float64))
        if self.hazards:
            return hazards_in_graph(graph, rows, self.design, self.hazards, self.parameters)
        return equation_in_graph(graph, rows, self.design, self.coefficients)

    def require_sums(self) -> None:
        if self.contributors and self.total is None:
            raise InputError(
                "No site can be added to `from_model`, because its file holds the coefficients "
                "without the sums behind them. Those could have given away a patient's row: it had "
                "too few patients for its terms, or was made by secondsite 0.2.0 or earlier. Train "
                "at all the sites afresh, in one run or with `federate`."
            )

    def contributor_of(self, name: str, key: str) -> Contributor | None:
        """Return the contributor with these rows, under this name or one that is now free."""
        found = [contributor for contributor in self.contributors if contributor.key == key]
        if any(contributor.name == name for contributor in self.contributors):
            found = [contributor for contributor in found if contributor.name == name]
        return next(iter(found), None)

    def earlier_contributor(self, fragment: SiteFragment[Stays]) -> Contributor | None:
        """Return a returning fragment's contributor, and refuse a fragment that has changed.

        An earlier term can be taken out only with the very rows that made it.
        """
        if not self.contributors:
            return None
        if contributor := self.contributor_of(fragment.name, fragment.public_digest):
            return contributor
        if {site.digest for site in self.card.sites} & digests_in(fragment.key):
            raise InputError(
                f"The model has learned from the data of {fragment.name}, but with another split, "
                "`fragments` or `pooled`, so its earlier term cannot be replaced. Give the "
                "same, and the rows in the same order if they have no ids."
            )
        if fragment.name in {contributor.name for contributor in self.contributors} | {
            s.name for s in self.card.sites
        }:
            raise InputError(
                f"The model has a term from a site named {fragment.name} with other data, and only "
                "that data can take it out. If this is another hospital, give it a name of its "
                "own in site.toml. If its data has changed, train the model afresh."
            )
        return None


def equation_in_graph(graph: "Graph", rows: str, design: Design, beta: np.ndarray) -> str:
    """Return the (N, 1) logits. Each spline is written as a weighted sum of truncated cubes."""
    linear, flags = np.zeros((2, len(design.inputs), 1))
    owners, knots, weights = list[int](), list[float](), list[float]()
    for at, predictor in enumerate(design.inputs):
        terms = beta[design.owners == at]
        linear[at] = terms[0] if predictor.scales else 0
        flags[at] = terms[-1] if predictor.flags_missing else 0
        if predictor.knots:
            owners += [at] * len(predictor.knots)
            knots += predictor.knots
            weights += list(spline_weights(predictor.knots) @ terms[1 : len(predictor.scales)])
    centre, low, high = design.bounds
    x = graph.cast(rows, np.float64)
    missing = graph("IsNaN", x)
    x = graph("Min", graph("Max", graph("Where", missing, centre, x), low), high)
    logit = graph("Add", graph("MatMul", graph("Sub", x, centre), linear), beta[0])
    logit = graph("Add", logit, graph("MatMul", graph.cast(missing, np.float64), flags))
    if not knots:
        return logit
    above = graph("Max", graph("Sub", graph("Gather", x, owners, axis=1), knots), 0.0)
    return graph(
        "Add", logit, graph("MatMul", graph("Pow", above, 3.0), np.array(weights)[:, None])
    )


def hazards_in_graph(
    graph: "Graph", rows: str, design: Design, hazards: Hazards, parameters: np.ndarray
) -> str:
    """Return the (N, 1) logits of the risk by the horizon, as `Hazards.risks` computes it."""
    each = []
    for block in (block for block in hazards.blocks if not block.cuts[0]):
        linear = equation_in_graph(graph, rows, design, parameters[block.columns])
        logs = graph("Min", graph("Add", linear, block.baseline(parameters)), MOST_LOG_HAZARD)
        each.append(graph("Mul", graph("Exp", logs), block.exposure(1.0)))
    either = each[0] if len(each) == 1 else graph("Add", *each)
    free_before = graph("Exp", graph("Neg", graph("CumSum", either, 1, exclusive=1)))
    ending = graph("Mul", free_before, graph("Sub", 1.0, graph("Exp", graph("Neg", either))))
    by_event = graph("Mul", ending, graph("Div", each[0], graph("Max", either, 1e-300)))
    risk = graph("Min", graph("Max", graph("ReduceSum", by_event, [1]), LEAST_RISK), 1 - LEAST_RISK)
    return graph("Log", graph("Div", risk, graph("Sub", 1.0, risk)))
