"""Train the models of a cross-validation, and keep each result in a file, so that it can resume."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import chain

import numpy as np

from secondsite.errors import InputError, listed
from secondsite.experiments.workers import on_one_core, scoring_visits
from secondsite.learners.base import Trainable
from secondsite.learners.development import Cohort, Split
from secondsite.learners.fit import calibrate, new_model, train_across
from secondsite.learners.options import TrainOptions
from secondsite.learners.predictions import predictions_of, with_risks
from secondsite.learners.registry import from_file
from secondsite.learners.schedule import Schedule, schedule_of
from secondsite.notices import keep_notices, kept_notices, notice
from secondsite.sites.predictions.table import Predictions
from secondsite.storage.atomic import write_files
from secondsite.storage.checkpoints import Checkpoints
from secondsite.storage.model_file import ModelFile, read_model_file

FINAL = "final"  # the name of the result that is the model of all the sites


@dataclass
class Contender:
    """One learner in a cross-validation, with the sites as it trains on them."""

    name: str  # of its results' files
    kind: type[Trainable]
    options: TrainOptions
    device: str
    cohort: Cohort
    folds: list[list[int]]  # the indices of the sites that each leaves out
    planned: Schedule = field(init=False)  # for all the sites
    final: Trainable | None = None  # the model of all the sites, once it is trained

    def __post_init__(self) -> None:
        card, tuned = self.cohort.card, self.kind.needs_tune_part(self.cohort.card)
        parts = [
            Split.without_test(s, card.split_seed, tuned=tuned) for s in self.cohort.development
        ]
        self.planned = schedule_of(
            self.kind, parts, card.split_seed, self.options
        ).require_training()

    def identity(self) -> str:
        """Return a hash of all that decides this learner's results."""
        digest = hashlib.sha256(
            repr((self.kind.kind, self.folds, asdict(replace(self.options, by=())))).encode()
        )
        for site, own in zip(self.cohort.development, self.planned.sites, strict=True):
            roles = sorted(site.data.treatments)
            digest.update(
                repr((site.name, site.digest, roles)).encode() + site.data.beyond_digest()
            )
            digest.update(
                "\0".join(chain(own.train.ids, own.train.patients, own.tune.ids)).encode()
            )
        return digest.hexdigest()

    def jobs(
        self, files: Checkpoints, cores: int, *, keep: bool
    ) -> tuple[list[Callable[[], int]], int]:
        """Return the jobs that are still to do, and the number of trainings in them.

        A model that forgets nothing is first trained here at all the sites, since its folds reuse
        that work. Any other is trained at all the sites in a job, if it is to be kept.
        """
        waiting = [at for at in range(len(self.folds)) if not self._read(files, str(at))]
        if not self.kind.forgets:
            self.final = self._stored_model(files) or self._train_final(files)
            batches = [own for at in range(cores) if (own := waiting[at::cores])]
            return [partial(self._run_folds, files, own) for own in batches], len(waiting)
        jobs: list[Callable[[], int]] = [partial(self._run_folds, files, [at]) for at in waiting]
        if keep and not self._read(files, FINAL):
            jobs.insert(0, partial(self._run_final, files))
        return jobs, len(jobs)

    def final_model(self, files: Checkpoints) -> Trainable:
        """Return the model of all the sites, and give the notices of its training."""
        stored = self._require(files, FINAL)
        for message in stored.details["notices"]:
            notice(message)
        return self._model_in(stored, files)

    def predictions(self, files: Checkpoints) -> Predictions:
        """Return each site's risks and alarms from the model that left it out."""
        sites, found = self.cohort.development, {}
        for at, fold in enumerate(self.folds):
            result = self._require(files, str(at))
            threshold = result.details["threshold"]
            for site, message in result.details["notices"]:
                notice(message, site)
            for index in fold:
                risks = result.tensors[str(index)]
                own = with_risks(sites[index], self.cohort.card, risks)
                alarms = None if threshold is None else risks >= threshold
                found[index] = replace(
                    own, alarms=alarms, flags=result.tensors.get(f"flags.{index}")
                )
        return Predictions.joined([found[index] for index in sorted(found)])

    def _run_final(self, files: Checkpoints) -> int:
        with on_one_core(self.kind):
            self._train_final(files)
        return 1

    def _train_final(self, files: Checkpoints) -> Trainable:
        with keep_notices(quietly=True):
            model = self._trained(self.planned, keep=True)
            calibrate(model, self.planned.sites)
            file = model.to_file()
            details = {"model": file.details, "notices": kept_notices()}
        self._write(files, FINAL, replace(file, details=details))
        return model

    def _trained(self, planned: Schedule, *, keep: bool) -> Trainable:
        model = new_model(self.kind, self.cohort, planned, self.options, self.device)
        model.check_sites(planned.fragments, ())
        model.check_enough(planned.fragments)
        list(
            train_across(
                model, planned.visits() if keep else scoring_visits(planned, anchored=True)
            )
        )
        return model

    def _run_folds(self, files: Checkpoints, folds: Sequence[int]) -> int:
        for at in folds:
            with on_one_core(self.kind):
                self._write(files, str(at), self._fold_result(self.folds[at]))
        return len(folds)

    def _fold_result(self, fold: list[int]) -> ModelFile:
        """Train without these sites and score them. One that cannot be scored gets no risks."""
        sites = {index: self.cohort.development[index] for index in fold}
        risks = {str(at): np.full(s.data.label_matrix.shape, np.nan) for at, s in sites.items()}
        notices: list[tuple[str, str]] = []
        try:
            model = self._without(fold)
        except InputError as error:
            names = listed(site.name for site in sites.values())
            notices.append(
                (names, f"No {self.kind.kind} model could be trained without {names}. {error}")
            )
            return ModelFile(
                "fold", risks, {"threshold": self.cohort.card.threshold, "notices": notices}
            )
        for index, site in sites.items():
            with keep_notices(quietly=True):
                try:
                    model.check_site(site)
                    own = predictions_of(model, site)
                    risks[str(index)] = own.risks
                    if own.flags is not None:
                        risks[f"flags.{index}"] = own.flags
                except InputError as error:
                    notice(f"{site.name} could not be scored. {error}")
                notices += [
                    (site.name, f"In cross-validation: {message}") for message in kept_notices()
                ]
        return ModelFile("fold", risks, {"threshold": model.card.threshold, "notices": notices})

    def _without(self, fold: list[int]) -> Trainable:
        """Return the calibrated model of all the other sites."""
        kept = [at for at in range(len(self.planned.sites)) if at not in fold]
        wholes = [self.planned.sites[at] for at in kept]
        if model := self.final and self.final.refitted_to(wholes):
            model.card.reset_calibration()
            model.card.threshold_events = 0
        else:
            parts, seed = [self.planned.splits[at] for at in kept], self.cohort.card.split_seed
            model = self._trained(
                schedule_of(self.kind, parts, seed, self.options).require_training(), keep=False
            )
        calibrate(model, wholes)
        return model

    def _stored_model(self, files: Checkpoints) -> Trainable | None:
        stored = self._read(files, FINAL)
        return self._model_in(stored, files) if stored else None

    def _model_in(self, stored: ModelFile, files: Checkpoints) -> Trainable:
        file = replace(stored, details=stored.details["model"])
        return from_file(self.kind, file, files.folder, self.device)

    def _write(self, files: Checkpoints, name: str, result: ModelFile) -> None:
        write_files({files.result_file(f"{self.name}-{name}"): result.to_bytes()})

    def _read(self, files: Checkpoints, name: str) -> ModelFile | None:
        """Return a result, or None if it is absent or damaged, since it can be made again."""
        try:
            return read_model_file(files.result_file(f"{self.name}-{name}"))
        except InputError:
            return None

    def _require(self, files: Checkpoints, name: str) -> ModelFile:
        if not (result := self._read(files, name)):
            raise InputError(f"A result in {files.folder} was removed meanwhile. Run it again.")
        return result
