"""The coordinator's side of a consortium: it has the model trained, and writes the report."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, cast

import numpy as np

from secondsite.arguments import MAX_RESAMPLES, MAX_SEED, RESAMPLES, HoldsModel
from secondsite.errors import InputError, listed, require_choice, require_range
from secondsite.federation.protocol import (
    Action,
    Exchange,
    ExchangeLog,
    Hello,
    Request,
    SiteReport,
    Transport,
)
from secondsite.federation.scoring import joint_validation
from secondsite.learners.abilities import Averageable, Forecaster, Summable
from secondsite.learners.base import Trainable
from secondsite.learners.calibration import SummedTune, calibrate_after_training
from secondsite.learners.card import SiteCounts
from secondsite.learners.fingerprint import fingerprint, hashed
from secondsite.learners.options import NetworkOptions, ScikitLearnOptions, TrainOptions
from secondsite.learners.record import Among
from secondsite.learners.registry import from_file, load_as
from secondsite.metrics.sums import FEWEST_MASKED, Totals
from secondsite.notices import given_notices, keep_notices, notice, repeat_notices, show_notices
from secondsite.report.development import with_threshold_of
from secondsite.report.folds import consortium_supplement
from secondsite.report.models import forecast_supplement
from secondsite.report.results import Report
from secondsite.report.validation import Extras
from secondsite.report.writer import add_model, write_report
from secondsite.storage.checkpoints import claimed, unfinished_run
from secondsite.storage.model_file import ModelFile

Strategy = Literal["relay", "fedavg"]
ROUNDS = {"relay": 1, "fedavg": 10}  # by default
Tensors = dict[str, np.ndarray]
Average = Callable[[Sequence[Tensors], Sequence[int]], Tensors]  # the mean, with these weights
Stage = Callable[[ModelFile | None], ModelFile]
_BUILT_ONCE = "backbone", "weights", "size", "crop", "crop_pct", "mean", "std", "image_model"
FEDAVG_EPOCHS = 2  # over all its rounds, in multiples of the preset's


@dataclass(frozen=True)
class Job:
    """A consortium's run: its hospitals by name, its model and its options."""

    sites: tuple[str, ...]  # in the order of their visits
    external: tuple[str, ...]
    out: Path
    options: TrainOptions
    from_model: Path | None = None
    strategy: Strategy = "relay"
    resamples: int = RESAMPLES
    force: bool = False
    by: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        _require_no_code(self.options)
        require_choice("strategy", self.strategy, ROUNDS)
        require_range("resamples", self.resamples, 0, MAX_RESAMPLES)
        every = (*self.sites, *self.external)
        if twice := sorted({name for name in every if every.count(name) > 1}):
            raise InputError(f"{listed(twice)} is named twice. A hospital takes part once.")
        if not self.sites:
            raise InputError(
                "No hospital is left to train. Name at least one that is not external."
            )
        if getattr(self.options, "fisher", None) is not None and self.strategy == "fedavg":
            raise InputError("FedAvg has no anchor. Leave --fisher out.")
        model_class = self.options.model_class()
        if self.strategy == "fedavg" and not issubclass(model_class, Averageable):
            raise InputError(
                f"FedAvg cannot average {model_class.description}. Leave --strategy out."
            )
        if not self.options.trains:
            raise InputError("--epochs 0 trains nothing, so it needs no consortium.")

    def request(self, step: Action, site: str, options: TrainOptions, **further: Any) -> Request:
        """Return a request to one hospital, which chooses its own device."""
        settings = {name: value for name, value in options.settings.items() if name != "device"}
        return Request(step, site, options.kind, settings, by=self.by, **further)


def _require_no_code(options: TrainOptions) -> None:
    """Refuse settings that JSON cannot carry to a hospital."""
    why = (
        "because code never travels to a hospital. Choose one of secondsite's learners with its "
        "built-in modules, or train on one machine."
    )
    if not isinstance(options, TrainOptions) or isinstance(options, ScikitLearnOptions):
        raise InputError(f"A consortium cannot train a scikit-learn classifier, {why}")
    if modules := [f"`{name}`" for name in options.modules]:
        raise InputError(f"A consortium cannot train your own {listed(modules)}, {why}")
    for name, value in options.settings.items():
        if isinstance(value, HoldsModel):
            raise InputError(f"In a consortium, `{name}` names a file at the first hospital.")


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
        repeat_notices(record.get("notices", ()))
        for at in range(done, len(stages)):
            model = stages[at](model)
            show_notices()
            store.save_visits(
                at + 1, model, {"log": asdict(exchange.log), "notices": given_notices()}
            )
        return _write_scores(job, exchange, cast(ModelFile, model))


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
        return [*stages, self._calibrate_from_totals]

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

    def _calibrate_from_totals(self, file: ModelFile | None) -> ModelFile:
        """Count the patients and, at several hospitals, calibrate the model from totals."""
        model = self._loaded(cast(ModelFile, file))
        model.check_enough(())
        model.card.give_threshold(self.job.options.threshold)
        totals, hellos = self._totals("close", model)
        if len(self.job.sites) > 1:
            among: Among = "tune" if hellos[0].site.drawn else "training"
            tune = SummedTune(totals, among).cross_fitted_if_few()
            calibrate_after_training(model.card, tune, None, fit=model.fits_calibration)
            if isinstance(model, Forecaster) and model.gives_effects:
                model.correct_effects(totals)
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


def _write_scores(job: Job, exchange: Exchange, file: ModelFile) -> Report:
    """Have every hospital score the finished model, and write what they send as one report."""
    model = from_file(job.options.model_class(), file, job.out, "cpu")
    card, log = model.card, exchange.log
    asked = partial(job.request, options=job.options, resamples=job.resamples)
    requests = [asked("test", s) for s in job.sites] + [asked("validate", s) for s in job.external]
    replies = exchange.ask(requests, file)
    found = {
        r.site: cast(SiteReport, one.findings)
        for r, (one, _) in zip(requests, replies, strict=True)
    }
    outside = dict(zip(job.external, (r.digest for r, _ in replies[len(job.sites) :]), strict=True))
    for name, digest in outside.items():
        if card.has_seen(digest):
            raise InputError(
                f"{name} is not external: the model has learned from the same data. "
                "Leave it out of --external."
            )
    validation = joint_validation(card, found, job.external, job.resamples)
    notice(
        "The hospitals' data was never in one place, so it could not be checked for patients that "
        "they share. For the same reason there is no Table 1, and the flow of participants lacks "
        "what each hospital left out in reading its files."
    )
    notice(
        "Each hospital's curves, and the range of thresholds with a net benefit, come from bands "
        "of risk that each hold enough patients. They are coarser than its measures."
    )
    for name, count in log.notices.items():
        if count:
            notice(f"{name} has {count} notice(s) on its data. They stay in its own log.")
    extras = Extras(title=model.title)
    several, has_sums = len(card.trained_at) > 1, getattr(model, "total", None) is not None
    if not all(site.drawn for site in card.sites):
        extras.add(consortium_supplement(validation, several=several, has_sums=has_sums))
    traffic = {"messages": log.messages, "bytes_sent": log.sent_bytes}
    rounds = {"rounds": job.options.rounds} if model.forgets else {}
    masked = isinstance(model, Summable) and len(job.sites) > 1
    extras.settings = {"strategy": "masked sums" if masked else job.strategy, **rounds, **traffic}
    if job.strategy == "fedavg":
        extras.settings |= {"fisher": 0.0, "anchored": "none"}
    errors = {name: site.forecast_errors for name, site in found.items()}
    extras.add(
        forecast_supplement(model, errors, {site.name: site.heading for site in validation.sites})
    )
    validation = with_threshold_of(card, validation)
    add_model(extras, model, {digest: name for name, digest in outside.items()}, validation)
    return write_report(job.out, validation, extras, force=True)
