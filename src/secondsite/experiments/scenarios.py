"""A scenario's sites, and the ways in which they are arranged for training."""

import math
import os
import re
from dataclasses import dataclass
from itertools import permutations
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from secondsite.datasets.simulated_stays import EFFECTS, HOSPITALS, Noise, run_cohort
from secondsite.errors import InputError, listed
from secondsite.experiments.settings import Scenario
from secondsite.learners.card import Card
from secondsite.learners.development import RunSites, read_run_sites
from secondsite.sites.settings import StrictSettings, validated
from secondsite.sites.sources import describe_site

MAX_ORDERS = 120
_PATHS = ("data", "static", "outcomes", "images", "masks")


class Simulated(StrictSettings):
    """The settings of a site that the study simulates."""

    simulate: Literal["north", "south", "east"]
    stays: Annotated[int, Field(ge=1, le=100_000)] = 1500
    shift: Annotated[float, Field(ge=0, le=4)] = 1.0


@dataclass(frozen=True)
class Arrangement:
    """One order of the development sites, and the one that is left out, if any."""

    order: tuple[str, ...]  # the sites that are trained on
    left_out: str | None


def read_scenario(scenario: Scenario, folder: Path) -> RunSites:
    """Read a scenario's sites as `train` would. Its paths count from `folder`."""
    sites = [_source(site, folder) for site in scenario.sites]
    external = [_source(site, folder) for site in scenario.external]
    options = scenario.options
    card = Card(0, positive=None if options.positive is None else str(options.positive))
    return read_run_sites(options.model_class().new_reader(card, ()), sites, external, card)


def _source(given: Any, folder: Path) -> Any:
    """Turn one entry of `sites` or `external` into something that a reader takes."""
    if isinstance(given, str):
        return located(given, folder)
    if isinstance(given, int | float | list):
        raise InputError(f"The study has the site {given}. Give a path in quotes, or a table.")
    if not isinstance(given, dict):
        return given
    if "simulate" in given:
        asked = validated("A simulated site", given, Simulated, Simulated, "guides/studies.md")
        index = [hospital.name for hospital in HOSPITALS].index(asked.simulate)
        noise = Noise.draw(asked.stays, np.random.default_rng([0, index]))
        records = run_cohort(HOSPITALS[index].shifted(asked.shift), noise).records(asked.simulate)
        return describe_site(records, name=asked.simulate, treatments=list(EFFECTS))
    if "data" not in given:
        raise InputError(f"A site of the study has only {listed(given)}. Give it `data` too.")
    paths = {k: located(v, folder) for k, v in given.items() if k in _PATHS and isinstance(v, str)}
    return describe_site(**given | paths)


def located(path: str, folder: Path) -> Path:
    """Return a path as counted from `folder`, or from an environment variable given as $NAME."""
    if not (found := re.match(r"\$(\w+)[/\\]?(.*)", path)):
        return folder / path
    if not os.environ.get(found[1]):
        raise InputError(
            f"The study needs {path}, but {found[1]} is not set. Set it to the folder."
        )
    return Path(os.environ[found[1]]) / found[2]


def arrangements(scenario: Scenario, cohort: RunSites) -> list[Arrangement]:
    """Return each order that the scenario asks for, with each site left out if it asks for that."""
    names = tuple(site.name for site in cohort.development)
    if scenario.leave_one_out and len(names) < 2:
        raise InputError(f"leave_one_out needs two sites or more, and there is only {names[0]}.")
    if scenario.orders == "all" and math.factorial(len(names)) > MAX_ORDERS:
        raise InputError(
            f"{len(names)} sites have over {MAX_ORDERS} orders, which is the limit. "
            'List some, or use orders = "reversed".'
        )
    if isinstance(scenario.orders, str):
        known = {"given": [names], "reversed": [names, names[::-1]], "all": permutations(names)}
        orders = list(known[scenario.orders])
    elif not (orders := list(scenario.orders)) or any(sorted(o) != sorted(names) for o in orders):
        raise InputError(f"Each of the orders must name every site once: {listed(names, 20)}.")
    found = [
        Arrangement(tuple(name for name in order if name != left_out), left_out)
        for left_out in (names if scenario.leave_one_out else [None])
        for order in orders
    ]
    return list(dict.fromkeys(found))
