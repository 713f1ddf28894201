"""The names by which the command `forecast` reaches the patient's page."""

from secondsite.report.patient import patient_page as fan_charts
from secondsite.report.patient import require_chartable

__all__ = ["fan_charts", "require_chartable"]
