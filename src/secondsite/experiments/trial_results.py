"""Store the result of one trial. It holds measures in each resample, and no patient's row."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from secondsite.metrics.bootstrap import Draws
from secondsite.storage.atomic import write_files

RESULT_FORMAT_VERSION = 1


@dataclass(frozen=True)
class TrialResult:
    """A trial's measures by site, and the notices that it gave."""

    sites: dict[str, dict[str, Draws]]
    notices: list[str]


def write_result(path: Path, result: TrialResult) -> None:
    def plain(draws: Draws) -> dict[str, object]:
        values = [None if np.isnan(value) else value for value in draws.values.tolist()]
        return vars(draws) | {"values": values}

    content = {"format_version": RESULT_FORMAT_VERSION, **vars(result)}
    write_files({path: json.dumps(content, default=plain, allow_nan=False).encode()})


def _draws(stored: dict[str, Any]) -> Draws:
    limits, values = stored.get("limits"), np.array(stored["values"], float)
    return Draws(
        values, stored["reason"], stored.get("unreliable", False), limits and tuple(limits)
    )


def read_result(path: Path) -> TrialResult | None:
    """Return a stored result, or None if it is absent or damaged, since it can be made again."""
    try:
        content = json.loads(path.read_bytes())
        sites = {
            site: {k: _draws(d) for k, d in own.items()} for site, own in content["sites"].items()
        }
        known = content["format_version"] == RESULT_FORMAT_VERSION
        return TrialResult(sites, list(content["notices"])) if known else None
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None
