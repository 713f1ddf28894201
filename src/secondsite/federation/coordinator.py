"""The coordinator's side of a consortium: it has the model trained, and writes the report."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import cast

import numpy as np

from secondsite.errors import InputError
from secondsite.federation.exchange import Exchange, ExchangeLog, Transport
from secondsite.federation.job import Job
from secondsite.federation.protocol import Action, Hello, Request
from secondsite.federation.scoring import write_scores
from secondsite.learners.abilities import Averageable, Summable
from secondsite.learners.base import Trainable
from secondsite.learners.calibration import calibrate_after_training
from secondsite.learners.card import SiteCounts
from secondsite.learners.closing_tour import SummedTune
from secondsite.learners.options import MAX_SEED, BackboneOptions, TrainOptions
from secondsite.learners.registry import from_file, load_as, trainable_class
from secondsite.learners.schedule import rounds_for
from secondsite.learners.sums import FEWEST_MASKED, Totals
from secondsite.notices import keep_notices, kept_notices, notice
from secondsite.report.results import Report
from secondsite.storage.checkpoints import Checkpoints, VisitCheckpoint
from secondsite.storage.folder_lock import locked
from secondsite.storage.model_file import ModelFile
from secondsite.version import __version__

Tensors = dict[str, np.ndarray]
Average = Callable[[Sequence[Tensors], Sequence[int]], Tensors]  # the mean, with these weights
Stage = Callable[[ModelFile | None], ModelFile]
FEDAVG_EPOCHS = 2  # over all its rounds, in multiples of the preset's


@keep_notices()
def coordinate(job: Job, transport: Transport, average: Average) -> Report:
    """Train a model across the job's hospitals, have each score it, and write the run folder.

    A checkpoint follows each stage, so the same job resumes after a failure.
    """
    incoming = job.from_model and load_as(trainable_class(job.kind), job.from_model, "cpu")
    known = incoming.card.trained_at if incoming else []
    model = incoming.shareable().to_file() if incoming else None
    if isinstance(incoming, Summable) and len(job.sites) > 1:
        incoming.require_sums()
    checkpoints = Checkpoints(job.out, _identity(job, model))
    with locked(job.out):
        done = checkpoints.resume_or_start(job.force)
        exchange = Exchange(transport, ExchangeLog(**done.record["log"]) if done else ExchangeLog())
        stages = _Strategy(job, exchange, average, known).stages()
        if done:
            model = done.model
            for message in done.record["notices"]:
                notice(message)
        try:
            for at in range(done.visits if done else 0, len(stages)):
                model = stages[at](model)
                record = {"log": asdict(exchange.log), "notices": kept_notices()}
                checkpoints.save_visit(VisitCheckpoint(at + 1, model, record))
            report = write_scores(job, exchange, cast(ModelFile, model))
        finally:
            checkpoints.remove_if_empty()
        checkpoints.remove()
    return report


def _identity(job: Job, incoming: ModelFile | None) -> dict[str, object]:
    """Return all that decides the model."""
    return {
        "hospitals": job.sites,
        "settings": (asdict(replace(job.options, by=())), job.kind, job.strategy),
        "version": __version__,
        "--from model": incoming and incoming.checksum(),
    }


@dataclass(frozen=True)
class _Strategy:
    """Masked sums, the relay or FedAvg, as stages that each take a model file and give the next."""

    job: Job
    exchange: Exchange
    average: Average
    known: list[str]  # the digests of the sites that the model had learned from before this run

    def stages(self) -> list[Stage]:
        """FedAvg first needs one pass over the hospitals, to agree on variables and scales."""
        job, kind = self.job, trainable_class(self.job.kind)
        sites, rounds = job.sites, range(rounds_for(kind, job.options))
        stages: list[Stage] = []
        if issubclass(kind, Summable) and len(sites) > 1:
            stages += [] if job.from_model else [partial(self._ask, "create", sites[0], False)]
            stages.append(self._fit)
        elif job.strategy == "relay":
            stages += [
                partial(self._ask, "visit", s, r == rounds[-1]) for r in rounds for s in sites
            ]
        else:
            stages += [partial(self._ask, "prepare", site, False) for site in sites]
            stages += [partial(self._fedavg_round, index) for index in rounds]
            stages.append(partial(self._ask, "finish", sites[-1], True))
        if len(sites) == 1:
            stages.append(partial(self._ask, "calibrate", sites[0], True))
        return [*stages, self._closing_tour]

    def _totals(self, step: Action, model: Trainable) -> tuple[Totals, list[Hello]]:
        job = self.job
        requests = [Request(step, site, job.kind, self._options(True)) for site in job.sites]
        return self.exchange.begin_totals(requests, model)

    def _fit(self, file: ModelFile | None) -> ModelFile:
        """Fit the model to totals, on which all the hospitals work at once."""
        model, sites = cast(Summable, self._loaded(cast(ModelFile, file))), self.job.sites
        totals, hellos = self._totals("fit", model)
        if not model.agree_on_variables(totals):
            self.exchange.log.digests.clear()
            totals, hellos = self._totals("fit", model)
        digests = {site: hello.training_digest for site, hello in zip(sites, hellos, strict=True)}
        model.fit_totals(totals, digests, alone=len(sites) < FEWEST_MASKED)
        for hello in hellos:
            model.card.remember(hello.site)
        return model.to_file()

    def _closing_tour(self, file: ModelFile | None) -> ModelFile:
        """Count the patients and, at several hospitals, calibrate the model from totals."""
        model = self._loaded(cast(ModelFile, file))
        model.check_enough(())
        totals, _ = self._totals("close", model)
        if len(self.job.sites) > 1:
            calibrate_after_training(
                model.card, SummedTune(totals), None, fit=model.fits_calibration
            )
        model.card.add_counts(totals(SiteCounts.patients, self.known))
        return model.to_file()

    def _options(self, exists: bool) -> TrainOptions:
        """Return the options of one step. A model that `exists` has its own backbone."""
        options = replace(self.job.options, rounds=1)
        if self.job.strategy == "fedavg" and not exists:
            # A model that is given a penalty's weight is one that is trained on, as FedAvg needs.
            usual = trainable_class(self.job.kind).preset_penalties(options)
            options = replace(options, fisher=usual.fisher)
        frozen = BackboneOptions(frozen=options.backbone.frozen)
        return replace(options, backbone=frozen, image_model=None) if exists else options

    def _ask(self, step: Action, site: str, final: bool, model: ModelFile | None) -> ModelFile:
        request = Request(step, site, self.job.kind, self._options(model is not None), final)
        return cast(ModelFile, self.exchange.ask([request], model)[0][1])

    def _fedavg_round(self, index: int, incoming: ModelFile | None) -> ModelFile:
        """Train a copy at every hospital, and average them by their numbers of patients."""
        job, start = self.job, cast(ModelFile, incoming)
        recipe, rounds = self._averageable(start).recipe, job.options.rounds
        epochs = job.options.epochs or math.ceil(FEDAVG_EPOCHS * recipe.epochs / rounds)
        seed = (recipe.seed + index) % (MAX_SEED + 1)
        options = replace(self._options(exists=True), epochs=epochs, seed=seed, anchored=False)
        requests = [Request("visit", site, job.kind, options) for site in job.sites]
        replies, files = zip(*self.exchange.ask(requests, start), strict=True)
        for site, file in zip(job.sites, files, strict=True):
            if _shapes(file) != _shapes(start):
                raise InputError(f"{site} returned a model of another shape. Have it checked.")
        # A tensor that no site has changed, such as a frozen backbone's, keeps its exact bits.
        changed = [
            name
            for name, old in start.tensors.items()
            if old.dtype.kind == "f" and any((f.tensors[name] != old).any() for f in files)
        ]
        each = [{name: file.tensors[name] for name in changed} for file in files]
        mean = self.average(each, [reply.patients for reply in replies]) if changed else {}
        averaged = replace(start, tensors=start.tensors | mean)
        if index < rounds - 1:
            return averaged
        # The last round's visits are kept, so that a later site knows how much came before it.
        model = self._averageable(averaged)
        model.add_visits([self._averageable(file) for file in files])
        model.card.changes += (f"averaged by FedAvg in {rounds} rounds, with no anchor",)
        return model.to_file()

    def _loaded(self, file: ModelFile) -> Trainable:
        return from_file(trainable_class(self.job.kind), file, self.job.out, "cpu")

    def _averageable(self, file: ModelFile) -> Averageable:
        return cast(Averageable, self._loaded(file))


def _shapes(file: ModelFile) -> dict[str, tuple[int, ...]]:
    return {name: tensor.shape for name, tensor in file.tensors.items()}
