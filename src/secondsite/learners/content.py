"""Tell variables apart by their values, so that no fit depends on what they are called."""

import zlib

import numpy as np

from secondsite.sites.cache import blocks
from secondsite.sites.records.stays import Stays
from secondsite.sites.site import value_hashes


def row_hashes(values: np.ndarray, labels: np.ndarray, columns: np.ndarray | int = 0) -> np.ndarray:
    """Return a hash of each row's label and values, in which no 0 and no missing value counts.

    The order of the columns does not matter. `columns` may give each a hash to set it apart.
    """
    values = np.nan_to_num(values)
    cells = value_hashes(np.atleast_1d(columns).astype(np.uint64), values)
    return np.where(values == 0, np.uint64(0), cells).sum(1) + (labels == 1)


def column_hashes(stays: Stays) -> np.ndarray:
    """Return a (V,) hash of each variable's values. That of a cohort's is the same in any order of
    the rows, which may have no ids."""
    if stays.target.timed:
        each = (_comparable(stays.column(at)) for at in range(len(stays.variables)))
        return np.array([zlib.crc32(column.tobytes()) for column in each], np.uint64)
    hashes = np.zeros(len(stays.variables), np.uint64)
    for _ in range(2):  # the second pass parts levels that differ only in the others beside them
        before, hashes = hashes, np.zeros_like(hashes)
        for rows in blocks(stays.values):
            beside = row_hashes(stays.values[rows], stays.labels[rows], before)
            hashes += value_hashes(beside[:, None], _comparable(stays.values[rows])).sum(0)
    return hashes


def _comparable(values: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(values), np.inf, values).astype("<f4")
