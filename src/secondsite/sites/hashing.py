"""Hash measurements, so that copies of a stay or a row can be found without their ids."""

import numpy as np

MIN_DISTINCT_VALUES = 8  # a stay or a row with fewer could equal another by chance


def value_hashes(places: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return a 64-bit hash of each float32 value together with its place."""
    keys = places << np.uint64(32) | (values + np.float32(0)).view(np.uint32)  # −0 becomes 0
    for _ in range(3):
        keys = (keys + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)  # 2⁶⁴ over the golden ratio
        keys ^= keys >> np.uint64(29)
    return keys
