"""Four ways to save time in tests that need a run only as a means to something else.

None applies unless a test asks for it, through the fixture of the same name.
"""

from contextlib import contextmanager

import pytest

from secondsite.forecasting import scoring
from secondsite.learners.twin import batches, intervals
from secondsite.report import canvas
from secondsite.training import fisher, loop

FISHER_PASSES, PATHS = 4, 4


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
        yield
