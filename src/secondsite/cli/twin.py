"""The commands that roll a twin forward."""

from pathlib import Path
from typing import Annotated

from typer import Option

import secondsite
from secondsite.cli import options
from secondsite.cli.output import show_run

Steps = Annotated[int, Option(metavar="N", help="How many steps ahead; at most 48.")]
Paths = Annotated[int, Option(metavar="N", help="Sampled from each origin.")]
Seed = Annotated[int, Option(metavar="N", help="For the paths' random draws.")]
_AT = "The origin, on the data's own clock; by default each stay's last step."


def forecast(
    model: options.Model,
    site: options.Site,
    steps: Steps,
    out: Annotated[Path, Option(metavar="FILE", help="The CSV file to write.")],
    at: Annotated[
        list[str] | None, Option(metavar="TIME", help=f"{_AT} May be repeated, or be 'all'.")
    ] = None,
    plan: Annotated[
        Path | None, Option(metavar="FILE", help="A table of step, each treatment and perhaps id.")
    ] = None,
    against: Annotated[
        Path | None, Option(metavar="FILE", help="A plan to compare with, in place of usual care.")
    ] = None,
    counterfactual: Annotated[
        bool, Option("--counterfactual", help="Replay what followed --at, under the plan.")
    ] = False,
    chart: Annotated[
        list[str] | None, Option(metavar="ID", help="Draw this stay. May be repeated.")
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
    print(f"{len(result.forecast):,} rows: {result.path}")
    if result.chart:
        print(f"Fan charts, which show patients: {result.chart}")


def plan(
    model: options.Model,
    site: options.Site,
    out: Annotated[Path, Option(metavar="DIR", help="The folder for the plans.")],
    steps: Steps = 6,
    at: Annotated[str | None, Option(metavar="TIME", help=_AT)] = None,
    target: Annotated[
        str | None, Option(metavar="NAME=LOW:HIGH", help="A range to aim for, not a low risk.")
    ] = None,
    max_dose: Annotated[
        list[str] | None, Option(metavar="NAME=X", help="The most of a treatment at one step.")
    ] = None,
    max_total: Annotated[
        list[str] | None, Option(metavar="NAME=X", help="The most of it over all steps.")
    ] = None,
    cost: Annotated[
        list[str] | None, Option(metavar="NAME=X", help="Of one unit; else a usual dose costs 1.")
    ] = None,
    budget: Annotated[float | None, Option(metavar="X", help="The most a plan may cost.")] = None,
    allow_rare: Annotated[
        bool, Option("--allow-rare", help="Also choose what such patients rarely received.")
    ] = False,
    paths: Paths = 100,
    seed: Seed = 0,
    device: options.Device = "auto",
    force: options.Force = False,
) -> None:
    """Search treatment plans, and rank them beside usual care."""
    result = secondsite.plan(**options.given(locals()))
    show_run(result)
    print(f"Each stay's plan and ranking: {result.folder}")
