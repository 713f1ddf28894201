"""`train twin`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

import torch

from secondsite.data.checks.leaks import warn_of_leaks
from secondsite.data.exports.sites import StayReader
from secondsite.data.site import Site
from secondsite.data.stays import Stays, Target
from secondsite.errors import InputError
from secondsite.notices import notice
from secondsite.storage import run_folder
from secondsite.storage.card import Card
from secondsite.twin import train
from secondsite.twin.meeting import require_shared
from secondsite.twin.model import Twin, load_twin
from secondsite.twin.settings import preset_for
from secondsite.twin.variables import admit
from secondsite.workflows.course import Course, training
from secondsite.workflows.inspection import add_shift
from secondsite.workflows.itinerary import Itinerary
from secondsite.workflows.options import Options
from secondsite.workflows.reporting import RESAMPLES, Extras, Scored
from secondsite.workflows.results import Run
from secondsite.workflows.sites import Place, Sources, Split, read_sites, subgroup_columns
from secondsite.workflows.twin_evidence import add_forecasts, judge_forecasts

TITLE = "CalTwin validation report"


def train_twin(
    sites: Sources,
    out: Place,
    *,
    external: Sources = (),
    from_model: Place | None = None,
    fragments: int = 1,
    rounds: int = 1,
    pooled: bool = False,
    preset: str | None = None,
    fisher: float | None = None,
    cmp: float | None = None,
    cmp_form: str | None = None,
    positive: str | None = None,
    by: str | Sequence[str] = (),
    epochs: int | None = None,
    seed: int | None = None,
    resamples: int = RESAMPLES,
    device: str = "auto",
    force: bool = False,
) -> Run:
    """Train a CalTwin at each site in turn, score it, and write the run folder `out`.

    The arguments are the command's options; `from_model` is `--from`. One left at None comes from
    the incoming model if there is one, and otherwise from the preset.
    """
    groups = tuple(subgroup_columns(by))
    options = Options(
        fragments, rounds, pooled, preset, fisher, cmp, cmp_form, positive, groups, epochs, seed
    )
    with training(Path(out), device, resamples, force) as run:
        course = twin_course(sites, external, from_model, options, run.device)
        run.travel(course)
        return run.conclude(course, _add_evidence)


def twin_course(
    sites: Sources, external: Sources, start: Place | None, options: Options, device: torch.device
) -> Course[Stays]:
    twin = load_twin(run_folder.model_path(Path(start)), device) if start else None
    if twin:
        options.require_preset(twin.network.settings.preset)
    card = twin.card if twin else Card(options.seed or 0)
    card.positive = card.positive if options.positive is None else str(options.positive)
    read = StayReader(card.positive, options.by, card.step, twin.variables_in_use if twin else ())
    development, outside = read_sites(read, sites, external, card.sites)
    card.step, card.target = read.step, common_target(card.target, development)
    settings = (
        twin.network.settings if twin else preset_for(options.preset or "default", card.target)
    )
    settings = replace(settings, recipe=options.changed(settings.recipe))
    for site in development:
        warn_of_leaks(site)
    parts = [Split.of(site, card.split_seed) for site in development]
    plan = Itinerary.of(parts, card.split_seed, options.fragments, options.pooled)
    twin = twin or train.new_twin(plan.fragments[0], settings, device)
    twin.card, twin.network.settings = card, settings
    _require_scorable(twin, plan, outside)
    return Course(twin, train, options, parts, outside, plan, Extras(TITLE))


def _add_evidence(course: Course, scored: Scored, headings: dict[str, str], resamples: int) -> None:
    twin = cast(Twin, course.model)
    if not twin.knows_outcome:
        notice("No site so far has had an event to learn from, so every risk is a placeholder.")
    found = {site.name: judge_forecasts(twin, site.data, resamples) for site in scored.sites}
    add_forecasts(course.extras, found, headings)
    add_shift(course.extras, [*course.development, *course.outside])


def common_target(learned: Target | None, sites: list[Site[Stays]]) -> Target:
    target = learned or sites[0].data.target
    for site in sites:
        if site.data.target.kind != target.kind:
            raise InputError(
                f"{site.source} gives {site.data.target.words}, but the model learns "
                f"{target.words}. Give every site the same kind of outcome."
            )
    return target


def _require_scorable(twin: Twin, plan: Itinerary[Stays], outside: list[Site[Stays]]) -> None:
    """Find out before training, not after it, that an external site has other variables."""
    variables = twin.network.variables
    for fragment in plan.fragments * bool(outside):
        variables = admit(variables, fragment.train, fragment.name)
    for site in outside:
        require_shared(variables, site.data, site.name)
