"""Work that most tests never look at, and that takes most of a small run's time.

Every test runs with these shortcuts. One that looks at figures, or that compares a run with one in
another process, asks for the fixture `in_full`.
"""

from contextlib import contextmanager
from dataclasses import replace

import pytest

from secondsite.learners.images import settings as image_settings
from secondsite.learners.twin import origins, static_ensemble_fit
from secondsite.learners.twin.settings import PRESETS
from secondsite.report import contributions, figures, follow_up, forests, horizon_report, pruning
from secondsite.report import regression as regression_report
from secondsite.report import study as study_report
from secondsite.report.page import Figure

FISHER_PASSES = 8


def _undrawn(name, caption, *_, **__):
    return Figure(name, caption, b"")


def _few_passes(recipe):
    return replace(recipe, fisher_passes=FISHER_PASSES)


# Each is a namespace, a name in it, and what stands in for its value.
SHORTCUTS = [
    *(
        (vars(m), "draw", _undrawn)
        for m in (
            contributions,
            figures,
            follow_up,
            forests,
            horizon_report,
            pruning,
            regression_report,
            study_report,
        )
    ),
    (vars(origins), "FULL_SAMPLE_STAYS", 20_000),  # so that forecasts are scored at few origins
    (vars(static_ensemble_fit), "FISHER_PASSES", FISHER_PASSES),
    (vars(image_settings), "_TUNED", _few_passes(image_settings._TUNED)),
    *((PRESETS, n, replace(own, recipe=_few_passes(own.recipe))) for n, own in PRESETS.items()),
]
_ORIGINALS = [(space, name, space[name]) for space, name, _ in SHORTCUTS]


@contextmanager
def _patched(entries):
    with pytest.MonkeyPatch.context() as patch:
        for entry in entries:
            patch.setitem(*entry)
        yield


def with_shortcuts():
    return _patched(SHORTCUTS)


def without_shortcuts():
    return _patched(_ORIGINALS)
