"""Internal–external cross-validation: put the sites into folds, and score each by a model that has
seen nothing of it."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import polars as pl
from pydantic import TypeAdapter

from secondsite.arguments import Sources
from secondsite.errors import InputError, listed
from secondsite.experiments.jobs import Job, Results, on_one_core, run_jobs
from secondsite.learners.base import ClassifierFailed, Model, Trainable
from secondsite.learners.development import RunSites
from secondsite.learners.fit import Schedule, calibrate, fit, without_tests
from secondsite.learners.options import TrainOptions
from secondsite.learners.predictions import predictions_of, with_risks
from secondsite.learners.record import Record
from secondsite.learners.registry import NeedsModules, from_file
from secondsite.notices import (
    given_notices,
    keep_notices,
    kept_notices,
    notice,
    repeat_notices,
    show_notices,
)
from secondsite.sites.predictions.table import Predictions
from secondsite.sites.selection import PART_MARK
from secondsite.sites.site import Data, Site, SiteFragment, digests_in, with_distinct_names
from secondsite.sites.sources import read_each
from secondsite.storage.checkpoints import JobStore
from secondsite.storage.model_file import ModelFile

IN_FOLDS = "In cross-validation: "  # before a notice that the final model has not given
SMALL_SITE = 100  # patients
LEAST_FOR_WORKERS = 10.0  # seconds of fits; starting the workers would outweigh fewer
BY_ROW = "risks", "alarms", "flags", "imputed"  # what a fold's model adds to `Predictions`
_RECORD = TypeAdapter(Record)


def folds_of(sizes: Sequence[int], most: int) -> list[list[int]]:
    """Return the indices of the sites in each fold, from their numbers of patients alone.

    A site is small if it has under `SMALL_SITE` patients, and under its share of `most` folds. Each
    other site has a fold to itself. If that makes too many, all the sites are grouped.
    """
    share, order = sum(sizes) / most, sorted(range(len(sizes)), key=lambda at: -sizes[at])
    large = [at for at in order if sizes[at] >= min(SMALL_SITE, share)]
    small = order[len(large) :]
    groups = min(len(small), max(1, round(sum(sizes[at] for at in small) / share)))
    if len(large) + groups > most:
        large, small, groups = [], order, most
    folds, totals = [list[int]() for _ in range(groups)], np.zeros(groups)
    for at in small:  # each goes to the fold that is smallest so far
        folds[smallest := int(totals.argmin())].append(at)
        totals[smallest] += sizes[at]
    return [[at] for at in large] + folds


def crossing_patients(sites: Sequence[Site]) -> int:
    """Count the patients' ids that several sites of one export have. Other files have other ids."""
    exports = defaultdict(list)
    for site in (site for site in sites if PART_MARK in site.source):
        exports[site.source.rpartition(PART_MARK)[0]].append(site.data.patients.unique())
    each = map(pl.concat, exports.values())
    return sum(ids.filter(ids.is_duplicated()).n_unique() for ids in each)


def labelled_patients(site: Site) -> int:
    return site.data.patients.filter(~np.isnan(site.data.unit_labels()).all(1)).n_unique()


def cross_validate(
    learners: Sequence[TrainOptions],
    sites: RunSites,
    folds: list[list[int]],
    store: JobStore,
    cores: int,
) -> tuple[Trainable, list[Predictions]]:
    """Return the first learner's model of all the sites, and every learner's held-out risks.

    `folds` has the indices of the sites that each fold leaves out.
    """
    scored = sites.scored
    each = [Folds(f"result-{at}", one, sites, folds, scored) for at, one in enumerate(learners)]
    results = store.found(store.names("result-*"))
    jobs, fits = list[Job](), 0
    for learner in each:
        if not learner.options.model_class().forgets:
            # Its folds reuse the work at each site, so the model of all the sites comes first.
            if not (model := learner.stored_model(results)):
                results |= learner.fit_all_sites()
                store.put(learner.final_name, results[learner.final_name])
            learner.final = model or learner.stored_model(results)
        elif learner is each[0] and not learner.stored_model(results):
            jobs, fits = [learner.final_job], 1
        jobs += learner.jobs(results, store, cores)
        fits += len(learner.waiting(results))
    results |= run_jobs("Cross-validating", jobs, fits, store, cores)
    repeat_notices(results[each[0].final_name].details["notices"])
    final = each[0].stored_model(results)
    assert final
    final.card.record = replace(final.card.record, folds=each[0].records(results))
    for other in each[1:]:
        states = [record.state for record in other.records(results)]
        if count := sum(state in ("few events", "no fit") for state in states):
            notice(
                f"In {count:,} of {len(states):,} folds, the {other.options.name} model that is "
                "compared with could not be calibrated."
            )
    return final, [learner.predictions(results) for learner in each]


def fixed_predictions(model: Model, name: str, sources: Sources, sites: RunSites) -> Predictions:
    """Return the risks of a model that is not trained, at the rows that the folds score.

    It reads the sites' `sources` in its own way. A row that it does not read gets no risk.
    """
    if model.card.outcome != sites.card.outcome:
        raise InputError(f"{name} predicts other outcomes than the sites have. Leave it out.")
    with keep_notices(quietly=True):  # the first learner's reading has said it all
        try:
            read = with_distinct_names(read_each(model.reader(()), sources))
        except InputError as error:
            raise InputError(f"{name}, of `against`, cannot read the sites. {error}") from None
    theirs, found = {site.name: site for site in read}, []
    if learned := [site.name for site in model.card.sites]:
        notice(
            f"{name} learned from {listed(learned)}. That data is not here, so it could not be "
            "checked for patients that these sites share."
        )
    for site in sites.development:
        if (same := theirs.get(site.name)) is None:
            raise InputError(f"{name} finds no site {site.name} in the data. Leave it out.")
        if model.card.has_seen(same.public_digest) or model.card.has_seen(site.public_digest):
            raise InputError(
                f"{name} has learned from {site.name}, so its risks there are no validation. Name "
                "its learner in `against`, which is then trained in the same folds."
            )
        if site.name in sites.held_out:
            with keep_notices(quietly=True):
                model.check_site(same)
                risks, notices = predictions_of(model, same), kept_notices()
            for text in notices:
                notice(f"For {name}: {text}", site.name)
            ours = sites.held_out[site.name]
            found.append(
                _matched(risks, with_risks(ours, sites.card, ours.data.label_matrix), name)
            )
    return Predictions.joined(found)


def _matched(theirs: Predictions, ours: Predictions, name: str) -> Predictions:
    """Give our rows of one site the risks of theirs, or refuse rows with other outcomes."""
    site, keys = ours.keys["site"][0], ["id", "time"]
    left, right = (one.keys.select(pl.col(keys).cast(pl.String)) for one in (ours, theirs))
    joined = left.join(
        right.with_row_index(), keys, "left", nulls_equal=True, maintain_order="left"
    )
    place = joined["index"].cast(pl.Int64).fill_null(-1).to_numpy()
    if len(joined) > len(left) or (place < 0).all():
        raise InputError(f"The rows that {name} reads at {site} match none of the first learner's.")
    labels = np.where(place[:, None] < 0, np.nan, theirs.labels[place])
    if theirs.horizon != ours.horizon or np.nansum(abs(labels - ours.labels)):
        raise InputError(
            f"{name} predicts another outcome at {site}: its event, or its horizon, differs from "
            "the first learner's. Give the same `positive` and horizon, or leave it out."
        )
    rows = {key: each[place] for key in BY_ROW if (each := vars(theirs)[key]) is not None}
    for each in rows.values():
        each[place < 0] = np.nan if each.dtype.kind == "f" else 0
    return replace(ours, **rows)


@dataclass
class Folds:
    """The fits of one learner: one without each fold, and one at all the sites."""

    name: str  # with which the names of its results start
    options: TrainOptions
    sites: RunSites
    folds: list[list[int]]
    scored: dict[int, Site]  # what is scored of each site, by its index
    final: Trainable | None = None  # the model of all the sites, if the folds can reuse it
    # In folds of patients, the index in `scored` of every unit of the sites, one after another.
    places: np.ndarray | None = None

    @cached_property
    def schedule(self) -> Schedule:
        """That of all the sites."""
        sites = self.sites
        return without_tests(self.options, sites.development, sites.card).require_training()

    @cached_property
    def _training(self) -> list[Data]:
        """Each site's patients that a model with no tune part may fit."""
        sites = self.sites.development
        return [
            site.data if site.drawn or site.fitted_whole else site.parts(0)[0] for site in sites
        ]

    @cached_property
    def _pooled(self) -> Data:
        return self._training[0].pool(self._training)

    def _rest(self, fold: list[int]) -> list[SiteFragment]:
        """Return those of them outside a fold. The fit and the threshold come from sums, so the
        sites are taken as one, unless multiple imputation must tell them apart."""
        sizes, places = list(map(len, self._training)), self.places
        kept = ~np.isin(np.repeat(np.arange(len(sizes)), sizes) if places is None else places, fold)
        if not self.options.settings.get("imputations"):
            parts = [self._pooled.select(kept)]
        else:
            each = zip(self._training, np.split(kept, np.cumsum(sizes)[:-1]), strict=True)
            parts = [part.select(chosen) for part, chosen in each if chosen.any()]
        return [SiteFragment("the rest", str(at), part, part) for at, part in enumerate(parts)]

    def waiting(self, results: Results) -> list[int]:
        return [at for at in range(len(self.folds)) if self.fold_name(at) not in results]

    def jobs(self, results: Results, store: JobStore, cores: int) -> list[Job]:
        """Return the jobs for the folds that have no result.

        Where they reuse the model of all the sites, they are first done here, and added to
        `results`, for as long as the rest would be too little work for other processes.
        """
        waiting = self.waiting(results)
        if not self.final:
            return [partial(self.folds_job, [at]) for at in waiting]
        show_notices()
        with on_one_core(self.options):
            while waiting:
                start, at = time.process_time(), waiting.pop(0)
                results[self.fold_name(at)] = result = self._fold_result(self.folds[at])
                store.put(self.fold_name(at), result)
                if (time.process_time() - start) * len(waiting) > LEAST_FOR_WORKERS:
                    break
        return [
            partial(self.folds_job, some) for at in range(cores) if (some := waiting[at::cores])
        ]

    def run(self, store: JobStore, cores: int) -> tuple[Predictions, tuple[Record, ...]]:
        """Return the held-out risks, and the records of the folds' models."""
        results = store.found(store.names(f"{self.name}-*"))
        jobs = self.jobs(results, store, cores)
        results |= run_jobs("Cross-validating", jobs, len(self.waiting(results)), store, cores)
        return self.predictions(results), self.records(results)

    @property
    def final_name(self) -> str:
        return f"{self.name}-final"

    def fold_name(self, at: int) -> str:
        return f"{self.name}-{at}"

    def fit_all_sites(self) -> Results:
        with keep_notices(quietly=True):
            file = fit(self.options, self.schedule, self.sites.card).to_file()
            details = {"model": file.details, "notices": given_notices()}
        return {self.final_name: replace(file, details=details)}

    def final_job(self) -> Iterator[Results]:
        with on_one_core(self.options):
            results = self.fit_all_sites()
        yield results

    def stored_model(self, results: Results) -> Trainable | None:
        """Return the model of all the sites, or None if it has to be fitted."""
        if not (result := results.get(self.final_name)):
            return None
        options = self.options
        file = replace(
            result, details=result.details["model"], modules=options.modules | result.modules
        )
        try:
            return from_file(options.model_class(), file, self.final_name, options.device)
        except NeedsModules:  # a classifier that no file can hold
            return None

    def folds_job(self, folds: Sequence[int]) -> Iterator[Results]:
        for at in folds:
            with on_one_core(self.options):
                result = self._fold_result(self.folds[at])
            yield {self.fold_name(at): result}

    def _fold_result(self, fold: list[int]) -> ModelFile:
        """Train without these sites and score them. One that cannot be scored gets no risks."""
        sites = {index: self.scored[index] for index in fold if index in self.scored}
        risks = {f"risks.{at}": s.data.label_matrix * np.nan for at, s in sites.items()}
        notices: list[tuple[str, str]] = []
        try:
            model = self._without(fold)
        except ClassifierFailed:
            raise
        except InputError as error:
            names, kind = listed(site.name for site in sites.values()), self.options.name
            notices.append((names, f"No {kind} model could be trained without {names}. {error}"))
            return ModelFile("fold", risks, {"threshold": None, "notices": notices})
        for index, site in sites.items():
            with keep_notices(quietly=True):
                try:
                    if self.places is None:
                        model.check_site(site)
                    found = vars(predictions_of(model, site))
                    risks |= {f"{k}.{index}": found[k] for k in BY_ROW if found[k] is not None}
                except ClassifierFailed:
                    raise
                except InputError as error:
                    notice(f"{site.name} could not be scored. {error}")
                notices += [(site.name, IN_FOLDS + text) for text in kept_notices()]
        record = _RECORD.dump_python(model.card.record.without_counts(), mode="json")
        details = {"threshold": model.card.alarm_threshold, "record": record, "notices": notices}
        return ModelFile("fold", risks, details)

    def _without(self, fold: list[int]) -> Trainable:
        """Return the calibrated model of all the other sites."""
        kept, card = (
            [at for at in range(len(self.sites.development)) if at not in fold],
            self.sites.card,
        )
        if self.final and not self.final.needs_tune_part(card):
            wholes = fragments = self._rest(fold)
        else:
            wholes = [self.schedule.sites[at] for at in kept]
            keys = {whole.key for whole in wholes}
            fragments = [f for f in self.schedule.fragments if digests_in(f.key) <= keys]
        if model := self.final and self.final.refitted_to(wholes):
            model.card.reset_calibration()
            calibrate(model, wholes, fragments)
            return model
        parts = [self.schedule.splits[at] for at in kept]
        schedule = Schedule.of(self.options, parts, card.split_seed).require_training()
        return fit(self.options, schedule, card, visits=schedule.scoring_visits())

    def records(self, results: Results) -> tuple[Record, ...]:
        """Return the record of each fold that has a model."""
        each = (results[self.fold_name(at)].details for at in range(len(self.folds)))
        return tuple(_RECORD.validate_python(fold["record"]) for fold in each if "record" in fold)

    def predictions(self, results: Results) -> Predictions:
        """Return each site's risks and alarms from the model that left it out. There are no alarms
        unless all those models have a threshold."""
        sites, found = self.scored, {}
        said = set(kept_notices())
        alarming = all(record.threshold for record in self.records(results))
        for at, fold in enumerate(self.folds):
            result = results[self.fold_name(at)]
            threshold = result.details["threshold"] or np.inf
            for site, message in result.details["notices"]:
                if message.removeprefix(IN_FOLDS) not in said:
                    notice(message, site)
            for index in sites.keys() & fold:
                rows: dict[str, Any] = {k: result.tensors.get(f"{k}.{index}") for k in BY_ROW}
                rows["alarms"] = rows["risks"] >= threshold if alarming else None
                found[index] = replace(
                    with_risks(sites[index], self.sites.card, rows["risks"]), **rows
                )
        return Predictions.joined([found[index] for index in sorted(found)])
