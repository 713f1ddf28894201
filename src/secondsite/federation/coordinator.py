"""The coordinator's side of a consortium: it sends the model round, and writes the report."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import cast

import numpy as np

from secondsite.errors import InputError
from secondsite.federation.exchange import Exchange, ExchangeLog, Transport, unsound
from secondsite.federation.job import Job
from secondsite.federation.protocol import Action, Request
from secondsite.federation.scoring import write_scores
from secondsite.models.abilities import Averageable
from secondsite.models.base import Trainable
from secondsite.models.closing_tour import closing_tour
from secondsite.models.options import MAX_SEED, BackboneOptions, TrainOptions
from secondsite.models.registry import from_file, trainable_class
from secondsite.models.tune_sums import TuneSums
from secondsite.notices import keep_notices
from secondsite.runs.results import Report
from secondsite.runs.schedule import rounds_for
from secondsite.runs.train import note_if_unsettled
from secondsite.storage import run_folder
from secondsite.storage.checkpoints import Checkpoints, VisitCheckpoint
from secondsite.storage.folder_lock import locked
from secondsite.storage.model_file import ModelFile, read_model_file
from secondsite.version import __version__

Tensors = dict[str, np.ndarray]
Average = Callable[[Sequence[Tensors], Sequence[int]], Tensors]  # the mean, with these weights
Stage = Callable[[ModelFile | None], ModelFile]
FEDAVG_EPOCHS = 2  # over all its rounds, in multiples of the preset's
_STORED_KINDS = {"twin": False, "images": True}  # as the checkpoints of format version 1 name them


@keep_notices()
def coordinate(job: Job, transport: Transport, average: Average) -> Report:
    """Train a model across the job's hospitals, have each score it, and write the run folder.

    A checkpoint follows each stage, so the same job resumes after a failure.
    """
    model = read_model_file(run_folder.model_path(job.from_model)) if job.from_model else None
    checkpoints = Checkpoints(job.out, _identity(job, model))
    with locked(job.out):
        done = checkpoints.resume_or_start(job.force)
        exchange = Exchange(transport, ExchangeLog(**done.record) if done else ExchangeLog())
        stages, model = _Strategy(job, exchange, average).stages(), done.model if done else model
        try:
            for at in range(done.visits if done else 0, len(stages)):
                model = stages[at](model)
                checkpoints.save_visit(VisitCheckpoint(at + 1, model, asdict(exchange.log)))
            report = write_scores(job, exchange, cast(ModelFile, model))
        finally:
            checkpoints.remove_if_empty()
        checkpoints.remove()
    return report


def _identity(job: Job, incoming: ModelFile | None) -> dict[str, object]:
    """Return all that decides the model, in the form that unfinished runs have stored."""
    options = asdict(replace(job.options, by=()))
    backbone, _ = options.pop("backbone"), options.pop("checkpoint_classes")
    if not job.options.image_model:
        del options["image_model"]
    kind = _STORED_KINDS.get(job.kind, job.kind)
    return {
        "hospitals": job.sites,
        "settings": (options, backbone, kind, job.strategy),
        "version": __version__,
        "--from model": incoming and incoming.checksum(),
    }


@dataclass(frozen=True)
class _Strategy:
    """The relay or FedAvg, as stages that each take a model file and give the next."""

    job: Job
    exchange: Exchange
    average: Average

    def stages(self) -> list[Stage]:
        """FedAvg first needs one pass over the hospitals, to agree on variables and scales."""
        job, kind = self.job, trainable_class(self.job.kind)
        sites, rounds = job.sites, range(rounds_for(kind, job.options))
        stages: list[Stage] = []
        if kind.surveys and not job.from_model:
            stages += [partial(self._ask, "survey", site, False) for site in sites]
        if kind.settles:
            stages += [partial(self._ask, "visit", site, True) for site in sites]
            stages += [self._later_round for _ in rounds[1:]]
        elif job.strategy == "relay":
            stages += [
                partial(self._ask, "visit", s, r == rounds[-1]) for r in rounds for s in sites
            ]
        else:
            stages += [partial(self._ask, "prepare", site, False) for site in sites]
            stages += [partial(self._fedavg_round, index) for index in rounds]
            stages.append(partial(self._ask, "finish", sites[-1], True))
        alone = partial(self._ask, "calibrate", sites[0], True)
        return [*stages, self._closing_tour if len(sites) > 1 else alone]

    def _later_round(self, file: ModelFile | None) -> ModelFile:
        """Send a model that tours until it settles round the hospitals again, if it has not."""
        model = cast(ModelFile, file)
        if not self._loaded(model).has_settled(self.job.sites):
            for site in self.job.sites:
                model = self._ask("visit", site, True, model)
        return model

    def _closing_tour(self, file: ModelFile | None) -> ModelFile:
        """Calibrate the model from the sums that the hospitals send."""
        job, model = self.job, self._loaded(cast(ModelFile, file))
        requests = [Request("sum", site, job.kind, self._options(True)) for site in job.sites]
        model.check_enough(())
        if model.settles:
            note_if_unsettled(model, job.sites)

        def gather() -> list[TuneSums]:
            replies = self.exchange.ask(requests, model.to_file())
            sums = [cast(TuneSums, reply.sums) for reply, _ in replies]
            for site, own in zip(job.sites, sums, strict=True):
                if not own.fits(model.card):
                    raise unsound(site, "a damaged reply")
            return sums

        closing_tour(model.card, gather, fit=model.fits_calibration)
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
