import json
import subprocess
import sys
from functools import partial

import numpy as np
import polars as pl
import pytest
from builders import classifier, first_stays, records, write

from secondsite.commands import demo

pytestmark = pytest.mark.usefixtures("undrawn", "rough_fisher", "large_batches", "few_paths")


def modules_loaded_by(*arguments):
    script = (
        "import sys\nfrom secondsite.cli import main\n"
        "try: main(sys.argv[1:])\nexcept SystemExit as stop: assert not stop.code\n"
        "print(*sys.modules)"
    )
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())


def test_help_and_simulate_import_nothing_heavy(tmp_path):
    assert not {"torch", "numpy", "polars"} & modules_loaded_by("train", "twin", "--help")
    assert "torch" not in modules_loaded_by("simulate", tmp_path, "--stays", 5)


def test_the_demo_runs_again_but_spares_a_real_run(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "EPOCHS", 1)
    monkeypatch.setattr(demo, "simulate", partial(demo.simulate, stays=60))
    for _ in range(2):
        status, out, _ = cli("demo", "--out", tmp_path / "demo")
        assert status == 0
        assert f"Report: {tmp_path / 'demo' / 'report.html'}" in out
    assert "Simulated data." in (tmp_path / "demo" / "report.html").read_text()
    write(tmp_path / "real" / "metrics.json", '{"format_version": 1, "simulated": false}')
    assert cli("demo", "--out", tmp_path / "real")[0] == 2


def test_options_reach_the_run_and_force_replaces_it(cli, hospitals, tmp_path):
    table = first_stays(records(hospitals[0]), 60)
    table = table.with_columns(pl.col("label").replace_strict({0: "well", 1: "ill"}))
    site, run = write(tmp_path / "[bold]x.csv", table), tmp_path / "run"
    command = ["train", "twin", site, "--out", run, "--positive", "ill", "--epochs", 1]
    assert cli(*command)[0] == 0
    assert "already holds a run" in cli(*command)[2]
    options = {"fisher": 2, "cmp": 0.5, "cmp_form": "ratio", "seed": 4, "rounds": 2, "fragments": 2}
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]
    status, out, _ = cli(*command, *flags, "--force", "--device", "cpu")
    assert status == 0
    assert "[bold]x" in out
    assert options.items() <= json.loads((run / "metrics.json").read_text())["settings"].items()
    assert cli("predict", run, site, "--out", tmp_path / "p.csv")[0] == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nowhere", "nowhere does not exist"),
        ("empty.csv", "empty.csv is empty"),
        ("unlabelled.csv", "unlabelled.csv has no labels"),
        ("north.csv --external renamed.csv", "the same measurements"),
        ("north.csv --external other.csv", "measures only 0"),
        ("north.csv --from empty.csv", "empty.csv is damaged"),
        ("north.csv --from MODEL --preset paper", "cannot change"),
        ("north.csv --fragments 0", "--fragments must be between"),
        ("north.csv --fragments 500", "too few"),
        ("north.csv --fisher nan", "--fisher must be a number"),
        ("north.csv --cmp 1e300", "not finite at north"),
        ("north.csv --preset best", "paper or default"),
        ("north.csv --cmp-form max", "ratio or excess"),
        ("north.csv --device tpu", "not on this machine"),
    ],
)
def test_a_mistake_gets_one_short_message_and_writes_nothing(
    arguments, message, cli, hospitals, trained, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    north = first_stays(records(hospitals[0]), 40)
    write(tmp_path / "north.csv", north)
    write(tmp_path / "empty.csv", "")
    write(tmp_path / "unlabelled.csv", north.drop("label"))
    write(tmp_path / "renamed.csv", first_stays(north, 1).with_columns(id=pl.lit("new")))
    write(tmp_path / "other.csv", "id,time,label,pulse\n1,1,0,80\n")
    words = [trained.model if word == "MODEL" else word for word in arguments.split()]
    status, out, err = cli("train", "twin", *words, "--out", "run")
    assert (status, out) == (2, "")
    assert err.splitlines()[-1].startswith("Error: ")
    assert message in err
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_validate_and_pruning_of_arrays_need_no_torch(tmp_path):
    Z, y, (weight, bias) = classifier("binary", 300, 8)
    np.savez(tmp_path / "all.npz", features=Z, labels=y, weight=weight, bias=bias)
    run = tmp_path / "run"
    assert "torch" not in modules_loaded_by(
        "prune", tmp_path / "all.npz", "--out", run, "--no-refit"
    )
    assert "torch" not in modules_loaded_by(
        "validate", run / "predictions.csv", "--out", tmp_path / "v"
    )


def test_subgroups_travel_from_the_site_to_the_report(cli, hospitals, tmp_path):
    table = first_stays(records(hospitals[0]), 200)
    table = table.with_columns(Ward=pl.when(pl.col("Age") > 60).then(pl.lit("old")))
    site, run, by = (
        write(tmp_path / "n.csv", table),
        tmp_path / "run",
        ["--by", "ward", "--by", "Age"],
    )
    assert cli("train", "twin", site, "--out", run, "--epochs", 1, *by)[0] == 0
    groups = json.loads((run / "metrics.json").read_text())["subgroups"]["n"]
    assert [group["name"] for group in groups["Ward"]] == ["old", "missing"]
    assert cli("predict", run, site, "--out", tmp_path / "p.csv", *by)[0] == 0
    written = pl.read_csv(tmp_path / "p.csv")
    assert written.columns[-3:] == ["risk", "Ward", "Age"]  # too few events to choose a threshold
    assert written["Ward", "Age"].equals(table["Ward", "Age"])
    assert (
        cli("recalibrate", run, hospitals[1], "--out", tmp_path / "r", "--intercept-only")[0] == 0
    )


def test_inspect_needs_no_torch(hospitals):
    assert "torch" not in modules_loaded_by("inspect", *hospitals)
