"""Encode text as whole numbers."""

from collections.abc import Sequence

import numpy as np
import polars as pl


def places_in(levels: pl.Series | Sequence[str], text: pl.Series) -> np.ndarray:
    """Return the position of each text among the distinct `levels`, which must include them all."""
    return text.cast(pl.Enum(levels)).to_physical().to_numpy()
