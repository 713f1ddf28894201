"""What a user asks of the planner: limits on doses and cost, and a target range."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import inf, isnan

import numpy as np

from secondsite.errors import InputError, require_range, suggestion

Amounts = Mapping[str, float] | Sequence[str] | str | None  # by treatment, or as text: "fluids=500"
SLACK = 1e-6  # relative, for rounding in a sum


@dataclass(frozen=True)
class Limits:
    """Of A treatments, in their own units."""

    dose: np.ndarray  # (A,) the most at one step
    total: np.ndarray  # (A,) the most over all steps
    price: np.ndarray  # (A,) of one unit
    budget: float

    @classmethod
    def of(
        cls,
        usual: Mapping[str, float],
        dose: Amounts,
        total: Amounts,
        cost: Amounts,
        budget: float | None,
    ) -> "Limits":
        """`usual` has each treatment's usual dose, which costs 1 unless `cost` says otherwise."""
        require_range("--budget", budget, 0)
        free = dict.fromkeys(usual, inf)
        prices = {name: 1 / (amount or 1) for name, amount in usual.items()}
        return cls(
            _amounts("--max-dose", dose, free),
            _amounts("--max-total", total, free),
            _amounts("--cost", cost, prices),
            inf if budget is None else budget,
        )

    def cost(self, plans: np.ndarray) -> np.ndarray:
        """Of plans (..., H, A)."""
        return np.abs(plans).sum(-2) @ self.price

    def allow(self, plans: np.ndarray) -> np.ndarray:
        """Whether their totals and their cost are within the limits."""
        within = (np.abs(plans).sum(-2) <= self.total * (1 + SLACK)).all(-1)
        return within & (self.cost(plans) <= self.budget * (1 + SLACK))


@dataclass(frozen=True)
class TargetRange:
    name: str
    variable: int  # its place among the measured variables
    low: float
    high: float

    @classmethod
    def of(cls, text: str, places: Mapping[str, int]) -> "TargetRange":
        """From "MAP=65:90". Either end may be left out."""
        name, _, ends = text.rpartition("=")
        low, mark, high = (part.strip() for part in ends.partition(":"))
        if not (name and mark and (low or high)):
            raise InputError(f"--target {text} is no range. Write it as MAP=65:90 or Lactate=:2.")
        name = _known("--target", name, places, "a variable that the model forecasts")
        least, most = _number("--target", low or -inf), _number("--target", high or inf)
        if least > most or inf in (least, -most):
            raise InputError(f"--target {text} holds no value. Put its lower end first.")
        return cls(name, places[name], least, most)


def _amounts(option: str, given: Amounts, defaults: Mapping[str, float]) -> np.ndarray:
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
        require_range(f"{option} {known}", found[known], 0)
    return np.array(list({**defaults, **found}.values()), float)


def _known(option: str, name: str, known: Mapping[str, float], what: str) -> str:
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
