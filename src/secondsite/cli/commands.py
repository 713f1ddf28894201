"""The commands. Each calls the function of its name in `secondsite`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, Typer

import secondsite
from secondsite.cli import options
from secondsite.cli.output import show_run

app = Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
train = Typer(no_args_is_help=True, help="Train a model site by site, and score it.")
app.add_typer(train, name="train")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"secondsite {secondsite.__version__}")
        raise Exit


@app.callback()
def root(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Train clinical models that hold up at a hospital they have never seen, and show whether
    they do. Research software, not a medical device."""


@app.command(epilog="Example: secondsite demo --out demo")
def demo(out: options.OutFolder = Path("demo")) -> None:
    """Train on two simulated hospitals and score a third."""
    show_run(secondsite.demo(out))


@app.command(epilog="Example: secondsite download physionet2019 data")
def download(dataset: Annotated[str, Argument(help="physionet2019")], out: options.Folder) -> None:
    """Fetch a public data set. Run it again to resume."""
    for site in secondsite.download(dataset, out).sites:
        print(site)


@app.command(epilog="Example: secondsite simulate hospitals --stays 500")
def simulate(
    out: options.Folder,
    stays: Annotated[int, Option(metavar="N", help="Stays at each hospital.")] = 1500,
    seed: Annotated[int, Option(metavar="N", help="Another seed gives other patients.")] = 0,
    force: options.Force = False,
) -> None:
    """Write three simulated hospitals as files."""
    for site in secondsite.simulate(out, stays=stays, seed=seed, force=force).sites:
        print(site)


@train.command(epilog="Example: secondsite train twin north south --external east --out run")
def twin(
    sites: options.Sites,
    out: options.OutFolder,
    external: options.External = None,
    from_model: Annotated[
        Path | None,
        Option("--from", metavar="MODEL", help="Carry on from an earlier site's model."),
    ] = None,
    fragments: Annotated[int, Option(metavar="N", help="Cut each site into N, by patient.")] = 1,
    rounds: Annotated[int, Option(metavar="N", help="Tour the sites N times.")] = 1,
    pooled: Annotated[bool, Option("--pooled", help="The baseline: see all data at once.")] = False,
    preset: Annotated[
        str | None, Option(metavar="default|paper", help="paper is the published objective.")
    ] = None,
    fisher: Annotated[
        float | None, Option(metavar="W", help="Weight of the Fisher anchor.")
    ] = None,
    cmp: Annotated[
        float | None, Option(metavar="W", help="Weight of the confidence penalty.")
    ] = None,
    cmp_form: Annotated[str | None, Option(metavar="ratio|excess", help="Its form.")] = None,
    positive: options.Positive = None,
    epochs: Annotated[int | None, Option(metavar="N", help="The most epochs at a visit.")] = None,
    seed: Annotated[int | None, Option(metavar="N", help="For the split and the training.")] = None,
    device: options.Device = "auto",
    force: options.Force = False,
) -> None:
    """Train a CalTwin on stays, one site after another."""
    run = secondsite.train_twin(
        sites,
        out,
        external=external or (),
        from_model=from_model,
        fragments=fragments,
        rounds=rounds,
        pooled=pooled,
        preset=preset,
        fisher=fisher,
        cmp=cmp,
        cmp_form=cmp_form,
        positive=positive,
        epochs=epochs,
        seed=seed,
        device=device,
        force=force,
    )
    show_run(run)


@app.command(epilog="Example: secondsite predict run west.csv --out west-risks.csv")
def predict(
    model: options.Model,
    site: options.Site,
    out: Annotated[Path, Option(metavar="FILE", help="The CSV file to write.")],
    positive: options.Positive = None,
    device: options.Device = "auto",
    force: options.Force = False,
) -> None:
    """Write a model's risks for a site, labelled or not."""
    result = secondsite.predict(model, site, out, positive=positive, device=device, force=force)
    print(f"{len(result.predictions):,} risks: {result.path}")
