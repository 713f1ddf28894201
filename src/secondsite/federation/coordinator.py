"""The coordinator's side: the model's way from hospital to hospital, and the report."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, cast

import numpy as np
import torch

from secondsite.errors import InputError
from secondsite.evidence.validation import EvaluatedSite, Validation
from secondsite.federation.exchange import Exchange, ExchangeLog, Transport
from secondsite.federation.job import Job
from secondsite.federation.protocol import Request, SiteReport, Step
from secondsite.models.base import stored_model
from secondsite.models.options import BackboneOptions
from secondsite.models.twin.report import add_forecasts
from secondsite.notices import keep_notices, notice
from secondsite.runs.evaluate import Extras, add_model, write_report
from secondsite.runs.results import Report
from secondsite.storage import run_folder
from secondsite.storage.checkpoints import Checkpoints, VisitCheckpoint
from secondsite.storage.folder_lock import locked
from secondsite.storage.model_file import ModelFile, read_model_file
from secondsite.version import __version__
from secondsite.workflows import train as training
from secondsite.workflows import train_images as image_training

Tensors = dict[str, np.ndarray]
Average = Callable[[Sequence[Tensors], Sequence[int]], Tensors]  # with these weights
Stage = Callable[[ModelFile | None], ModelFile]
FEDAVG_EPOCHS = 2  # over all its rounds, in multiples of the preset's


@keep_notices()
def coordinate(job: Job, post: Transport, average: Average) -> Report:
    model = read_model_file(run_folder.model_path(job.from_model)) if job.from_model else None
    settings = asdict(replace(job.options, by=())), asdict(job.backbone), job.images, job.strategy
    identity = {"hospitals": job.sites, "settings": settings, "version": __version__}
    unfinished = Checkpoints(job.out, identity | {"--from model": model and model.checksum()})
    with locked(job.out):
        done = unfinished.begin(job.force)
        exchange = Exchange(post, ExchangeLog(**done.record) if done else ExchangeLog())
        stages, model = _Way(job, exchange, average).stages(), done.model if done else model
        try:
            for at in range(done.visits if done else 0, len(stages)):
                model = stages[at](model)
                unfinished.hand_over(VisitCheckpoint(at + 1, model, asdict(exchange.ledger)))
            report = _report(job, exchange, cast(ModelFile, model))
        finally:
            unfinished.end_if_empty()
        unfinished.end()
    return report


@dataclass(frozen=True)
class _Way:
    job: Job
    exchange: Exchange
    average: Average

    def stages(self) -> list[Stage]:
        """Each ends in a hand-over. FedAvg needs common variables and scales before it starts."""
        sites, rounds = self.job.sites, range(self.job.options.rounds)
        if self.job.strategy == "relay":
            return [partial(self._hop, "visit", s, r == rounds[-1]) for r in rounds for s in sites]
        return [
            *(partial(self._hop, "arrive", site, False) for site in sites),
            *(partial(self._round, index) for index in rounds),
            partial(self._hop, "settle", sites[-1], True),
        ]

    def _hop(self, step: Step, site: str, last: bool, model: ModelFile | None) -> ModelFile:
        job = self.job
        shape = BackboneOptions(frozen=job.backbone.frozen) if model else job.backbone
        request = Request(
            step, site, job.images, replace(job.options, rounds=1, by=()), shape, last
        )
        return cast(ModelFile, self.exchange.ask([request], model)[0][1])

    def _round(self, index: int, start: ModelFile | None) -> ModelFile:
        job, model = self.job, cast(ModelFile, start)
        recipe = model.details["settings"]["recipe"]
        epochs = job.options.epochs or math.ceil(
            FEDAVG_EPOCHS * recipe["epochs"] / job.options.rounds
        )
        seed = (recipe["seed"] + index) % 2**32
        options = replace(job.options, rounds=1, by=(), epochs=epochs, seed=seed, anchored=False)
        requests = [Request("visit", site, job.images, options) for site in job.sites]
        replies, files = zip(*self.exchange.ask(requests, model), strict=True)
        for site, file in zip(job.sites, files, strict=True):
            if _shapes(file) != _shapes(model):
                raise InputError(f"{site} returned a model of another shape. Have it checked.")
        # What no site has moved stays as it is, to the bit: a frozen backbone, for one.
        moved = [
            name
            for name, old in model.tensors.items()
            if old.dtype.kind == "f" and any((f.tensors[name] != old).any() for f in files)
        ]
        each = [{name: file.tensors[name] for name in moved} for file in files]
        mean = self.average(each, [reply.patients for reply in replies]) if moved else {}
        last = index == job.options.rounds - 1
        details = _after_fedavg(model.details, files, index + 1) if last else model.details
        return ModelFile(model.kind, model.tensors | mean, details)


def _after_fedavg(
    details: dict[str, Any], files: Sequence[ModelFile], rounds: int
) -> dict[str, Any]:
    """With the last round's visits, so that a later site knows how much came before it."""
    changes = [
        *details["card"]["changes"],
        f"averaged by FedAvg in {rounds} rounds, with no anchor",
    ]
    visits = {
        key: [*old, *(visit for file in files for visit in file.details[key][len(old) :])]
        for key, old in details.items()
        if key.endswith("visits")
    }
    return details | visits | {"card": details["card"] | {"changes": changes}}


def _shapes(file: ModelFile) -> dict[str, tuple[int, ...]]:
    return {name: tensor.shape for name, tensor in file.tensors.items()}


def _report(job: Job, exchange: Exchange, file: ModelFile) -> Report:
    model = stored_model(job.out, file, torch.device("cpu"))
    card, ledger = model.card, exchange.ledger
    asked = partial(Request, images=job.images, options=job.options, resamples=job.resamples)
    requests = [asked("test", s) for s in job.sites] + [asked("validate", s) for s in job.external]
    replies = exchange.ask(requests, file)
    found = {
        r.site: cast(SiteReport, one.findings)
        for r, (one, _) in zip(requests, replies, strict=True)
    }
    outside = dict(zip(job.external, (r.digest for r, _ in replies[len(job.sites) :]), strict=True))
    for name, digest in outside.items():
        if any(site.digest == digest for site in card.sites):
            raise InputError(
                f"{name} is not external: the model has learned from the same data. "
                "Leave it out of --external."
            )
    sites = [
        EvaluatedSite(
            name, "external" if name in job.external else "internal test", f.simulated, f.evidence
        )
        for name, f in found.items()
    ]
    notice(
        "The hospitals' data never met, so it could not be checked for patients that they share."
    )
    for name, count in ledger.notices.items():
        if count:
            notice(f"{name} has {count} notice(s) on its data. They stay in its own log.")
    extras = Extras(image_training.TITLE if job.images else training.TITLE)
    traffic = {"messages": ledger.messages, "bytes_sent": ledger.sent_bytes}
    extras.settings = {"strategy": job.strategy, "rounds": job.options.rounds, **traffic}
    if job.strategy == "fedavg":
        extras.settings |= {"fisher": 0.0, "anchored": "none"}
    if forecasts := {name: site.forecasts for name, site in found.items() if site.forecasts}:
        add_forecasts(extras, forecasts, {site.name: site.heading for site in sites})
    add_model(extras, model, {digest: name for name, digest in outside.items()})
    validation = Validation(card.outcome, sites, card.threshold, job.resamples)
    return write_report(job.out, validation, extras, force=True)
