"""The commands `validate` and `study`, which evaluate and compare models."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import secondsite
from secondsite.cli import options
from secondsite.cli.output import show_run

Encoding = Annotated[
    str | None,
    Option(metavar="NAME", help="The encoding of a table that is not UTF-8, such as cp1250."),
]


def validate(
    predictions: Annotated[
        Path, Argument(metavar="PREDICTIONS", help="A table of labels and risks, or a run folder.")
    ],
    out: Annotated[Path, Option(metavar="DIR", help="The folder for the report.")],
    against: Annotated[
        Path | None, Option(metavar="FILE", help="A second model's predictions for the same rows.")
    ] = None,
    against_risk: Annotated[
        str | None, options.column("a second model's risks, in --against or else in PREDICTIONS")
    ] = None,
    label: Annotated[str | None, options.column("outcomes")] = None,
    risk: Annotated[str | None, options.column("predicted risks")] = None,
    patient: Annotated[
        str | None, options.column("patient ids; a patient's rows are resampled together")
    ] = None,
    site: Annotated[str | None, options.column("sites")] = None,
    id: Annotated[str | None, options.column("stays or images")] = None,
    time: Annotated[str | None, options.column("hours or timestamps")] = None,
    positive: options.Positive = None,
    by: options.By = None,
    score: Annotated[
        str | None, options.column("a points score, which is no risk, such as APACHE")
    ] = None,
    missing: options.Missing = None,
    encoding: Encoding = None,
    precision: Annotated[
        list[str] | None,
        Option(
            metavar="MEASURE=W",
            help="The width wanted for the interval of auroc, observed_expected or slope, for "
            "which a sample size is given. May be repeated.",
        ),
    ] = None,
    threshold: Annotated[
        float | None,
        Option(metavar="T", help="The prespecified risk or score that raises an alarm."),
    ] = None,
    internal: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A site that is an internal test. May be repeated."),
    ] = None,
    resamples: options.Resamples = 1000,
    force: options.Force = False,
    follow_up: Annotated[
        str | None, options.column("times to the event, or to when the patient was last seen")
    ] = None,
    horizon: Annotated[
        float | None,
        Option(metavar="T", help="The time that the risks are for, in that column's unit."),
    ] = None,
    competing: Annotated[
        list[str] | None,
        Option(metavar="VALUE", help="The label of a competing event. May be repeated."),
    ] = None,
    min_cell_count: options.MinCellCount = None,
) -> None:
    """Evaluate any model's predictions, and write a report."""
    show_run(secondsite.validate(**options.given(locals() | {"precision": _widths(precision)})))


def _widths(given: list[str] | None) -> dict[str, float]:
    try:
        return {key.strip(): float(width) for key, width in (own.split("=") for own in given or ())}
    except ValueError:
        raise secondsite.InputError(
            "--precision takes a measure and a width, such as --precision slope=0.3."
        ) from None


def study(
    study: Annotated[Path, Argument(metavar="STUDY.toml", help="The sites, variants and seeds.")],
    out: Annotated[Path, Option(metavar="DIR", help="The folder for the table and the report.")],
    cores: options.Cores = None,
    device: options.Device = "auto",
    force: options.Force = False,
) -> None:
    """Compare variants over seeds and orders of sites.

    Run it again to resume.
    """
    show_run(secondsite.study(**options.given(locals())))
