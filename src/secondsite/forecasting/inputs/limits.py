"""Read the planner's options: the limits on doses and cost, and a target range."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import inf, isnan

import numpy as np

from secondsite.errors import InputError, require_range, suggestion

Amounts = Mapping[str, float] | Sequence[str] | str | None  # by treatment, or as text: "fluids=500"
ROUNDING_TOLERANCE = 1e-6  # a sum may exceed its limit by this share


@dataclass(frozen=True)
class Limits:
    """The limits on A treatments, in their own units."""

    dose: np.ndarray  # (A,) the largest dose at one step
    total: np.ndarray  # (A,) the largest total over all steps
    price: np.ndarray  # (A,) the cost of one unit
    budget: float  # the most that a whole plan may cost

    @classmethod
    def of(
        cls,
        usual: Mapping[str, float],
        dose: Amounts,
        total: Amounts,
        cost: Amounts,
        budget: float | None,
    ) -> "Limits":
        """Read the limits from the user's options.

        `usual` gives each treatment's usual dose, which costs 1 unless `cost` sets a price.
        """
        require_range("budget", budget, 0)
        unlimited = dict.fromkeys(usual, inf)
        prices = {name: 1 / (amount or 1) for name, amount in usual.items()}
        return cls(
            _amounts("`max_dose`", dose, unlimited),
            _amounts("`max_total`", total, unlimited),
            _amounts("`cost`", cost, prices),
            inf if budget is None else budget,
        )

    def cost(self, plans: np.ndarray) -> np.ndarray:
        """Return the cost of each of the plans (..., H, A)."""
        return np.abs(plans).sum(-2) @ self.price

    def allow(self, plans: np.ndarray) -> np.ndarray:
        """Tell whether each plan (..., H, A) keeps to the limits on totals and cost."""
        within = (np.abs(plans).sum(-2) <= self.total * (1 + ROUNDING_TOLERANCE)).all(-1)
        return within & (self.cost(plans) <= self.budget * (1 + ROUNDING_TOLERANCE))


@dataclass(frozen=True)
class TargetRange:
    """The range in which a plan should keep one variable."""

    name: str
    variable: int  # its position among the measured variables
    low: float
    high: float

    @classmethod
    def of(cls, text: str, positions: Mapping[str, int]) -> "TargetRange":
        """Read a range such as "MAP=65:90", in which either end may be left out.

        `positions` gives the position of each variable that the model forecasts.
        """
        name, _, ends = text.rpartition("=")
        low, mark, high = (part.strip() for part in ends.partition(":"))
        if not (name and mark and (low or high)):
            raise InputError(f"`target={text}` is no range. Write it as MAP=65:90 or Lactate=:2.")
        name = _known("`target`", name, positions, "a variable that the model forecasts")
        least, most = _number("`target`", low or -inf), _number("`target`", high or inf)
        if least > most or inf in (least, -most):
            raise InputError(f"`target={text}` holds no value. Put its lower end first.")
        return cls(name, positions[name], least, most)


def _amounts(option: str, given: Amounts, defaults: Mapping[str, float]) -> np.ndarray:
    """Return an amount (A,) for each treatment: the one that was given, or else its default."""
    texts = [given] if isinstance(given, str) else given or ()
    pairs = texts.items() if isinstance(texts, Mapping) else [str(t).rsplit("=", 1) for t in texts]
    found: dict[str, float] = {}
    for name, *amount in pairs:
        if not amount:
            raise InputError(f"{option} {name} is incomplete. Write it as TREATMENT=AMOUNT.")
        known = _known(option, str(name), defaults, "one of the model's treatments")
        if known in found:
            raise InputError(f"{option} names {known} twice. Give it once.")
        found[known] = _number(option, amount[0])
        require_range(f"{option.strip('`')}={known}", found[known], 0)
    return np.array(list({**defaults, **found}.values()), float)


def _known(option: str, name: str, known: Mapping[str, float], what: str) -> str:
    """Return the model's spelling of a name, or raise an error that says it is not `what`."""
    for candidate in known:
        if candidate.casefold() == name.strip().casefold():
            return candidate
    raise InputError(f"{option}: {name!r} is not {what}. {suggestion(name, known)}")


def _number(option: str, text: object) -> float:
    try:
        if not isnan(number := float(str(text))):
            return number
    except ValueError:
        pass
    raise InputError(f"{option}: {text!r} is not a number. Write it with a decimal point.")
