"""How measures are named and numbers are written, on the page and in the terminal."""

from secondsite.evidence.estimate import Estimate
from secondsite.report.page import Cell

# key: its name, and its decimals
MEASURES = {
    "auroc": ("AUROC", 3),
    "auprc": ("AUPRC", 3),
    "accuracy": ("Accuracy", 3),
    "brier": ("Brier score", 4),
    "log_loss": ("Log loss", 4),
    "ece": ("ECE (interval biased upward)", 4),
    "observed_expected": ("Observed / expected", 2),
    "intercept": ("Calibration intercept", 2),
    "slope": ("Calibration slope", 2),
    "sensitivity": ("Sensitivity", 3),
    "specificity": ("Specificity", 3),
    "ppv": ("PPV", 3),
    "npv": ("NPV", 3),
    "net_benefit": ("Net benefit", 4),
    "utility": ("Utility", 3),
    "alarms_per_100_days": ("Alarms per 100 patient-days", 1),
    "alarm_hours_per_100_days": ("Hours in alarm per 100 patient-days", 0),
    "caught": ("Share of events caught", 3),
    "lead_hours": ("Median lead time, hours", 1),
    "auroc_hour_alone": ("AUROC of the hour alone", 3),
}
MAIN = (
    *("auroc", "auprc", "accuracy", "brier", "log_loss", "ece"),
    *("observed_expected", "intercept", "slope"),
)


def number(value: float, decimals: int) -> str:
    return f"{value:z,.{decimals}f}"


def percent(share: float) -> str:
    return f"{100 * share:.3g}%"


def cell(estimate: Estimate, key: str) -> Cell:
    """A measure's value, over its interval."""
    if estimate.value is None:
        return Cell("undefined", estimate.reason or "")
    decimals = MEASURES[key][1]
    if estimate.lower is None or estimate.upper is None:
        return Cell(number(estimate.value, decimals))
    interval = f"({number(estimate.lower, decimals)} to {number(estimate.upper, decimals)})"
    return Cell(number(estimate.value, decimals), interval)


def inline(estimate: Estimate, key: str) -> str:
    """The same, for a sentence."""
    return str(cell(estimate, key))


def significant(estimate: Estimate) -> Cell:
    """For a value whose size is not known beforehand."""
    return cell(estimate, "") if estimate.value is None else Cell(f"{estimate.value:.4g}")
