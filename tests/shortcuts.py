"""Two ways to save time in tests that need a run only as a means to something else.

Neither applies unless a test asks for it, as the fixture `undrawn` or `rough_fisher`.
"""

from contextlib import contextmanager

import pytest

from secondsite.report import canvas
from secondsite.training import fisher, loop

FISHER_PASSES = 8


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
