"""An equation as a kind of model: how it reads and checks a site, and how it is updated."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np

from secondsite.calibration.calibrator import Calibrations
from secondsite.errors import InputError, listed
from secondsite.learners.abilities import AnyHorizon, Contributions, Explainable
from secondsite.learners.card import Card, SeenSite, stored_card
from secondsite.learners.equations.checks import check_site, row_flags
from secondsite.learners.equations.equation import Equation
from secondsite.learners.equations.file import equation_as_toml, equation_from_toml
from secondsite.learners.record import Record
from secondsite.learners.variables import Variable
from secondsite.sites.records.cohorts import COHORT_TARGET
from secondsite.sites.records.dictionary import CATEGORY, NUMBER, Entry
from secondsite.sites.records.levels import Level, variable_of
from secondsite.sites.records.outcomes import event_within
from secondsite.sites.records.reader import StayReader
from secondsite.sites.records.stays import Stays, Target
from secondsite.sites.site import Site
from secondsite.storage.model_file import ModelFile
from secondsite.tables.durations import duration_words


@dataclass
class EquationModel(Explainable, AnyHorizon):
    """An equation with a card. Any update is in the equation, so the card calibrates nothing."""

    kind = "equation"
    description = "an equation"

    equation: Equation
    card: Card

    @classmethod
    def of(cls, equation: Equation) -> Self:
        target, unit = COHORT_TARGET, equation.unit
        if hours := equation.hours:
            event = equation.positive if equation.competing else None
            words = event_within(hours, unit)
            target = Target("patient", words, hours, unit, equation.competing, event)
        card = Card(
            0,
            positive=equation.positive if isinstance(equation.positive, str) else None,
            target=target,
            sites=equation.sites,
            changes=equation.changes,
            limits=equation.limits,
            record=Record(),
            validations=equation.validations,
        )
        card.give_threshold(equation.threshold)
        if equation.simulated and not card.simulated:  # a card knows that only through its sites
            card.remember(SeenSite("simulated data", "", simulated=True))
        return cls(equation, card)

    def whole_equation(self) -> Equation:
        """Return the equation with all that the card has learned since it was read."""
        return with_card(self.equation, self.card)

    def reader(self, by: Sequence[str]) -> StayReader:
        """An equation of ours reads every column, by which it knows a site that it has seen."""
        entries = []
        for name, one in self.equation.variables.items():
            kind = CATEGORY if one.is_category else NUMBER
            levels = {text: level.casefold() for text, level in one.spellings.items()}
            entry = Entry(name, "", kind, "", name, levels, one.unit, missing=one.codes)
            entries += [replace(entry, column=column) for column in (name, *one.columns)]
        return StayReader(
            self.card.positive,
            by,
            known=self.equation.inputs,
            target=self.card.target,
            dictionary=entries,
            published=not self.card.trained_at,
        )

    def check_site(self, site: Site[Stays]) -> None:
        site.require_no_codes({name.casefold() for name in self.equation.inputs})
        check_site(self.equation, site)

    def _rows(self, data: Stays) -> np.ndarray:
        return data.aligned(self.equation.inputs, np.arange(len(data.time)))

    def flags(self, data: Stays) -> np.ndarray | None:
        return row_flags(self.equation, self._rows(data))

    def logits(self, data: Stays) -> np.ndarray:
        hours = self.card.target.horizon if self.card.target else None
        return self.equation.logits(self.equation.columns(self._rows(data)), hours)[:, None]

    def set_horizon(self, hours: float) -> None:
        equation, target = self.equation, self.card.target
        assert target is not None
        assert equation.hours
        until = (equation.hazards and equation.hazards.until) or 0
        if hours > until * equation.hours and not equation.survival_at(hours):
            times = [until * equation.hours] if until else equation.survivals or [equation.hours]
            each = (duration_words(t) if target.time_unit else f"{t:g}" for t in times)
            raise InputError(
                f"The equation gives the risk only by {'times up to ' * bool(until)}"
                f"{listed(each)}. Choose such a `horizon`."
            )
        self.card.target = replace(
            target, horizon=hours, words=event_within(hours, target.time_unit)
        )

    def learned_from(self) -> Sequence[Variable]:
        """An equation may give ranges, and one of ours has the means of its imputation."""
        equation, found = self.equation, []
        known = {}
        if given := equation.imputation:
            each = zip(given.means, given.spreads, given.lows, given.highs, strict=True)
            known = dict(zip(map(str.casefold, equation.imputed), each, strict=True))
        for name in equation.inputs:
            centre, spread, *ends = known.get(name.casefold(), (0.0, 0.0, 0.0, 0.0))
            low, high = equation.predictor(name).range or ends
            mean = centre if spread and (isinstance(name, Level) or high == low + 1) else None
            found.append(Variable(name, False, centre, spread, low=low, high=high, mean=mean))
        return found

    @property
    def of_hazard(self) -> bool:
        return self.equation.kind == "Cox"

    def updated(self, fitted: Calibrations) -> Self:
        """Return a copy whose scores are intercept + slope · score. A Cox equation's score is its
        log cumulative hazard, so that it stays a Cox equation. Any other's is the logit."""
        equation, own, (line,) = self.equation, self.equation.calibration, fitted
        intercept, slope = line.intercept + line.slope * own.intercept, line.slope * own.slope
        fields: dict[str, Any] = {"calibration": {"intercept": intercept, "slope": slope}}
        if not equation.hazards:
            fields = {
                "calibration": {},
                "terms": {text: slope * beta for text, beta in equation.terms.items()},
                "covariance": [[slope**2 * x for x in row] for row in equation.covariance],
            }
        if equation.intercept is not None:
            fields["intercept"] = intercept + slope * equation.intercept
        elif survival := equation.survival_at(equation.hours or 0):
            old = math.log(-math.log(survival))
            # The centre takes any part of the change that would round a survival to 0 or 1.
            kept = min(max(new := intercept + slope * old, -12.0), 2.0)
            given, power = equation.baseline_survival, math.exp(kept - old)
            fields["mean_linear_predictor"] = slope * equation.mean_linear_predictor + (kept - new)
            fields["baseline_survival"] = (
                {time: x**power for time, x in given.items()}
                if isinstance(given, dict)
                else survival**power
            )
        return type(self)(equation.changed(**fields), replace(self.card))

    def contributions(self, data: Stays, chosen: np.ndarray) -> Contributions:
        equation, line = self.equation, self.equation.calibration
        each = (dict.fromkeys(map(variable_of, tree.names)) for tree in equation.expressions)
        owners = [" and ".join(sorted(names)) or "(constant)" for names in each]
        names = list(dict.fromkeys(owners))
        betas = line.slope * equation.parameters[: len(owners) + 1]
        terms = (equation.columns(self._rows(data)[chosen]) * betas)[:, 1:]
        scale = "logit" if equation.hours is None else "log hazard"
        return Contributions(
            names,
            terms @ np.equal.outer(owners, names),
            line.intercept + float(betas[0]) if equation.hours is None else None,
            f"A contribution is the sum of a variable's terms in the equation's {scale}.",
        )

    def settings(self) -> dict[str, object]:
        inputs = ", ".join(self.equation.variables)
        return {"model": f"a {self.equation.kind} equation", "inputs": inputs}

    def to_file(self) -> ModelFile:
        details = {"equation": equation_as_toml(self.equation), "card": asdict(self.card)}
        return ModelFile(self.kind, {}, details)

    @classmethod
    def from_file(cls, file: ModelFile, device: str) -> Self:
        model = cls(equation_from_toml(file.details["equation"]), stored_card(file.details["card"]))
        target = model.card.target
        if not target or target.timed or target.horizon != model.equation.hours:
            raise ValueError("its equation does not fit its outcome")
        return model


def with_card(equation: Equation, card: Card) -> Equation:
    """Return the equation with what its file keeps of a card."""
    followed = card.target and card.target.competing and card.target
    return equation.changed(
        simulated=card.simulated,
        threshold=card.alarm_threshold,
        positive=followed.positive if followed else card.positive,
        competing=followed.competing if followed else (),
        changes=card.changes,
        sites=[site for site in card.sites if site.digest],
        validations=card.validations,
        **vars(card.limits) if card.limits else {},
    )
