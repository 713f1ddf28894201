"""What the coordinator's command and its Flower app tell each other."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path

from secondsite.federation.job import Job
from secondsite.notices import logger, status
from secondsite.runs.results import Report

CONFIG, OUTCOME = "brief.json", "outcome.json"
STARTED, ALIVE = "started", "alive"  # a file that the app makes, and a folder that it claims


@dataclass(frozen=True)
class AppConfig:
    job: Job
    nodes: dict[str, int]  # Flower's number for each hospital, which its key proves
    minutes: float  # to wait for a hospital


@dataclass(frozen=True)
class AppResult:
    report: Report | None = None
    error: str = ""


EVENTS = "events.jsonl"


class _Lines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return json.dumps(super().format(record))


def write_events(scratch: Path) -> None:
    handler = logging.FileHandler(scratch / EVENTS, encoding="utf-8")
    handler.setFormatter(_Lines())
    logger.addHandler(handler)


class Events:
    def __init__(self, scratch: Path, prefix: str = "") -> None:
        self._path, self._prefix, self._shown = scratch / EVENTS, prefix, 0
        self._path.touch()

    def show_new(self) -> None:
        *whole, _ = self._path.read_text("utf-8").split("\n")
        for line in whole[self._shown :]:
            status(self._prefix + json.loads(line))
        self._shown = len(whole)
