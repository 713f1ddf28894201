"""Simulate or download data on which to try secondsite."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from secondsite.arguments import MAX_SEED, Place, checked
from secondsite.datasets import physionet2019 as physionet
from secondsite.datasets.simulated_stays import EFFECTS, HOSPITALS, VARIABLES, Noise, run_cohort
from secondsite.errors import InputError, require_choice, require_range
from secondsite.progress import progress
from secondsite.sites.settings import DESCRIPTION_FILE
from secondsite.storage.writing import csv_bytes, require_writable, write_files

MAX_SIMULATED_STAYS = 999_999
_BLOCK = 20_000  # stays that are simulated at once
_TABLE = "simulated_stays.csv"
_DESCRIPTION = f"""\
# Simulated by secondsite. These are not real patients.
simulated = true
data = "{_TABLE}"
treatments = [{", ".join(f'"{name}"' for name in EFFECTS)}]
units = {{ {", ".join(f'{name} = "{one.unit}"' for name, one in VARIABLES.items())} }}
"""


@dataclass(frozen=True)
class Dataset:
    """The result of `simulate` or `download`.

    Attributes:
        sites: The folder of each hospital, which can be given to any command as a site.
    """

    sites: list[Path]


@checked
def simulate(out: Place, *, stays: int = 1500, seed: int = 0, force: bool = False) -> Dataset:
    """Write three simulated hospitals as files.

    They are named north, south and east.

    Args:
        out: The folder to write into. Each hospital gets a folder with a table and a site.toml.
        stays: The number of stays at each hospital.
        seed: The seed of the random draws. Another seed gives other patients.
        force: Overwrite files that are already there with other content.

    Returns:
        A `Dataset`, whose `sites` are the three folders.
    """
    require_range("stays", stays, 1, MAX_SIMULATED_STAYS)
    require_range("seed", seed, 0, MAX_SEED)
    require_writable(Path(out))
    folders = [Path(out) / hospital.name for hospital in HOSPITALS]
    files: dict[Path, Callable[[], Iterable[bytes]]] = {}
    for index, folder in enumerate(folders):
        files[folder / _TABLE] = partial(_records, index, stays, seed)
        # A description beside its table is kept, since the user may have added to it.
        if force or not all((folder / name).is_file() for name in (_TABLE, DESCRIPTION_FILE)):
            files[folder / DESCRIPTION_FILE] = lambda: [_DESCRIPTION.encode()]
    for path, content in files.items():
        if path.is_file() and not force and not _holds(path, content()):
            raise InputError(
                f"{path} exists. Choose another folder, or add `force=True` to overwrite it."
            )
    write_files({path: content() for path, content in files.items()})
    return Dataset(folders)


def _records(index: int, stays: int, seed: int) -> Iterator[bytes]:
    """Yield one hospital's table as CSV, a block of stays at a time."""
    hospital, rng = HOSPITALS[index], np.random.default_rng([seed, index])
    with progress(f"Simulating {hospital.name}", stays) as advance:
        for done in range(0, stays, _BLOCK):
            cohort = run_cohort(hospital, Noise.draw(min(_BLOCK, stays - done), rng))
            yield csv_bytes(cohort.records(hospital.name, done + 1), header=not done)
            advance(_BLOCK)


def _holds(path: Path, chunks: Iterable[bytes]) -> bool:
    """Return whether a file's content is exactly these chunks."""
    with path.open("rb") as file:
        return all(file.read(len(chunk)) == chunk for chunk in chunks) and not file.read(1)


@checked
def download(dataset: str, out: Place) -> Dataset:
    """Download a public data set.

    If it is interrupted, run it again to fetch what is missing.

    Args:
        dataset: The name of the data set. The only one is physionet2019, which has hospitals A
            and B of the PhysioNet/CinC Challenge 2019.
        out: The folder to write into. Each hospital gets a folder of its own there.

    Returns:
        A `Dataset`, whose `sites` are the hospitals' folders.
    """
    require_choice("dataset", dataset, ("physionet2019",))
    require_writable(Path(out))
    return Dataset([physionet.download_set(s, Path(out)) for s in physionet.SETS])
