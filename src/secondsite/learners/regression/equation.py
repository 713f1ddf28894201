"""What a fitted regression holds, and its equation: the logits, and their parts."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from scipy.special import log_expit, logit

from secondsite.disclosure import rounded_down
from secondsite.errors import InputError
from secondsite.learners.abilities import AnyHorizon, Contributions, Summable
from secondsite.learners.card import Card
from secondsite.learners.regression.design import Design
from secondsite.learners.regression.formula import undefined_text
from secondsite.learners.regression.imputation import Imputer
from secondsite.learners.regression.inference import Inference, to_own_units
from secondsite.learners.regression.likelihood import LEAST_RISK, Hazards, Term
from secondsite.learners.tabular.model import TabularModel
from secondsite.learners.tabular.summaries import Feature, feature_chunks
from secondsite.learners.variables import Variable
from secondsite.metrics.calibration import Calibration
from secondsite.sites.records.levels import category
from secondsite.sites.records.outcomes import event_within
from secondsite.sites.records.stays import Stays, Target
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
        formula: The user's settings are this, `penalty` and `imputations`.
        ridge: The weight of a fixed penalty.
        chosen: The weights that the data chose in its place, by the kind of column.
        hazards: The layout of the parameters, if the sites give follow-up.
        parameters: All the parameters, in the features' own units.
        parameter_covariance: Their covariance. In a file with no `total` it is only approximate
            between variables, since it would give the sums away. An old file has 0 there.
        inference: Their exact errors, and the tests. An old file has neither.
        prior: The precision of a chosen penalty, which is part of the `total`.
        every: Of a stay's steps without the event, one in so many was fitted.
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
    formula: str | None = None
    penalty: float | str = "auto"
    imputations: int | None = None
    ridge: float = 0.0
    chosen: dict[str, float] = field(default_factory=dict)
    inference: Inference = Inference()  # noqa: RUF009
    prior: np.ndarray | None = None
    every: int = 1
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
        learned = self._flagged | {
            category(i.feature.variable) for i in self.design.inputs if i.imputed
        }
        return [replace(one, blanks=category(one.name) in learned) for one in self.known]

    def ranges(self) -> dict[str, tuple[float, float]]:
        """A cohort's variables have no range of their own, so theirs is the design's limits."""
        last = (one for one in self.design.inputs if one.feature.summary == "last")
        limits = {one.feature.variable.casefold(): one.limits for one in last if one.limits}
        return super().ranges() if (self.card.target or Target()).timed else limits

    def learned_from(self) -> Sequence[Variable]:
        """The design's limits are far wider than the values that it saw. Its imputer has those."""
        found, imputer = super().learned_from(), self.design.imputer
        if not imputer:
            return found
        ends = dict(zip(imputer.names, zip(imputer.lows, imputer.highs, strict=True), strict=True))
        return [
            replace(v, low=ends[v.name][0], high=ends[v.name][1]) if v.name in ends else v
            for v in found
        ]

    @property
    def stand_ins(self) -> np.ndarray:
        """The (L,) value that a missing feature counts as in a model with no imputer.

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
            for one in map(self.design.inputs.__getitem__, self.design.read)
        )
        return np.array([centre if mean is None else mean for centre, mean in each])

    @property
    def imputer(self) -> Imputer | None:
        return self.design.imputer

    def _filled(self, rows: np.ndarray) -> np.ndarray:
        if not (missing := np.isnan(rows)).any():
            return rows
        return (
            self.imputer.filled(rows) if self.imputer else np.where(missing, self.stand_ins, rows)
        )

    def _columns(self, rows: np.ndarray) -> np.ndarray:
        return self.design.columns(rows, self._filled(rows))

    def require_defined(self, data: Stays, name: str) -> None:
        """Refuse patients for whom one of a formula's terms has no value."""
        products = [self.design.inputs[at] for at in self.design.products]
        for rows in feature_chunks(data, self.features) if products else ():
            each = self.design.computed((one.value for one in products), rows, self._filled(rows))
            for one, values in zip(products, each, strict=True):
                if not np.isfinite(values).all():
                    raise InputError(f"{undefined_text(one.term, f'some patients of {name}')}.")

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

    def set_fit(self, beta: np.ndarray, covariance: np.ndarray | None = None) -> None:
        """Take on the parameters of scaled columns, and any covariance."""
        own = partial(to_own_units, self.design, self.hazards)
        self.parameters = own(beta)
        self.parameter_covariance = (
            np.zeros((len(beta),) * 2) if covariance is None else own(own(covariance).T)
        )

    @property
    def errors(self) -> np.ndarray:
        """The standard error of every parameter."""
        return np.array(
            self.inference.errors or self.parameter_covariance.diagonal().clip(0) ** 0.5
        )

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
        """A variable has its effect with the others at their centres. What an interaction adds to
        those is shared equally among its variables."""
        design, beta, filled = self.design, self.coefficients, self._filled(rows)
        centres = np.tile(design.centres, (len(rows), 1))
        centred = design.columns(centres[:1])
        parts, found = (design.columns(rows, filled) - centred) * beta, np.zeros(rows.shape)
        for place, at in enumerate(design.read):
            found[:, place] = parts[:, design.owners == at].sum(1)
        for at in design.products:
            one, own = design.inputs[at], design.owners == at
            mains = {}
            for key in one.variables:
                moved = np.array([key in design.inputs[k].variables for k in design.read])
                alone = (np.where(moved, each, centres) for each in (rows, filled))
                (value,) = design.computed([one.value], *alone)
                mains[design.place_of[key]] = (
                    np.nan_to_num(value - centred[0, own][0], posinf=0, neginf=0) * beta[own][0]
                )
            rest = (parts[:, own].sum(1) - sum(mains.values())) / len(mains)
            for place, main in mains.items():
                found[:, place] += main + rest
        return float(centred[0] @ beta), found

    def add_to_graph(self, graph: "Graph", rows: str) -> str:
        from secondsite.learners.regression.export import logits_in_graph  # it needs the extra

        return logits_in_graph(
            graph, rows, self.design, self.hazards, self.parameters, self.stand_ins
        )

    def require_sums(self) -> None:
        if self.contributors and self.total is None:
            raise InputError(
                "No site can be added to `from_model`, because its file holds the coefficients "
                "without the sums behind them. Those could have given away a patient's row: it had "
                "too few patients for its terms, or was made by secondsite 0.2.0 or earlier. A "
                "model from multiple imputation has no sums either. Train at all the sites afresh, "
                "in one run or with `federate`."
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
