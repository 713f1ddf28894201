"""The commands `validate` and `study`, which evaluate and compare models."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import secondsite
from secondsite.cli import options
from secondsite.cli.output import show_run


def _column(what: str) -> Any:
    return Option(metavar="COL", help=f"The column of {what}.")


def validate(
    predictions: Annotated[
        Path, Argument(metavar="PREDICTIONS", help="A table of labels and risks, or a run folder.")
    ],
    out: Annotated[Path, Option(metavar="DIR", help="The folder for the report.")],
    against: Annotated[
        Path | None, Option(metavar="FILE", help="A second model's predictions for the same rows.")
    ] = None,
    against_risk: Annotated[
        str | None, _column("a second model's risks, in --against or else in PREDICTIONS")
    ] = None,
    label: Annotated[str | None, _column("outcomes")] = None,
    risk: Annotated[str | None, _column("predicted risks")] = None,
    patient: Annotated[
        str | None, _column("patient ids; a patient's rows are resampled together")
    ] = None,
    site: Annotated[str | None, _column("sites")] = None,
    id: Annotated[str | None, _column("stays or images")] = None,
    time: Annotated[str | None, _column("hours or timestamps")] = None,
    positive: options.Positive = None,
    by: options.By = None,
    threshold: Annotated[
        float | None, Option(metavar="T", help="The prespecified risk that raises an alarm.")
    ] = None,
    internal: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A site that is an internal test. May be repeated."),
    ] = None,
    resamples: options.Resamples = 1000,
    force: options.Force = False,
) -> None:
    """Evaluate any model's predictions, and write a report."""
    show_run(secondsite.validate(**options.given(locals())))


def study(
    study: Annotated[Path, Argument(metavar="STUDY.toml", help="The sites, variants and seeds.")],
    out: Annotated[Path, Option(metavar="DIR", help="The folder for the table and the report.")],
    cores: Annotated[
        int | None,
        Option(metavar="N", help="How many models to train at once; by default, one per core."),
    ] = None,
    device: options.Device = "auto",
    force: options.Force = False,
) -> None:
    """Compare variants over seeds and orders of sites.

    Run it again to resume.
    """
    show_run(secondsite.study(**options.given(locals())))
