"""List every command in the order in which they are used, with the example that its help shows."""

from typing import Annotated

from typer import Exit, Option, Typer

import secondsite
from secondsite.cli import data, evidence, federate, models, training, twin
from secondsite.cli.help import add_commands, example

app = Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    epilog=example("demo"),
)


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


add_commands(
    app,
    {
        data.demo: "demo --out demo",
        data.download: "download physionet2019 data",
        data.simulate: "simulate hospitals --stays 500",
        data.inspect: "inspect north.csv south/site.toml",
        data.describe: "describe export",
        training.crossvalidate: "crossvalidate regression all.csv --against trees --out run",
        models.predict: "predict run west.csv --out west-risks.csv",
        twin.forecast: "forecast run east --steps 6 --out forecast.csv",
        twin.plan: "plan run east --at 12 --budget 4 --out plans",
        models.prune: "prune run north south --external east --out pruned",
        models.recalibrate: "recalibrate run east --out at-east",
        models.explain: "explain pruned east --out maps",
        models.export: "export pruned --out model.onnx",
        evidence.validate: "validate risks.csv --label died --risk p --out report",
        evidence.study: "study study.toml --out study --cores 4",
    },
)
for name, purpose, commands in (
    (
        "train",
        "Train a model site by site, and score it.",
        {
            training.regression: "train regression all.csv --external 'all.csv#r1*' --out run",
            training.trees: "train trees north south --external east --out run",
            training.twin: "train twin north south --external east --out run",
            training.images: "train images north --positive '>=2' --out run",
        },
    ),
    (
        "federate",
        "Train across hospitals that keep their data.",
        {
            federate.trial: "federate trial north south --external east --out run",
            federate.keys: "federate keys keys north south --host hub.example.org",
            federate.join: "federate join keys/north export.csv",
            federate.run: "federate run keys/coordinator --external east --out run",
        },
    ),
):
    group = Typer(no_args_is_help=True, help=purpose, epilog=example(next(iter(commands.values()))))
    add_commands(group, commands)
    app.add_typer(group, name=name)
