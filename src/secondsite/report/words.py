"""The formatting of numbers, for the page and the terminal."""

from secondsite.evidence.estimate import Estimate
from secondsite.evidence.measures import MEASURES
from secondsite.report.page import Cell


def number(value: float, decimals: int) -> str:
    return f"{value:z,.{decimals}f}"


def percent(share: float) -> str:
    return f"{100 * share:.3g}%"


def cell(estimate: Estimate, key: str) -> Cell:
    """Format the value and interval of the measure `key` for a table."""
    if estimate.value is None:
        return Cell("undefined", estimate.reason or "")
    decimals = MEASURES[key].decimals
    if estimate.lower is None or estimate.upper is None:
        return Cell(number(estimate.value, decimals))
    interval = f"({number(estimate.lower, decimals)} to {number(estimate.upper, decimals)})"
    return Cell(number(estimate.value, decimals), interval)


def inline(estimate: Estimate, key: str) -> str:
    """Format the value and interval of the measure `key` for a sentence."""
    return str(cell(estimate, key))


def significant(estimate: Estimate) -> Cell:
    """Format a value of unknown size to four significant digits, without its interval."""
    return cell(estimate, "") if estimate.value is None else Cell(f"{estimate.value:.4g}")
