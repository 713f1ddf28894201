"""The commands. Each calls the function of its name in `secondsite`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option, Typer

import secondsite
from secondsite.cli import options, twin
from secondsite.cli.federate import federate
from secondsite.cli.output import show_run, show_sections
from secondsite.cli.training import train

app = Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.add_typer(train, name="train")
app.add_typer(federate, name="federate")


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
def demo(
    out: options.OutFolder = Path("demo"),
    images: Annotated[
        bool, Option("--images", help="On drawn fundi; also prune, explain and export.")
    ] = False,
) -> None:
    """Train on two simulated hospitals and score a third."""
    show_run(secondsite.demo(out, images=images))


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


@app.command(epilog="Example: secondsite inspect north.csv south/site.toml")
def inspect(
    sites: options.Sites,
    positive: options.Positive = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="For the contact sheets of images.")
    ] = None,
) -> None:
    """Show what is understood of each site, and how the sites differ."""
    try:
        found = secondsite.inspect(sites, positive=positive, out=out)
    except secondsite.InputError as error:
        if template := getattr(error, "template", None):
            print(template)
        raise
    show_sections(found.sections)


@app.command(epilog="Example: secondsite predict run west.csv --out west-risks.csv")
def predict(
    model: options.Model,
    site: options.Site,
    out: Annotated[Path, Option(metavar="FILE", help="The CSV file to write.")],
    positive: options.Positive = None,
    by: options.By = None,
    device: options.Device = "auto",
    force: options.Force = False,
) -> None:
    """Write a model's risks for a site, labelled or not."""
    result = secondsite.predict(
        model, site, out, positive=positive, by=by or (), device=device, force=force
    )
    print(f"{len(result.predictions):,} risks: {result.path}")


app.command(epilog="Example: secondsite forecast run east --steps 6 --out forecast.csv")(
    twin.forecast
)
app.command(epilog="Example: secondsite plan run east --at 12 --budget 4 --out plans")(twin.plan)


@app.command(epilog="Example: secondsite prune run north south --external east --out pruned")
def prune(
    model: Annotated[Path, Argument(help="A model file, or a head as .npz or .safetensors.")],
    out: options.OutFolder,
    sites: Annotated[
        list[Path] | None,
        Argument(metavar="SITE...", help="The model's development sites, or files of features."),
    ] = None,
    external: options.External = None,
    method: Annotated[
        str,
        Option(
            metavar="NAME",
            help="greedy, magnitude or l1; for images also backbone-magnitude, "
            "backbone-l1, tram or ltmp.",
        ),
    ] = "greedy",
    group_size: Annotated[
        int | None, Option(metavar="N", help="Fix n, in place of its grid.")
    ] = None,
    min_keep: Annotated[
        float | None, Option(metavar="R", help="Fix r, in place of its grid.")
    ] = None,
    grouping: Annotated[
        str, Option(metavar="contiguous|correlated", help="How features form groups.")
    ] = "contiguous",
    worst_site: Annotated[
        bool, Option("--worst-site", help="Choose by the worst site's score.")
    ] = False,
    refit: Annotated[bool, Option(help="Refit intercept and slope on tune data.")] = True,
    keep: Annotated[
        float | None, Option(metavar="SHARE", help="What a method on the backbone keeps.")
    ] = None,
    epochs: Annotated[
        int | None, Option(metavar="N", help="Of the training after such a method.")
    ] = None,
    positive: options.Positive = None,
    by: options.By = None,
    resamples: options.Resamples = 1000,
    seed: Annotated[int | None, Option(metavar="N", help="For the split of bare features.")] = None,
    device: options.Device = "auto",
    force: options.Force = False,
) -> None:
    """Drop features of a model's head, with no retraining."""
    run = secondsite.prune(
        model,
        sites or (),
        out=out,
        external=external or (),
        method=method,
        group_size=group_size,
        min_keep=min_keep,
        grouping=grouping,
        worst_site=worst_site,
        refit=refit,
        keep=keep,
        epochs=epochs,
        positive=positive,
        by=by or (),
        resamples=resamples,
        seed=seed,
        device=device,
        force=force,
    )
    show_run(run)


@app.command(epilog="Example: secondsite explain pruned east --out maps")
def explain(
    model: options.Model,
    site: options.Site,
    out: Annotated[Path, Option(metavar="DIR", help="The folder for the gallery.")],
    against: Annotated[
        Path | None,
        Option(metavar="MODEL", help="The unpruned model, if pruning changed the backbone."),
    ] = None,
    label: Annotated[
        str | None, Option(metavar="NAME", help="The class to explain; by default the likeliest.")
    ] = None,
    images: Annotated[int, Option(metavar="N", help="How many the gallery shows.")] = 12,
    resamples: options.Resamples = 1000,
    device: options.Device = "auto",
    force: options.Force = False,
) -> None:
    """Draw Grad-CAM before and after pruning, and measure it against lesion masks."""
    result = secondsite.explain(
        model,
        site,
        out,
        against=against,
        label=label,
        images=images,
        resamples=resamples,
        device=device,
        force=force,
    )
    show_run(result)
    print(f"Gallery: {result.gallery}")


@app.command(epilog="Example: secondsite export pruned --out model.onnx")
def export(
    model: options.Model,
    out: Annotated[Path, Option(metavar="FILE", help="The ONNX file to write.")],
    force: options.Force = False,
) -> None:
    """Write an image model or a twin's live step as ONNX, and check it."""
    result = secondsite.export(model, out, force=force)
    for name, text in result.description.items():
        print(f"{name}: {text}")
    print(f"ONNX Runtime's risks differ by at most {result.largest_gap:.1e}: {result.path}")


def _column(what: str) -> Any:
    return Option(metavar="COL", help=f"The column of {what}.")


@app.command(epilog="Example: secondsite validate risks.csv --label died --risk p --out report")
def validate(
    predictions: Annotated[
        Path, Argument(help="A table of labels and risks: text, Excel or Parquet.")
    ],
    out: Annotated[Path, Option(metavar="DIR", help="The folder for the report.")],
    against: Annotated[
        Path | None, Option(metavar="FILE", help="A second model's predictions for the same rows.")
    ] = None,
    label: Annotated[str | None, _column("outcomes")] = None,
    risk: Annotated[str | None, _column("predicted risks")] = None,
    patient: Annotated[str | None, _column("patients, who are resampled whole")] = None,
    site: Annotated[str | None, _column("sites")] = None,
    id: Annotated[str | None, _column("stays or images")] = None,
    time: Annotated[str | None, _column("hours or timestamps")] = None,
    positive: options.Positive = None,
    by: options.By = None,
    threshold: Annotated[
        float | None, Option(metavar="T", help="The risk that raises an alarm, fixed beforehand.")
    ] = None,
    internal: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A site that is an internal test. May be repeated."),
    ] = None,
    resamples: options.Resamples = 1000,
    force: options.Force = False,
) -> None:
    """Judge any model's predictions, and write a report."""
    report = secondsite.validate(
        predictions,
        out,
        against=against,
        label=label,
        risk=risk,
        patient=patient,
        site=site,
        id=id,
        time=time,
        positive=positive,
        by=by or (),
        threshold=threshold,
        internal=internal or (),
        resamples=resamples,
        force=force,
    )
    show_run(report)


@app.command(epilog="Example: secondsite recalibrate run east --out at-east")
def recalibrate(
    model: options.Model,
    site: options.Site,
    out: options.OutFolder,
    intercept_only: Annotated[
        bool, Option("--intercept-only", help="Keep the slope; better with few events.")
    ] = False,
    positive: options.Positive = None,
    by: options.By = None,
    resamples: options.Resamples = 1000,
    device: options.Device = "auto",
    force: options.Force = False,
) -> None:
    """Refit a model's intercept and slope at a new site."""
    run = secondsite.recalibrate(
        model,
        site,
        out,
        intercept_only=intercept_only,
        positive=positive,
        by=by or (),
        resamples=resamples,
        device=device,
        force=force,
    )
    show_run(run)


@app.command(epilog="Example: secondsite study study.toml --out study --cores 4")
def study(
    study: Annotated[Path, Argument(metavar="STUDY.toml", help="The sites, variants and seeds.")],
    out: Annotated[Path, Option(metavar="DIR", help="The folder for the table and the report.")],
    cores: Annotated[
        int | None, Option(metavar="N", help="Training runs at a time; by default one a core.")
    ] = None,
    device: options.Device = "auto",
    force: options.Force = False,
) -> None:
    """Compare variants over seeds and orders of sites. Run it again to resume."""
    show_run(secondsite.study(**options.given(locals())))
