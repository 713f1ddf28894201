"""What the coordinator's command and its Flower app tell each other."""

from dataclasses import dataclass

from secondsite.workflows.consortium.job import Job
from secondsite.workflows.results import Report

BRIEF, OUTCOME = "brief.json", "outcome.json"
STARTED, ALIVE = "started", "alive"  # a file that the app makes, and a folder that it claims


@dataclass(frozen=True)
class Brief:
    job: Job
    nodes: dict[str, int]  # Flower's number for each hospital, which its key proves
    minutes: float  # to wait for a hospital


@dataclass(frozen=True)
class Ending:
    report: Report | None = None
    error: str = ""
