"""The base of sites of photographs and of features, where each unit is one row with no time."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import polars as pl

from secondsite.disclosure import Limits
from secondsite.sites.site import Data


class SingleRows(Data):
    """The base of a dataclass in which every field but the limits has an entry for each row."""

    labels: np.ndarray

    @property
    def label_matrix(self) -> np.ndarray:
        return self.labels

    def keys(self) -> pl.DataFrame:
        keys = pl.DataFrame({"patient": self.patients, "id": self.ids})
        return keys.with_columns(pl.lit(None, pl.Int64).alias("time"), *self.groups)

    def unit_labels(self) -> np.ndarray:
        return self.labels

    @classmethod
    def characteristics(cls, parts: Sequence[Self]) -> pl.DataFrame:
        """Only the columns for subgroups describe these rows."""
        names = parts[0].groups.columns  # sites may spell them in another case
        each = (p.groups.rename(dict(zip(p.groups.columns, names, strict=True))) for p in parts)
        return pl.concat(each, how="vertical_relaxed")

    def select(self, chosen: np.ndarray) -> Self:
        return type(self)(**{name: _rows(field, chosen) for name, field in vars(self).items()})

    def trainable(self) -> Self:
        return self.select(~np.isnan(self.labels).all(1))

    @classmethod
    def pool(cls, parts: Sequence[Self]) -> Self:
        fields = {name: [vars(part)[name] for part in parts] for name in vars(parts[0])}
        for name in ("ids", "patients"):
            fields[name] = [f"{index}/" + own for index, own in enumerate(fields[name])]
        fields["groups"] = [pl.DataFrame()]
        return cls(**{name: _joined(each) for name, each in fields.items()})


def _rows(field: np.ndarray | pl.Series | pl.DataFrame | Limits, chosen: np.ndarray) -> object:
    if isinstance(field, Limits):
        return field
    if isinstance(field, np.ndarray):
        return field[chosen]
    return field.filter(chosen) if len(field) else field  # a frame with no columns has no rows


def _joined(fields: list[Any]) -> object:
    if isinstance(fields[0], Limits):
        return Limits.strictest(fields)
    return np.concatenate(fields) if isinstance(fields[0], np.ndarray) else pl.concat(fields)
