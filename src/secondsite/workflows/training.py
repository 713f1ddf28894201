"""`train twin`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from secondsite.data import splits
from secondsite.data.leaks import warn_of_leaks
from secondsite.data.site import Site
from secondsite.data.stay_sites import StayReader
from secondsite.data.stays import Stays, Target, pool
from secondsite.errors import InputError, require_choice, require_range
from secondsite.evidence.estimate import Estimate
from secondsite.evidence.measures import measure
from secondsite.evidence.sample import Sample
from secondsite.notices import keep_notices, notice
from secondsite.report.training import Checkpoint, forgetting_section, next_step_section
from secondsite.storage import run_folder
from secondsite.storage.card import Card
from secondsite.training.devices import choose_device
from secondsite.twin.meeting import require_shared
from secondsite.twin.model import Twin, load_twin
from secondsite.twin.next_step import next_step_errors
from secondsite.twin.settings import PRESETS, preset_for
from secondsite.twin.train import StayFragment, new_twin, train_on
from secondsite.twin.variables import admit
from secondsite.workflows.inspection import add_shift
from secondsite.workflows.models import remember
from secondsite.workflows.reporting import MAX_RESAMPLES, RESAMPLES, Extras, Scored
from secondsite.workflows.results import Run
from secondsite.workflows.sites import Place, Sources, Split, read_sites, subgroup_columns


@keep_notices()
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
    require_range("--fragments", fragments, 1, 1000)
    require_range("--rounds", rounds, 1, 1000)
    require_range("--epochs", epochs, 1, 10_000)
    require_range("--seed", seed, 0, 2**32 - 1)
    require_range("--fisher", fisher, 0)
    require_range("--cmp", cmp, 0)
    require_range("--resamples", resamples, 0, MAX_RESAMPLES)
    require_choice("--preset", preset, PRESETS)
    require_choice("--cmp-form", cmp_form, ("ratio", "excess"))
    run_folder.require_free(Path(out), force)
    where = choose_device(device)
    twin = load_twin(run_folder.model_path(Path(from_model)), where) if from_model else None
    changes: dict[str, Any] = {
        "fisher": fisher,
        "cmp": cmp,
        "cmp_form": cmp_form,
        "epochs": epochs,
        "seed": seed,
    }
    if twin and preset not in (None, own := twin.network.settings.preset):
        raise InputError(
            f"The --from model has the preset {own!r}, which cannot change on the way. "
            "Leave --preset out."
        )

    card = twin.card if twin else Card(seed or 0)
    card.positive = card.positive if positive is None else str(positive)

    read = StayReader(
        card.positive, subgroup_columns(by), card.step, twin.variables_in_use if twin else ()
    )
    development, outside = read_sites(read, sites, external, card.sites)
    card.step = read.step
    card.target = _common_target(card.target, development)
    settings = twin.network.settings if twin else preset_for(preset or "default", card.target)
    given = {key: value for key, value in changes.items() if value is not None}
    settings = replace(settings, recipe=replace(settings.recipe, **given))
    for site in development:
        warn_of_leaks(site)
    parts = [Split.of(site, card.split_seed) for site in development]
    plan = _plan(parts, card.split_seed, fragments, pooled)
    twin = twin or new_twin(plan[0][0], settings, where)
    twin.card, twin.network.settings = card, settings
    _require_scorable(twin, plan, outside)
    history = _train(twin, plan, rounds)
    remember(card, development)
    if not twin.knows_outcome:
        notice("No site so far has had an event to learn from, so every risk is a placeholder.")
    for site in outside:
        twin.meet(site)

    scored = Scored.of([part.test for part in parts], outside)
    predictions = scored.predictions(twin)
    validation = scored.judge(predictions, resamples)
    errors = {site.name: next_step_errors(twin, site.data) for site in scored.sites}
    shown = [(site.heading, errors[site.name]) for site in validation.sites]
    forecasts = next_step_section(
        {h: e.latent_mse for h, e in shown}, {h: e.vital_rmse for h, e in shown}
    )
    extras = Extras(
        "CalTwin validation report",
        sections=[forecasts, forgetting_section(history)],
        measures={name: site.measures() for name, site in errors.items()},
        metrics={"history": history},
        settings={"fragments": fragments, "rounds": rounds, "pooled": pooled, "device": str(where)},
    )
    add_shift(extras, [*development, *outside])
    return scored.write_run(Path(out), twin, predictions, validation, extras, force)


def _common_target(learned: Target | None, sites: list[Site[Stays]]) -> Target:
    target = learned or sites[0].data.target
    for site in sites:
        if site.data.target.kind != target.kind:
            raise InputError(
                f"{site.source} gives {site.data.target.words}, but the model learns "
                f"{target.words}. Give every site the same kind of outcome."
            )
    return target


Plan = list[tuple[StayFragment, list[Site[Stays]]]]  # each fragment, with its sites' internal tests


def _plan(parts: list[Split[Stays]], seed: int, count: int, pooled: bool) -> Plan:
    """The fragments in the order of their visits."""
    plan: Plan = []
    for part in parts:
        site, train, tune = part.site, part.train.until_cutoff(), part.tune.until_cutoff()
        if not len(train):
            raise InputError(
                f"None of the {len(site.data)} stay(s) of {site.source} is in the training part. "
                "Add stays, or leave the site out."
            )
        if count == 1 or pooled:
            plan.append((StayFragment(site.name, site.digest, train, tune), [part.test]))
            continue
        piece = splits.fragment(train.patients, seed, count)
        if len(np.unique(piece)) < count:
            raise InputError(
                f"{site.source} has {train.patients.n_unique():,} training patients, too few to "
                f"fill {count} fragments. Lower --fragments."
            )
        for index in range(count):
            name, key = f"{site.name} {index + 1}/{count}", f"{site.digest}:{index + 1}/{count}"
            plan.append((StayFragment(name, key, train.select(piece == index), tune), [part.test]))
    if pooled and len(parts) > 1:
        train, tune = pool([f.train for f, _ in plan]), pool([f.tune for f, _ in plan])
        key = "+".join(part.site.digest for part in parts)
        return [(StayFragment("all sites pooled", key, train, tune), [part.test for part in parts])]
    return plan


def _require_scorable(twin: Twin, plan: Plan, outside: list[Site[Stays]]) -> None:
    """Find out before training, not after it, that an external site has other variables."""
    variables = twin.network.variables
    for fragment, _ in plan * bool(outside):
        variables = admit(variables, fragment.train, fragment.name)
    for site in outside:
        require_shared(variables, site.data, site.name)


def _train(twin: Twin, plan: Plan, rounds: int) -> list[Checkpoint]:
    """Train, and score the sites visited so far after each fragment."""
    history: list[Checkpoint] = []

    def score() -> None:
        lap, place = divmod(len(history), len(plan))
        visited = {test.name: test.data for _, tests in plan[: len(history) + 1] for test in tests}
        after = plan[place][0].name + f", round {lap + 1}" * (rounds > 1)
        history.append(
            Checkpoint(after, {name: _glance(twin, test) for name, test in visited.items()})
        )

    train_on(twin, [fragment for fragment, _ in plan], rounds, score)
    return history


def _glance(twin: Twin, test: Stays) -> dict[str, Estimate]:
    sample = Sample(
        twin.card.outcome, test.label_matrix, twin.risks(test)[:, None], test.stay_of_row
    )
    draws = measure(sample, resamples=0)
    return {key: draws[key].estimate() for key in ("auroc", "observed_expected")}
