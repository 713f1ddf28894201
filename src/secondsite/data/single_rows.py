"""What sites of photographs and of features share: each unit is one row, with no time."""

from typing import Self

import numpy as np
import polars as pl


class SingleRows:
    """For a dataclass in which every field has an entry for each row."""

    ids: pl.Series
    patients: pl.Series
    labels: np.ndarray
    groups: pl.DataFrame

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def label_matrix(self) -> np.ndarray:
        return self.labels

    @property
    def hours(self) -> None:
        return None

    def select(self, chosen: np.ndarray) -> Self:
        return type(self)(**{name: _rows(field, chosen) for name, field in vars(self).items()})

    def keys(self) -> pl.DataFrame:
        keys = pl.DataFrame({"patient": self.patients, "id": self.ids})
        return keys.with_columns(pl.lit(None, pl.Int64).alias("time"), *self.groups)


def _rows(field: np.ndarray | pl.Series | pl.DataFrame, chosen: np.ndarray) -> object:
    if isinstance(field, np.ndarray):
        return field[chosen]
    return field.filter(chosen) if len(field) else field  # a frame with no columns has no rows
