"""Define the commands that simulate, download and inspect data."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo

import secondsite
from secondsite.cli import options
from secondsite.cli.output import show_run, show_sections

_PRINTED = "one to start from has been printed, which `> NAME.toml` would save"


def demo(
    out: options.OutFolder = Path("demo"),
    images: Annotated[
        bool,
        Option(
            "--images", help="Use drawn fundus photographs, and also prune, explain and export."
        ),
    ] = False,
    visits: Annotated[
        bool,
        Option("--visits", help="Follow drawn eyes over years of visits, with their photographs."),
    ] = False,
) -> None:
    """Train on two simulated hospitals and score a third."""
    show_run(secondsite.demo(out, images=images, visits=visits))


def download(
    dataset: Annotated[str, Argument(metavar="NAME", help="The data set: physionet2019.")],
    out: options.Folder,
) -> None:
    """Fetch a public data set. Run it again to resume."""
    for site in secondsite.download(dataset, out).sites:
        print(site)


def simulate(
    out: options.Folder,
    stays: Annotated[int, Option(metavar="N", help="The number of stays at each hospital.")] = 1500,
    seed: Annotated[int, Option(metavar="N", help="Another seed gives other patients.")] = 0,
    force: options.Force = False,
) -> None:
    """Write three simulated hospitals as files."""
    for site in secondsite.simulate(out, stays=stays, seed=seed, force=force).sites:
        print(site)


def inspect(
    sites: options.Sites,
    positive: options.Positive = None,
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="The folder for contact sheets, which show sample images."),
    ] = None,
) -> None:
    """Show how sites are read, and how they differ.

    For tables whose columns it does not know, it prints a site.toml to start from.
    """
    try:
        found = secondsite.inspect(sites, positive=positive, out=out)
    except secondsite.InputError as error:
        if not (template := getattr(error, "template", None)):
            raise
        echo(template.encode())  # a TOML file is UTF-8, whatever the terminal's encoding is
        cause = str(error).replace("`secondsite inspect` prints one to start from", _PRINTED)
        raise secondsite.InputError(cause) from None
    show_sections(found.sections)


def describe(
    site: Annotated[
        Path,
        Argument(metavar="SITE", help="A folder of tables, one table, or mimic3, mimic4 or eicu."),
    ],
    encoding: Annotated[
        str | None, Option(metavar="NAME", help="The encoding of text files that are not UTF-8.")
    ] = None,
) -> None:
    """Print a site.toml to save and edit.

    For MIMIC-III, MIMIC-IV and eICU it is the shipped description, and otherwise a draft.
    """
    echo(secondsite.describe(site, encoding=encoding).encode())  # UTF-8, as TOML must be
