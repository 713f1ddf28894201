"""Measure the centre and the spread of values in ways that outliers do not affect."""

import numpy as np


def usual_gap(values: np.ndarray, centre: float) -> float:
    """Return the median distance from `centre` of the values that differ from it."""
    gaps = np.abs(values - centre)
    return float(np.median(gaps[gaps > 0])) if gaps.any() else 0.0


def centre_and_spread(values: np.ndarray) -> tuple[float, float]:
    """Return the median, and a spread that equals the standard deviation of normal values."""
    low, centre, high = np.quantile(values.astype(np.float64), [0.16, 0.5, 0.84]).tolist()
    return centre, (high - low) / 2 or usual_gap(values, centre)
