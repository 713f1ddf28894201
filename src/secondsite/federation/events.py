"""Flower runs the app in a process of its own. What that has to say reaches the user by a file."""

import json
import logging
from pathlib import Path

from secondsite.notices import aside, logger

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
            aside(self._prefix + json.loads(line))
        self._shown = len(whole)
