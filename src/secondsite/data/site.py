"""A site: one hospital's data, of stays or of any other kind."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Generic, Protocol, Self, TypeVar

import numpy as np
import polars as pl

from secondsite.data import splits


class Data(Protocol):
    """Units (stays, images) that each belong to a patient and give one or more of N rows."""

    @property
    def ids(self) -> pl.Series: ...
    @property
    def patients(self) -> pl.Series: ...
    @property
    def label_matrix(self) -> np.ndarray:
        """(N, K), NaN where unknown."""

    @property
    def hours(self) -> np.ndarray | None:
        """(N,) the hour of the stay, for data that has one."""

    def __len__(self) -> int: ...
    def select(self, chosen: np.ndarray) -> Self: ...
    def digest(self) -> str: ...
    def keys(self) -> pl.DataFrame:
        """N rows of patient, id, time, and any columns for subgroups."""


D = TypeVar("D", bound=Data)


@dataclass(frozen=True)
class Site(Generic[D]):
    name: str
    source: str  # where it came from, for messages
    data: D
    simulated: bool = False
    own_split: np.ndarray | None = None  # the part of each unit, if the data names it
    layout: str = ""

    @cached_property
    def digest(self) -> str:
        return self.data.digest()

    def parts(self, seed: int) -> tuple[D, D, D]:
        """Train, tune and internal test."""
        part = splits.split(self.data.patients, seed, self.own_split)
        train, tune, test = (self.data.select(part == p) for p in range(len(splits.PARTS)))
        return train, tune, test


@dataclass(frozen=True)
class SiteFragment(Generic[D]):
    """The training data that is in one place, with its site's tune part."""

    name: str
    key: str  # tells a fragment that is met again
    train: D
    tune: D


def with_distinct_names(sites: list[Site[D]]) -> list[Site[D]]:
    """Tell sites of one name apart by their folders, or else by number."""
    names = [site.name for site in sites]
    folders = [Path(site.source).parent.name for site in sites]
    names = [
        f"{f}/{n}" if f and names.count(n) > 1 else n for f, n in zip(folders, names, strict=True)
    ]
    return [
        replace(site, name=f"{name} ({index + 1})" if names.count(name) > 1 else name)
        for index, (site, name) in enumerate(zip(sites, names, strict=True))
    ]


def site_name(path: Path) -> str:
    if path.is_dir():
        return path.resolve().name
    return Path(path.name.removesuffix(".gz")).stem
