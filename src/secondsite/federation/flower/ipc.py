"""Files through which a command and its Flower app, which is another process, communicate."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path

from secondsite.federation.job import Job
from secondsite.notices import logger, status
from secondsite.runs.results import Report

CONFIG, OUTCOME = "config.json", "outcome.json"  # an AppConfig and an AppResult
STARTED = "started"  # a file that the app makes when it starts
ALIVE = "alive"  # a folder that the app keeps locked while it runs
EVENTS = "events.jsonl"  # the app's log messages, one to a line


@dataclass(frozen=True)
class AppConfig:
    """What the coordinator's command asks its app to do."""

    job: Job
    nodes: dict[str, int]  # each hospital's node id, which Flower ties to the hospital's key
    minutes: float  # how long to wait for a hospital


@dataclass(frozen=True)
class AppResult:
    """How the app ended: with a report, or with the message of an error."""

    report: Report | None = None
    error: str = ""


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return json.dumps(super().format(record))


def write_events(scratch: Path) -> None:
    """Copy this process's log messages to a file, from which `Events` shows them."""
    handler = logging.FileHandler(scratch / EVENTS, encoding="utf-8")
    handler.setFormatter(_JsonLines())
    logger.addHandler(handler)


class Events:
    """Shows the user what the app has logged, with `prefix` before each message."""

    def __init__(self, scratch: Path, prefix: str = "") -> None:
        self._path, self._prefix, self._shown = scratch / EVENTS, prefix, 0
        self._path.touch()

    def show_new(self) -> None:
        """Show the complete lines that were written since the last call."""
        *whole, _ = self._path.read_text("utf-8").split("\n")
        for line in whole[self._shown :]:
            status(self._prefix + json.loads(line))
        self._shown = len(whole)
