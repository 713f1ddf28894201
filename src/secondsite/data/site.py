"""A site: one hospital's data, read from any known layout."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Generic, Protocol, Self, TypeVar

import numpy as np
import polars as pl

from secondsite.data import splits
from secondsite.data.description import DESCRIPTION_FILE, Description, read_description
from secondsite.data.files import require_exists
from secondsite.data.physionet import read_physionet
from secondsite.data.simulator import ID_PREFIX
from secondsite.data.stays import Stays
from secondsite.data.tables import read_table
from secondsite.data.wide import read_wide
from secondsite.errors import InputError, suggestion


class Data(Protocol):
    """Units (stays, images) that each belong to a patient and give one or more of N rows."""

    @property
    def ids(self) -> pl.Series: ...
    @property
    def patients(self) -> pl.Series: ...
    @property
    def label_matrix(self) -> np.ndarray:
        """(N, K), NaN where unknown."""

    def __len__(self) -> int: ...
    def select(self, chosen: np.ndarray) -> Self: ...
    def digest(self) -> str: ...
    def keys(self) -> pl.DataFrame:
        """N rows of patient, id, time, and any columns for subgroups."""


D = TypeVar("D", bound=Data)


@dataclass(frozen=True)
class Site(Generic[D]):
    name: str
    path: Path
    data: D
    simulated: bool = False
    own_split: np.ndarray | None = None  # the part of each unit, if the data names it

    @cached_property
    def digest(self) -> str:
        return self.data.digest()

    def parts(self, seed: int) -> tuple[D, D, D]:
        """Train, tune and internal test."""
        part = splits.split(self.data.patients, seed, self.own_split)
        train, tune, test = (self.data.select(part == p) for p in range(len(splits.PARTS)))
        return train, tune, test


def read_site(path: Path, positive: str | None = None, by: Sequence[str] = ()) -> Site[Stays]:
    """Read stays. `positive` is the event's label if labels are words; `by` names subgroups."""
    require_exists(path)
    if (path / DESCRIPTION_FILE).is_file():
        path = path / DESCRIPTION_FILE
    if path.suffix.lower() == ".toml":
        description = read_description(path)
        data = path.parent / description.data
        require_exists(data)
        named = path.parent if path.name == DESCRIPTION_FILE else path
    else:
        description, data, named = Description(data=path.name), path, path

    if data.is_dir() or data.suffix.lower() in (".zip", ".psv"):
        stays, own_split = read_physionet(data), None
        columns = _columns(stays, by, path, "--by")
        values = [
            pl.Series(stays.variables[c], stays.values[:, c], nan_to_null=True) for c in columns
        ]
        stays = stays.with_groups(pl.DataFrame(values), stays.stay_of_row)
    else:
        stays, own_split = read_wide(read_table(data), description.positive or positive, by)
    columns = _columns(stays, description.treatments, path, "the treatment")
    stays = replace(stays, treatments=frozenset(stays.variables[column] for column in columns))
    simulated = description.simulated or stays.ids.str.starts_with(ID_PREFIX).any()
    return Site(description.name or site_name(named), path, stays, simulated, own_split)


def _columns(stays: Stays, names: Sequence[str], path: Path, what: str) -> list[int]:
    columns = stays.columns(names)
    if (columns < 0).any():
        absent = names[int(columns.argmin())]
        hint = suggestion(absent, stays.variables)
        raise InputError(f"{path}: {what} {absent!r} is not one of its variables. {hint}")
    return list(dict.fromkeys(columns.tolist()))


def with_distinct_names(sites: list[Site[D]]) -> list[Site[D]]:
    """Tell sites of one name apart by their folders, or else by number."""
    names = [site.name for site in sites]
    names = [
        f"{site.path.absolute().parent.name}/{site.name}"
        if names.count(site.name) > 1
        else site.name
        for site in sites
    ]
    return [
        replace(site, name=f"{name} ({index + 1})" if names.count(name) > 1 else name)
        for index, (site, name) in enumerate(zip(sites, names, strict=True))
    ]


def site_name(path: Path) -> str:
    if path.is_dir():
        return path.resolve().name
    return Path(path.name.removesuffix(".gz")).stem
