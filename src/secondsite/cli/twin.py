"""The commands that run a twin forward in time: `forecast` and `plan`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import secondsite
from secondsite.cli import options
from secondsite.cli.output import show_run

_STEPS = "How many steps to look ahead, up to 48."
Paths = Annotated[
    int, Option(metavar="N", help="How many possible futures to simulate from each origin.")
]
Seed = Annotated[int, Option(metavar="N", help="The seed for the paths' random draws.")]
_AT = "The time to start from, on the data's own clock. The default is each stay's last step."


def forecast(
    model: options.Model,
    site: options.Site,
    out: Annotated[Path, Option(metavar="FILE", help="The CSV file to write.")],
    steps: Annotated[int | None, Option(metavar="N", help=_STEPS)] = None,
    ahead: Annotated[
        list[str] | None,
        Option(
            metavar="TIME",
            help="For a twin of visits, in place of --steps: a time such as 6mo or 2y. "
            "May be repeated.",
        ),
    ] = None,
    at: Annotated[
        list[str] | None, Option(metavar="TIME", help=f"{_AT} Repeat it, or give 'all'.")
    ] = None,
    plan: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="A table of doses, with the columns step, each treatment and optionally id.",
        ),
    ] = None,
    against: Annotated[
        Path | None, Option(metavar="FILE", help="A plan to compare with, in place of usual care.")
    ] = None,
    counterfactual: Annotated[
        bool,
        Option(
            "--counterfactual",
            help="Replay what really followed --at, as it would have gone under the plan.",
        ),
    ] = False,
    chart: Annotated[
        list[str] | None,
        Option(metavar="ID", help="Chart this stay's forecast. Repeat it for more stays."),
    ] = None,
    paths: Paths = 100,
    seed: Seed = 0,
    device: options.Device = "auto",
    force: options.Force = False,
) -> None:
    """Forecast variables and risk, under usual care or a plan."""
    result = secondsite.forecast(**options.given(locals()))
    if result.assumptions:
        print(result.assumptions)
    print(f"The forecast has {len(result.forecast):,} rows: {result.path}")
    if result.chart:
        print(f"The fan charts show individual patients' data: {result.chart}")


def plan(
    model: options.Model,
    site: options.Site,
    out: Annotated[Path, Option(metavar="DIR", help="The folder for the plans.")],
    steps: Annotated[int, Option(metavar="N", help=_STEPS)] = 6,
    at: Annotated[str | None, Option(metavar="TIME", help=_AT)] = None,
    target: Annotated[
        str | None,
        Option(
            metavar="NAME=LOW:HIGH",
            help="Aim to keep a variable in this range, instead of aiming for a low risk.",
        ),
    ] = None,
    max_dose: Annotated[
        list[str] | None,
        Option(metavar="NAME=X", help="The largest dose of a treatment at one step."),
    ] = None,
    max_total: Annotated[
        list[str] | None,
        Option(metavar="NAME=X", help="The largest total of a treatment over all steps."),
    ] = None,
    cost: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=X",
            help="The cost of one unit of a treatment. By default a usual dose costs 1.",
        ),
    ] = None,
    budget: Annotated[
        float | None, Option(metavar="X", help="The most that a plan may cost.")
    ] = None,
    allow_rare: Annotated[
        bool,
        Option("--allow-rare", help="Also consider doses that similar patients rarely received."),
    ] = False,
    paths: Paths = 100,
    seed: Seed = 0,
    device: options.Device = "auto",
    force: options.Force = False,
) -> None:
    """Search treatment plans, and rank them beside usual care."""
    result = secondsite.plan(**options.given(locals()))
    show_run(result)
    print(f"The best plans and their ranked alternatives are in {result.folder}")
