"""How measures are named and numbers are written, on the page and in the terminal."""

from secondsite.evidence.estimate import Estimate
from secondsite.report.page import Cell

# key: its name, and its decimals
MEASURES = {
    "auroc": ("AUROC", 3),
    "auprc": ("AUPRC", 3),
    "brier": ("Brier score", 4),
    "ece": ("ECE", 4),
    "observed_expected": ("Observed/expected", 2),
    "intercept": ("Calibration intercept", 2),
    "slope": ("Calibration slope", 2),
    "utility": ("Utility", 3),
}


def number(value: float, decimals: int) -> str:
    return f"{value:z,.{decimals}f}"


def cell(estimate: Estimate, decimals: int) -> Cell:
    if estimate.value is None:
        return Cell("undefined", estimate.reason or "")
    return Cell(number(estimate.value, decimals))


def significant(estimate: Estimate) -> Cell:
    """For a value whose size is not known beforehand."""
    return cell(estimate, 0) if estimate.value is None else Cell(f"{estimate.value:.4g}")
