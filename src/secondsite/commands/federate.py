"""The commands under `federate`. They import Flower when they are called, since it is an extra."""

import contextlib
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from secondsite.arguments import RESAMPLES, Place
from secondsite.errors import InputError
from secondsite.federation.coordinator import ROUNDS, Job
from secondsite.federation.node import Node
from secondsite.learners.options import LEARNERS, options_of
from secondsite.learners.registry import file_of
from secondsite.report.results import Report
from secondsite.sites.sources import subgroup_columns


def keys(folder: Place, hospitals: Sequence[str], *, host: str, port: int = 9092) -> Path:
    """Make the certificates and keys of a pilot.

    Args:
        folder: The folder to write into.
        hospitals: The hospitals' names.
        host: The name or the address at which the hospitals reach the coordinator.
        port: The coordinator's port.

    Returns:
        The coordinator's own folder.
    """
    from secondsite.federation.flower.keys import COORDINATOR, make_keys

    make_keys(Path(folder), list(hospitals), host, port)
    return Path(folder) / COORDINATOR


def join(keys: Place, site: Place, *, validation_only: bool = False, device: str = "auto") -> None:
    """Join a consortium from a hospital, until Ctrl-C.

    Args:
        keys: Your folder from `federate keys`.
        site: This hospital's data.
        validation_only: Whether to only score models, and refuse to train.
        device: Where to compute: "cpu", "cuda", "mps", or "auto" for a GPU if there is one.
    """
    from secondsite.federation.flower import supernode

    with contextlib.suppress(KeyboardInterrupt):
        supernode.join(Node(Path(site), Path(keys), validation_only, device), threading.Event())


def run(
    keys: Place,
    hospitals: Sequence[str] = (),
    *,
    out: Place,
    external: Sequence[str] = (),
    timeout: float = 120,
    **job: Any,
) -> Report:
    """Coordinate training at the hospitals that join.

    Args:
        keys: Your folder from `federate keys`.
        hospitals: The hospitals, in the order of training. By default, all that have keys.
        out: The run folder to write.
        external: A hospital that only scores the model.
        timeout: The longest wait for a hospital, in minutes.
        **job: The arguments of `_job`.
    """
    from secondsite.federation.flower import superlink
    from secondsite.federation.flower.keys import read_keys

    known = read_keys(Path(keys), coordinator=True).hospitals
    inside = hospitals or [name for name in known if name not in external]
    return superlink.run(Path(keys), _job(inside, external, out, **job), timeout)


def trial(
    sites: Sequence[Place],
    *,
    out: Place,
    external: Sequence[Place] = (),
    timeout: float = 120,
    device: str = "auto",
    **job: Any,
) -> Report:
    """Try a consortium on this machine, a node for each site.

    Args:
        sites: The hospitals' data, in the order of training.
        out: The run folder to write.
        external: The data of a hospital that only scores the model.
        timeout: The longest wait for a hospital, in minutes.
        device: Where to compute: "cpu", "cuda", "mps", or "auto" for a GPU if there is one.
        **job: The arguments of `_job`.
    """
    from secondsite.federation.flower import trial

    names = trial.names_of(paths := [Path(site) for site in (*sites, *external)])
    asked = _job(names[: len(sites)], names[len(sites) :], out, **job)
    return trial.trial(dict(zip(names, paths, strict=True)), asked, timeout, device)


def _job(
    hospitals: Sequence[str],
    external: Sequence[str],
    out: Place,
    *,
    model: str | None = None,
    images: bool = False,
    strategy: str = "relay",
    rounds: int | None = None,
    from_model: Place | None = None,
    by: Sequence[str] = (),
    resamples: int = RESAMPLES,
    force: bool = False,
    **settings: Any,
) -> Job:
    """Return what `run` and `trial` ask of the coordinator.

    Args:
        model: The learner: "regression", "trees", "twin" or "images". The default is that of
            `from_model`, or else a twin.
        images: The same as `model=images`.
        strategy: "relay" trains at the hospitals in turn, and "fedavg" at all of them at once.
        rounds: The number of rounds: by default 1 for the relay, and 10 for FedAvg.
        from_model: A model to train further, in place of a new one.
        by: A column that forms subgroups, such as sex.
        resamples: The number of resamples of patients, from which the intervals come.
        force: Whether to overwrite earlier results.
        **settings: Those of the learner.
    """
    if images and model not in (None, "images"):
        raise InputError(f"`images=True` and `model={model}` contradict each other. Give only one.")
    usual = file_of(from_model).kind if from_model else "twin"
    learner = "images" if images else model or usual
    if rounds is None and learner in LEARNERS and "rounds" in LEARNERS[learner]().settings:
        rounds = ROUNDS.get(strategy, 1)
    return Job(
        tuple(hospitals),
        tuple(external),
        Path(out),
        options_of(learner, **settings, rounds=1 if rounds is None else rounds),
        from_model=Path(from_model) if from_model else None,
        strategy=strategy,  # type: ignore[arg-type]
        resamples=resamples,
        force=force,
        by=tuple(subgroup_columns(by)),
    )
