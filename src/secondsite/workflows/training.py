"""`train twin`."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from secondsite.data import splits
from secondsite.data.site import Site
from secondsite.data.stays import Stays, pool
from secondsite.errors import InputError, require_choice, require_range
from secondsite.evidence.calibration import observed_expected
from secondsite.evidence.estimate import Estimate
from secondsite.evidence.ranking import Ranking
from secondsite.notices import keep_notices, notice
from secondsite.report.training import Checkpoint
from secondsite.storage import run_folder
from secondsite.training.devices import choose_device
from secondsite.twin.model import SeenSite, Twin, load_twin, require_shared
from secondsite.twin.settings import PRESETS, Settings
from secondsite.twin.train import StayFragment, new_twin, train_on
from secondsite.workflows.results import Run
from secondsite.workflows.sites import Place, Places, read_sites
from secondsite.workflows.twin_run import finish_run, require_unseen


def train_twin(
    sites: Places,
    out: Place,
    *,
    external: Places = (),
    from_model: Place | None = None,
    fragments: int = 1,
    rounds: int = 1,
    pooled: bool = False,
    preset: str | None = None,
    fisher: float | None = None,
    cmp: float | None = None,
    cmp_form: str | None = None,
    positive: str | None = None,
    epochs: int | None = None,
    seed: int | None = None,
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
    require_choice("--preset", preset, PRESETS)
    require_choice("--cmp-form", cmp_form, ("ratio", "excess"))
    run_folder.require_free(Path(out), force)
    where = choose_device(device)
    twin = load_twin(run_folder.model_path(Path(from_model)), where) if from_model else None
    changes = {"fisher": fisher, "cmp": cmp, "cmp_form": cmp_form, "epochs": epochs, "seed": seed}
    settings = _settings(twin, preset, changes)

    positive = twin.positive if twin and positive is None else positive

    with keep_notices() as notices:
        development, outside = read_sites(sites, external, positive)
        split_seed = twin.split_seed if twin else settings.recipe.seed
        plan, tests = _plan(development, split_seed, fragments, pooled)
        twin = _ready(twin, plan[0][0], settings, where)
        twin.positive = positive
        require_unseen(twin, development, outside)
        _require_scorable(twin, development, outside)
        history = _train(twin, plan, tests, rounds)
        seen = [SeenSite(site.name, site.digest, site.simulated) for site in development]
        twin.sites = tuple(dict.fromkeys([*twin.sites, *seen]))
        if not twin.knows_outcome:
            notice("No site so far has had an event to learn from, so every risk is a placeholder.")
        options = {"fragments": fragments, "rounds": rounds, "pooled": pooled, "device": str(where)}
        internal = [replace(site, stays=tests[site.name]) for site in development]
        return finish_run(Path(out), twin, internal, outside, history, options, notices, force)


def _settings(twin: Twin | None, preset: str | None, changes: dict) -> Settings:
    settings = twin.network.settings if twin else PRESETS[preset or "default"]
    if preset not in (None, settings.preset):
        raise InputError(
            f"The --from model has the preset {settings.preset!r}, which cannot change on the way. "
            "Leave --preset out."
        )
    given = {key: value for key, value in changes.items() if value is not None}
    return replace(settings, recipe=replace(settings.recipe, **given))


def _ready(twin: Twin | None, first: StayFragment, settings: Settings, where: torch.device) -> Twin:
    if twin is None:
        return new_twin(first, settings, where)
    twin.network.settings = settings
    return twin


def _require_scorable(twin: Twin, development: list[Site], outside: list[Site]) -> None:
    """Find out before training, not after it, that an external site has other variables."""
    names = twin.variables_in_use + [n for s in development for n in s.stays.measured_variables]
    for site in outside:
        require_shared(
            list({name.casefold(): name for name in names}.values()), site.stays, site.name
        )


Plan = list[tuple[StayFragment, list[str]]]  # each fragment, with the sites that it is made of


def _plan(sites: list[Site], seed: int, count: int, pooled: bool) -> tuple[Plan, dict[str, Stays]]:
    """The fragments in the order of their visits, and each site's internal test."""
    plan: Plan = []
    tests = {}
    for site in sites:
        train, tune, tests[site.name] = site.parts(seed)
        if not len(train):
            raise InputError(
                f"None of the {len(site.stays)} stay(s) of {site.path} is in the training part. "
                "Add stays, or leave the site out."
            )
        if count == 1 or pooled:
            plan.append((StayFragment(site.name, site.digest, train, tune), [site.name]))
            continue
        piece = splits.fragment(train.patients, seed, count)
        if len(np.unique(piece)) < count:
            raise InputError(
                f"{site.path} has {train.patients.n_unique():,} training patients, too few to "
                f"fill {count} fragments. Lower --fragments."
            )
        for index in range(count):
            name, key = f"{site.name} {index + 1}/{count}", f"{site.digest}:{index + 1}/{count}"
            plan.append((StayFragment(name, key, train.select(piece == index), tune), [site.name]))
    if pooled and len(plan) > 1:
        trains, tunes = [f.train for f, _ in plan], [f.tune for f, _ in plan]
        key = "+".join(site.digest for site in sites)
        plan = [(StayFragment("all sites pooled", key, pool(trains), pool(tunes)), list(tests))]
    return plan, tests


def _train(twin: Twin, plan: Plan, tests: dict[str, Stays], rounds: int) -> list[Checkpoint]:
    """Train, and score the sites visited so far after each fragment."""
    history: list[Checkpoint] = []

    def score() -> None:
        lap, place = divmod(len(history), len(plan))
        visited = dict.fromkeys(name for _, names in plan[: len(history) + 1] for name in names)
        after = plan[place][0].name + f", round {lap + 1}" * (rounds > 1)
        history.append(Checkpoint(after, {name: _glance(twin, tests[name]) for name in visited}))

    train_on(twin, [fragment for fragment, _ in plan], rounds, score)
    return history


def _glance(twin: Twin, test: Stays) -> dict[str, Estimate]:
    known = ~np.isnan(test.labels)
    labels, risks = test.labels[known], twin.risks(test)[known]
    return {
        "auroc": Estimate.of(lambda: Ranking.of(labels, risks).auroc()),
        "observed_expected": Estimate.of(lambda: observed_expected(labels, risks)),
    }
