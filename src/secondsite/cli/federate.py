"""The commands under `federate`."""

import contextlib
import threading
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from secondsite.cli import options
from secondsite.cli.output import show_run
from secondsite.errors import InputError

if TYPE_CHECKING:
    from secondsite.federation.job import Job


Keys = Annotated[Path, Argument(metavar="KEYS", help="Your folder from `federate keys`.")]
Kind = Annotated[
    str | None,
    Option(
        "--model",
        metavar="regression|trees|twin|images",
        help="The kind of model. The default is that of --from, or else a twin.",
    ),
]
Images = Annotated[bool, Option("--images", help="The same as --model images.")]
Strategy = Annotated[
    str,
    Option(metavar="relay|fedavg", help="Visit the hospitals in turn, or train at all at once."),
]
Rounds = Annotated[
    int | None,
    Option(
        metavar="N", help="The number of rounds: by default 1 for the relay, and 10 for FedAvg."
    ),
]
Timeout = Annotated[float, Option(metavar="MINUTES", help="The longest wait for a hospital.")]


def keys(
    folder: options.Folder,
    hospitals: Annotated[list[str], Argument(metavar="HOSPITAL...", help="The hospitals' names.")],
    host: Annotated[str, Option(metavar="NAME", help="Where hospitals reach the coordinator.")],
    port: Annotated[int, Option(metavar="N", help="The coordinator's port.")] = 9092,
) -> None:
    """Make the certificates and keys of a pilot."""
    from secondsite.federation.flower.keys import COORDINATOR, make_keys

    make_keys(folder, hospitals, host, port)
    print(f"Keep {folder / COORDINATOR}. Give each hospital its own folder, by a safe way.")


def join(
    keys: Keys,
    site: options.Site,
    validation_only: Annotated[
        bool, Option("--validation-only", help="Score models, and refuse to train.")
    ] = False,
    device: options.Device = "auto",
) -> None:
    """Join a consortium from a hospital, until Ctrl-C."""
    from secondsite.federation.flower import supernode
    from secondsite.federation.node import Node

    with contextlib.suppress(KeyboardInterrupt):
        supernode.join(Node(site, keys, validation_only, device), threading.Event())


def run(
    keys: Keys,
    out: options.OutFolder,
    hospitals: Annotated[
        list[str] | None,
        Argument(
            metavar="[HOSPITAL]...",
            help="The hospitals, in visiting order. By default, all that have keys.",
        ),
    ] = None,
    external: Annotated[
        list[str] | None,
        Option(metavar="HOSPITAL", help="A hospital that only scores the model. May be repeated."),
    ] = None,
    model: Kind = None,
    images: Images = False,
    strategy: Strategy = "relay",
    rounds: Rounds = None,
    timeout: Timeout = 120,
    from_model: options.From = None,
    preset: options.Preset = None,
    fisher: options.Fisher = None,
    cmp: options.Cmp = None,
    cmp_form: options.CmpForm = None,
    positive: options.Positive = None,
    by: options.By = None,
    epochs: options.Epochs = None,
    seed: options.Seed = None,
    backbone: options.Backbone = None,
    weights: options.Weights = None,
    frozen: options.Frozen = None,
    size: options.Size = None,
    crop: options.Crop = None,
    mean: options.Mean = None,
    std: options.Std = None,
    resamples: options.Resamples = 1000,
    force: options.Force = False,
    image_model: options.ImageModel = None,
) -> None:
    """Coordinate training at the hospitals that join."""
    given = options.given(locals())
    from secondsite.federation.flower import superlink
    from secondsite.federation.flower.keys import read_keys

    known, outside = read_keys(keys, coordinator=True).hospitals, external or []
    inside = hospitals or [name for name in known if name not in outside]
    show_run(superlink.run(keys, _job(inside, outside, given), timeout))


def trial(
    sites: options.Sites,
    out: options.OutFolder,
    external: options.External = None,
    model: Kind = None,
    images: Images = False,
    strategy: Strategy = "relay",
    rounds: Rounds = None,
    timeout: Timeout = 120,
    from_model: options.From = None,
    preset: options.Preset = None,
    fisher: options.Fisher = None,
    cmp: options.Cmp = None,
    cmp_form: options.CmpForm = None,
    positive: options.Positive = None,
    by: options.By = None,
    epochs: options.Epochs = None,
    seed: options.Seed = None,
    backbone: options.Backbone = None,
    weights: options.Weights = None,
    frozen: options.Frozen = None,
    size: options.Size = None,
    crop: options.Crop = None,
    mean: options.Mean = None,
    std: options.Std = None,
    resamples: options.Resamples = 1000,
    device: options.Device = "auto",
    force: options.Force = False,
    image_model: options.ImageModel = None,
) -> None:
    """Try a consortium on this machine, a node for each site."""
    given = options.given(locals())
    from secondsite.federation.flower import trial

    names = trial.names_of(paths := [*sites, *(external or [])])
    job = _job(names[: len(sites)], names[len(sites) :], given)
    show_run(trial.trial(dict(zip(names, paths, strict=True)), job, timeout, device))


def _kind(given: dict[str, Any]) -> str:
    from secondsite.storage.model_file import read_model_file
    from secondsite.storage.run_folder import model_path

    named = given.get("model")
    if given["images"] and named not in (None, "images"):
        raise InputError(f"--images and --model {named} contradict each other. Give only one.")
    if named or given["images"]:
        return named or "images"
    incoming = given.get("from_model")
    return read_model_file(model_path(incoming)).kind if incoming else "twin"


def _job(sites: list[str], external: list[str], given: dict[str, Any]) -> "Job":
    """Gather a command's options into a job. Its fields and theirs have the same names."""
    from secondsite.federation.job import ROUNDS, Job
    from secondsite.learners.options import LEARNERS, options_of
    from secondsite.sites.sources import subgroup_columns

    given = {"rounds": ROUNDS.get(given["strategy"], 1)} | given
    names = {name for kind in LEARNERS.values() for name in kind().settings} - {"device"}
    if given["strategy"] == "fedavg" and _kind(given) in ("regression", "trees"):
        del given["rounds"]
    given["options"] = options_of(_kind(given), **{k: v for k, v in given.items() if k in names})
    given |= {"sites": tuple(sites), "external": tuple(external)}
    given["by"] = tuple(subgroup_columns(given.get("by", ())))
    return Job(**{field.name: given[field.name] for field in fields(Job) if field.name in given})
