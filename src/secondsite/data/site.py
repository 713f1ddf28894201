"""A site: one hospital's stays, read from any known layout."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from secondsite.data import splits
from secondsite.data.description import DESCRIPTION_FILE, Description, read_description
from secondsite.data.files import require_exists
from secondsite.data.physionet import read_physionet
from secondsite.data.stays import Stays
from secondsite.data.tables import read_table
from secondsite.data.wide import read_wide
from secondsite.errors import InputError, suggestion


@dataclass(frozen=True)
class Site:
    name: str
    path: Path
    stays: Stays
    simulated: bool = False
    own_split: np.ndarray | None = None  # (S,) the part of each stay, if the data names it

    @cached_property
    def digest(self) -> str:
        return self.stays.digest()

    def parts(self, seed: int) -> tuple[Stays, Stays, Stays]:
        """Train, tune and internal test."""
        part = splits.split(self.stays.patients, seed, self.own_split)
        train, tune, test = (self.stays.select(part == p) for p in range(len(splits.PARTS)))
        return train, tune, test


def read_site(path: Path, positive: str | None = None) -> Site:
    """Read a site. `positive` is the label of the event, where the labels are not 0 and 1."""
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
    else:
        stays, own_split = read_wide(read_table(data), description.positive or positive)
    columns = stays.columns(description.treatments)
    if (columns < 0).any():
        absent = description.treatments[columns.argmin()]
        raise InputError(
            f"{path}: the treatment {absent!r} is not a variable of {data.name}. "
            + suggestion(absent, stays.variables)
        )
    stays = replace(stays, treatments=frozenset(stays.variables[column] for column in columns))
    return Site(description.name or _name(named), path, stays, description.simulated, own_split)


def with_distinct_names(sites: list[Site]) -> list[Site]:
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


def _name(path: Path) -> str:
    if path.is_dir():
        return path.resolve().name
    return Path(path.name.removesuffix(".gz")).stem
