"""Newton's method with step halving, by which every logistic and Cox model here is fitted."""

from collections.abc import Callable

import numpy as np

TOLERANCE, MOST_PASSES = 1e-7, 100

Derivatives = Callable[[np.ndarray], tuple[float, np.ndarray]]


def newton(
    derivatives: Derivatives,
    start: np.ndarray,
    tolerance: float = TOLERANCE,
    most_passes: int = MOST_PASSES,
) -> tuple[np.ndarray, bool]:
    """Minimise a loss, and return the best point and whether the method converged there.

    `derivatives` gives the loss at a point and Newton's step from it, which is NaN if there is
    none. Each call is one pass over the rows or the sites. A step is halved if it raises the loss,
    or if it leads to a point at which `derivatives` raises `OverflowError`.
    """
    best, lowest, step = start, np.inf, np.zeros(len(start))
    for _ in range(most_passes):
        try:
            loss, onward = derivatives(best + step)
        except OverflowError:
            if not step.any():
                raise
            loss, onward = np.nan, step
        if loss <= lowest + 1e-12 * abs(lowest):
            best, lowest, step = best + step, loss, onward
        else:
            step = step / 2
        if not (size := np.abs(step).max()) >= tolerance:
            return best, bool(size < tolerance and lowest < np.inf)
    return best, False


def bounded_step(gradient: np.ndarray, hessian: np.ndarray, reach: float) -> np.ndarray:
    """Return Newton's step, cut to `reach` along each axis of the Hessian.

    It leads downhill even where the loss is nearly straight, or is not convex.
    """
    curvatures, axes = np.linalg.eigh(hessian)
    slopes = gradient @ axes
    return -axes @ (slopes / np.maximum(np.abs(curvatures), np.abs(slopes) / reach + 1e-300))
