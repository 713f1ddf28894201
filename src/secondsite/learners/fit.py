"""The one fit. A learner, `train`, `crossvalidate`, `study` and a consortium's node all use it.

Each development site is split into its parts, and its training part is cut into fragments. The
model is trained at each fragment in turn, which is called a visit, and is then calibrated.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import or_
from typing import Any, Generic, Self

import numpy as np

from secondsite.arguments import Sources
from secondsite.errors import InputError, listed
from secondsite.learners.abilities import Forecaster, Summable
from secondsite.learners.base import Fittable, PlannedVisit, Trainable
from secondsite.learners.calibration import (
    MIN_TUNE_EVENTS,
    SummedTune,
    Tune,
    calibrate_after_training,
)
from secondsite.learners.card import Card
from secondsite.learners.development import RunSites, Split, read_run_sites
from secondsite.learners.options import TrainOptions
from secondsite.learners.registry import device_for
from secondsite.notices import notice, show_notices
from secondsite.ranks import on_first_rank
from secondsite.sites import splits
from secondsite.sites.records.reader import StayReader
from secondsite.sites.site import D, Site, SiteFragment, digests_in
from secondsite.storage.checkpoints import EpochFile


@dataclass(frozen=True)
class Schedule(Generic[D]):
    """The development sites in their parts, and the fragments that are visited in each round."""

    splits: list[Split[D]]
    sites: list[SiteFragment[D]]  # each site whole, even one with nothing to train on
    fragments: list[SiteFragment[D]]
    tests: list[list[Site[D]]]  # for each fragment, the internal tests of the sites in it
    rounds: int
    at_once: bool  # whether one visit takes in all the fragments

    @classmethod
    def of(cls, options: TrainOptions, parts: Sequence[Split[D]], seed: int) -> Self:
        """Cut each site's training part into fragments with `seed`, or pool them all."""
        wholes = [part.whole() for part in parts]
        fragments: list[SiteFragment[D]] = []
        tests: list[list[Site[D]]] = []
        count = 1 if options.pooled else options.fragments
        for part, whole in zip(parts, wholes, strict=True):
            if len(whole.train):
                fragments += [whole] if count == 1 else _cut(whole, part.site.source, seed, count)
                tests += [[part.test]] * count
        if options.pooled and len(parts) > 1:
            fragments, tests = [SiteFragment.pooled(wholes)], [[part.test for part in parts]]
        at_once = issubclass(options.model_class(), Summable)
        return cls(list(parts), wholes, fragments, tests, options.rounds, at_once)

    def require_training(self) -> Self:
        """Tell of the sites that have nothing to train on, and refuse a run that has no other."""
        pairs = zip(self.splits, self.sites, strict=True)
        if idle := [part.site for part, whole in pairs if not len(whole.train)]:
            unit, names = idle[0].data.unit, listed(site.name for site in idle)
            if len(idle) == len(self.sites):
                raise InputError(
                    f"None of the {len(idle[0].data)} {unit}(s) of {idle[0].source} is in the "
                    f"training part. Add {unit}s, or leave the site out."
                )
            notice(f"These sites have no {unit} in their training part: {names}.")
        return self

    def visits(self) -> list[PlannedVisit]:
        """Return every visit in order. A site's final visit is the last with its tune part."""
        if self.at_once:
            return [PlannedVisit(self.fragments[0], others=self.fragments[1:])]
        following = [*(fragment.tune for fragment in self.fragments[1:]), None]
        last_round = [
            PlannedVisit(fragment, final=fragment.tune is not tune)
            for fragment, tune in zip(self.fragments, following, strict=True)
        ]
        earlier = [PlannedVisit(fragment, final=False) for fragment in self.fragments]
        return earlier * (self.rounds - 1) + last_round

    def scoring_visits(self, *, anchored: bool = True) -> list[PlannedVisit]:
        """Return the visits of a model that is only scored, and never kept.

        Its last visit needs no Fisher, and none needs intervals for forecasts. The first visit's
        Fisher is made even if this model is not `anchored`, for another that shares that visit.
        """
        last = len(visits := self.visits()) - 1
        return [
            replace(visit, final=False, fisher_needed=at < last and (anchored or not at))
            for at, visit in enumerate(visits)
        ]


def _cut(whole: SiteFragment[D], source: str, seed: int, count: int) -> list[SiteFragment[D]]:
    """Cut the training part by patient. The fragments share the site's tune part."""
    place = splits.fragment(whole.train.patients, seed, count)
    if len(np.unique(place)) < count:
        raise InputError(
            f"{source} has {whole.train.patients.n_unique():,} training patients, too few to "
            f"fill {count} fragments. Lower `fragments`."
        )
    return [
        SiteFragment(
            f"{whole.name} {index + 1}/{count}",
            f"{whole.key}:{index + 1}/{count}",
            whole.train.select(place == index),
            whole.tune,
        )
        for index in range(count)
    ]


def read_for(
    options: TrainOptions,
    sites: Sources,
    external: Sources = (),
    by: Sequence[str] = (),
    incoming: Trainable | None = None,
    *,
    among_others: bool = False,
    beside: Sequence[TrainOptions] = (),
) -> RunSites:
    """Check that a model can be made, or that the `incoming` one can go on, and read its sites.

    A node's site is one `among_others`, and may add to totals with nothing to train on. A model
    that needs no tune part draws no parts at its sites, and is judged in folds. Any learners
    `beside` this one will be trained on the same data.
    """
    kind = options.model_class()
    if incoming:
        if not options.trains:
            raise InputError("`epochs=0` would leave the model in `from_model` as it is.")
        incoming.shareable().configure(options)
    else:
        device_for(kind, options.device)
        kind.check_options(options)
    card = incoming.card if incoming else Card(options.seed or 0)
    if options.positive is not None:
        card.positive = str(options.positive)
    reader = incoming.reader(by) if incoming else kind.new_reader(card, by)
    declared = reduce(or_, (one.model_class().declared(one) for one in (options, *beside)))
    if isinstance(reader, StayReader):
        reader.declared = declared
    used = declared.predictors if declared.only else None
    read = read_run_sites(reader, sites, external, card, among_others=among_others, used=used)
    read.card.give_threshold(options.threshold)
    # A model that has kept drawn parts out goes on doing so, or its sites could not return.
    keeps_parts = any(site.trained and site.drawn and not site.whole for site in card.sites)
    if not (kind.needs_tune_part(read.card) or keeps_parts):
        read = replace(read, development=[replace(s, drawn=False) for s in read.development])
    if incoming:
        incoming.card = read.card
    return read


def new_model(options: TrainOptions, card: Card, schedule: Schedule) -> Any:
    """Return an untrained model with its own copy of the card."""
    kind, card = options.model_class(), replace(card, split_seed=options.seed or 0)
    card.reset_calibration()
    card.give_threshold(options.threshold)
    first = (schedule.fragments or schedule.sites)[0]
    return kind.create(first, card, options, device_for(kind, options.device))


def fit(
    options: TrainOptions,
    schedule: Schedule,
    card: Card,
    *,
    start: Fittable | None = None,
    done: int = 0,
    visits: Sequence[PlannedVisit] | None = None,
    external: Sequence[Site] = (),
    epoch_files: Callable[[int], EpochFile | None] = lambda visit: None,
    after_visit: Callable[[Any, int], None] = lambda model, visit: None,
) -> Any:
    """Train a model at every fragment, calibrate it, and return it.

    Args:
        options: The learner's settings.
        schedule: The sites and their fragments.
        card: What reading those sites has decided.
        start: A model to train in place of a new one.
        done: How many of the visits `start` has made already.
        visits: The visits to make, if not all those of the schedule in full.
        external: Sites that will be scored. One that cannot be is refused before training starts.
        epoch_files: Gives the file in which the model may keep its state during a visit.
        after_visit: Is called with the model and the index of each visit as it ends.
    """
    model: Fittable = start or new_model(options, card, schedule)
    if not done:
        model.check_sites(schedule.fragments if options.trains else [], external)
        model.check_enough(schedule.fragments)
    show_notices()
    if options.trains:
        for index, visit in enumerate((visits or schedule.visits())[done:], done):
            model.fit_site(visit, epoch_files(index))
            after_visit(model, index)
        on_first_rank(lambda: calibrate(model, schedule.sites, schedule.fragments))
    return model


def calibrate(
    model: Fittable, sites: Sequence[SiteFragment], fragments: Sequence[SiteFragment]
) -> None:
    """End training by setting the calibration and the threshold from every site's tune part.

    If those have too few events, a model that can is cross-fitted at the `fragments` of its visits.
    Any effects of treatments are then corrected.
    """
    card, tunes, within = model.card, [model.tune_rows(site) for site in sites], defaultdict(list)
    for fragment in fragments:
        within[fragment.key.partition(":")[0]].append(fragment)
    pooled = [fragment for fragment in fragments if len(digests_in(fragment.key)) > 1]
    tune: Tune | None = tunes[0]
    if len(sites) > 1:
        each = [partial(model.cross_fitted_rows, site, within[site.key]) for site in sites]
        tune = SummedTune.of(tunes, card, () if pooled else each).cross_fitted_if_few()
    if tune and tune.events < MIN_TUNE_EVENTS and (pooled or len(sites) == 1):
        tune = model.cross_fitted_rows((pooled or sites)[0], fragments) or tune
    if tune:
        name = sites[0].name if len(sites) == 1 else None
        calibrate_after_training(card, tune, name, fit=model.fits_calibration)
    if isinstance(model, Forecaster):
        model.correct_effects_at(sites)


def with_tests(options: TrainOptions, sites: Sequence[Site[D]], seed: int) -> Schedule[D]:
    """Return the schedule that keeps each site's internal test, as `train` and `study` do."""
    return Schedule.of(options, [Split.of(site, seed) for site in sites], seed)


def without_tests(options: TrainOptions, sites: Sequence[Site[D]], card: Card) -> Schedule[D]:
    """Return the schedule in which every patient develops the model, as in `crossvalidate`."""
    tuned, seed = options.model_class().needs_tune_part(card), card.split_seed
    return Schedule.of(options, [Split.without_test(s, seed, tuned=tuned) for s in sites], seed)
