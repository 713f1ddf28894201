"""Four ways to save time in tests that need a run only as a means to something else.

None applies unless a test asks for it, through the fixture of the same name.
"""

from contextlib import ExitStack, contextmanager

import pytest

from secondsite.forecasting import scoring
from secondsite.learners.twin import batches, fit, intervals
from secondsite.parallel import start_worker
from secondsite.report import canvas
from secondsite.training import fisher, loop

FISHER_PASSES, PATHS, ENSEMBLE_BATCHES = 4, 4, 4
_IN_FORCE = []  # a shortcut ends once nothing refers to it


@contextmanager
def undrawn():
    """Leave every figure empty, in a test that must write a report and never looks at it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(canvas, "_svg", lambda *_: b"")
        yield


@contextmanager
def rough_fisher():
    """Estimate the Fisher information from a few passes, where its value does not matter."""

    def rough(module, objective, samples, parameters, passes, rng):
        passes = min(passes, FISHER_PASSES)
        return fisher.signed_fisher(module, objective, samples, parameters, passes, rng)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loop, "signed_fisher", rough)
        yield


@contextmanager
def few_paths():
    """Calibrate and score a twin's forecasts from a few paths, where their accuracy is not tested.

    The origins stay the same, and so do the paths of a forecast that is asked for.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(intervals, "PATHS", PATHS)
        patch.setattr(scoring, "PATHS", PATHS)
        yield


@contextmanager
def large_batches():
    """Give a small site a few full batches, where it does not matter how much a twin learns."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(batches, "MIN_BATCHES", 1)
        patch.setattr(fit, "MIN_BATCHES", ENSEMBLE_BATCHES)
        yield


def every_shortcut():
    stack = ExitStack()
    for shortcut in (undrawn, rough_fisher, few_paths, large_batches):
        stack.enter_context(shortcut())
    return stack


def start_quick_worker(parent):
    """Stand in for `jobs.start_worker`, so that a study's workers take every shortcut too."""
    start_worker(parent)
    _IN_FORCE.append(every_shortcut())
