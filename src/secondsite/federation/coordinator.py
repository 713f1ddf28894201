"""The coordinator's side of a consortium: it has the model trained, and writes the report."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, cast

import numpy as np

from secondsite.arguments import MAX_SEED
from secondsite.errors import InputError
from secondsite.federation.exchange import Exchange, ExchangeLog, Transport
from secondsite.federation.job import Job
from secondsite.federation.protocol import Action, Hello
from secondsite.federation.scoring import write_scores
from secondsite.learners.abilities import Averageable, Summable
from secondsite.learners.base import Trainable
from secondsite.learners.calibration import calibrate_after_training
from secondsite.learners.card import SiteCounts
from secondsite.learners.closing_tour import SummedTune
from secondsite.learners.fingerprint import fingerprint, hashed
from secondsite.learners.options import NetworkOptions, TrainOptions
from secondsite.learners.registry import from_file, load_as
from secondsite.learners.sums import FEWEST_MASKED, Totals
from secondsite.notices import keep_notices, kept_notices, notice
from secondsite.report.results import Report
from secondsite.storage.checkpoints import claimed, unfinished_run
from secondsite.storage.model_file import ModelFile

Tensors = dict[str, np.ndarray]
Average = Callable[[Sequence[Tensors], Sequence[int]], Tensors]  # the mean, with these weights
Stage = Callable[[ModelFile | None], ModelFile]
_BUILT_ONCE = "backbone", "weights", "size", "crop", "mean", "std", "image_model"
FEDAVG_EPOCHS = 2  # over all its rounds, in multiples of the preset's


@keep_notices()
def coordinate(job: Job, transport: Transport, average: Average) -> Report:
    """Train a model across the job's hospitals, have each score it, and write the run folder.

    A checkpoint follows each stage, so the same job resumes after a failure.
    """
    kind = job.options.model_class()
    incoming = load_as(kind, job.from_model, "cpu") if job.from_model else None
    known = incoming.card.trained_at if incoming else []
    model = incoming.shareable().to_file() if incoming else None
    if isinstance(incoming, Summable) and len(job.sites) > 1:
        incoming.require_sums()
    identity = fingerprint(job.options, (), job.strategy)
    identity |= {"hospitals": hashed(job.sites), "--from model": model.checksum() if model else ""}
    with claimed(job.out, job.force), unfinished_run(job.out, identity, job.force) as store:
        done, stored, record = store.last_visits()
        exchange = Exchange(transport, ExchangeLog(**record.get("log", {})))
        stages, model = _Strategy(job, exchange, average, known).stages(), stored or model
        for message in record.get("notices", ()):
            notice(message)
        for at in range(done, len(stages)):
            model = stages[at](model)
            store.save_visits(
                at + 1, model, {"log": asdict(exchange.log), "notices": kept_notices()}
            )
        return write_scores(job, exchange, cast(ModelFile, model))


@dataclass(frozen=True)
class _Strategy:
    """Masked sums, the relay or FedAvg, as stages that each take a model file and give the next."""

    job: Job
    exchange: Exchange
    average: Average
    known: list[str]  # the digests of the sites that the model had learned from before this run

    def stages(self) -> list[Stage]:
        """FedAvg first needs one pass over the hospitals, to agree on variables and scales."""
        job, kind = self.job, self.job.options.model_class()
        sites, rounds = job.sites, range(job.options.rounds)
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
        requests = [job.request(step, site, self._options(True)) for site in job.sites]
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

    def _options(self, exists: bool, **changes: Any) -> TrainOptions:
        """Return the settings of one step. A model that `exists` has its own backbone."""
        options = self.job.options
        if not isinstance(options, NetworkOptions):
            return options
        if self.job.strategy == "fedavg" and not exists:
            # A model that is given a penalty's weight is one that is trained on, as FedAvg needs.
            changes["fisher"] = options.model_class().preset_penalties(options).fisher
        if exists:
            changes |= {name: None for name in _BUILT_ONCE if name in options.settings}
        return replace(options, rounds=1, **changes)

    def _ask(self, step: Action, site: str, final: bool, model: ModelFile | None) -> ModelFile:
        request = self.job.request(step, site, self._options(model is not None), final=final)
        return cast(ModelFile, self.exchange.ask([request], model)[0][1])

    def _fedavg_round(self, index: int, incoming: ModelFile | None) -> ModelFile:
        """Train a copy at every hospital, and average them by their numbers of patients."""
        job, start = self.job, cast(ModelFile, incoming)
        recipe, rounds = self._averageable(start).recipe, job.options.rounds
        epochs = job.options.settings["epochs"] or math.ceil(FEDAVG_EPOCHS * recipe.epochs / rounds)
        seed = (recipe.seed + index) % (MAX_SEED + 1)
        options = self._options(exists=True, epochs=epochs, seed=seed)
        requests = [job.request("visit", site, options, averaged=True) for site in job.sites]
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
        return from_file(self.job.options.model_class(), file, self.job.out, "cpu")

    def _averageable(self, file: ModelFile) -> Averageable:
        return cast(Averageable, self._loaded(file))


def _shapes(file: ModelFile) -> dict[str, tuple[int, ...]]:
    return {name: tensor.shape for name, tensor in file.tensors.items()}
