"""Where values lie, by measures that outliers do not move."""

import numpy as np


def usual_gap(values: np.ndarray, centre: float) -> float:
    """How far from the centre a value that differs from it usually is."""
    gaps = np.abs(values - centre)
    return float(np.median(gaps[gaps > 0])) if gaps.any() else 0.0


def centre_and_spread(values: np.ndarray) -> tuple[float, float]:
    """The median, and what would be the standard deviation of normal values."""
    low, centre, high = np.quantile(values.astype(np.float64), [0.16, 0.5, 0.84]).tolist()
    return centre, (high - low) / 2 or usual_gap(values, centre)
