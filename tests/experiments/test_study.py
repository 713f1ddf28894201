import shutil
import tomllib
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import shortcuts
from builders import cohort, first_stays, records, unhidden, write

import secondsite
from secondsite import InputError
from secondsite.commands import study as study_run
from secondsite.experiments import jobs
from secondsite.experiments.settings import BUILT_IN, Scenario, read_study, variant_of
from secondsite.report.page import Cell, ReportTable
from secondsite.report.study import latex, markdown

pytestmark = pytest.mark.usefixtures("undrawn")
SHIPPED = sorted(Path(__file__).parents[2].glob("studies/*.toml"))
QUICK = {"epochs": 2, "seeds": 1, "resamples": 40}


@pytest.fixture(scope="module")
def folder(hospitals, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sites")
    for site in hospitals:
        write(folder / f"{site.name}.csv", first_stays(records(site), 260))
    return folder


def study(folder, out, cores=1, force=False, **settings):
    sites = {"sites": [str(folder / "north.csv"), str(folder / "south.csv")]}
    given = QUICK | sites | {"external": str(folder / "east.csv")} | settings
    return secondsite.study(given, out, cores=cores, force=force)


def values(found, measure="auroc", scored="east, external", column="value"):
    rows = found.findings.filter(measure=measure, scored=scored)
    return dict(rows.select("variant", column).rows())


@pytest.fixture
def trials(monkeypatch):
    """The trials that were run, in order."""
    run, done = study_run.run_trials, []
    monkeypatch.setattr(
        study_run, "run_trials", lambda *given: done.extend(given[0]) or run(*given)
    )
    return done


@pytest.mark.slow
@pytest.mark.usefixtures("rough_fisher", "large_batches", "few_paths")
def test_each_built_in_variant_is_what_train_would_give(folder, tmp_path, trials):
    north, south, east = (
        unhidden(folder / f"{n}.csv", tmp_path) for n in ("north", "south", "east")
    )
    sites = {"sites": [str(north), str(south)], "external": str(east)}
    found = study(folder, None, variants=list(BUILT_IN), seeds=[3], **sites)
    # The preset is Fisher alone, a temperature needs no training, and `alone` is two models.
    assert len(trials) == len(BUILT_IN) - 2 + 1

    def trained(sites=(north, south), **options):
        options |= {"external": east, "epochs": 2, "seed": 3, "resamples": 0}
        return secondsite.train_twin(sites, **options).metrics

    runs = {"both": trained(cmp=1), "no-penalty": trained(fisher=0), "pooled": trained(pooled=True)}
    for measure in ("auroc", "utility", "ece", "latent_mse", "next_rmse_HR"):
        for variant, run in runs.items():
            expected = run["sites"]["east"][measure]["value"]
            assert values(found, measure)[variant] == pytest.approx(expected, rel=1e-5)
    auroc, alone = (
        values(found),
        [trained(s)["sites"]["east"]["auroc"]["value"] for s in (north, south)],
    )
    assert auroc["alone"] == pytest.approx(np.mean(alone))
    assert auroc["temperature"] == pytest.approx(auroc["no-penalty"])
    assert values(found, "slope")["temperature"] != values(found, "slope")["no-penalty"]
    assert len(set(values(found, "log_loss").values())) == len(BUILT_IN) - 1
    assert min(auroc["gru"], auroc["logistic"], auroc["lightgbm"]) > 0.75
    assert values(found, column="difference")["pooled"] == pytest.approx(
        auroc["pooled"] - auroc["preset"]
    )

    before, after = (point["sites"]["north"]["auroc"]["value"] for point in runs["both"]["history"])
    forgetting = values(found, "forgetting", "north, internal test")
    assert forgetting["both"] == pytest.approx(before - after)
    assert "pooled" not in forgetting


@pytest.mark.slow
@pytest.mark.usefixtures("rough_fisher", "large_batches", "few_paths")
def test_an_interrupted_study_resumes_and_ends_as_one_on_two_cores(
    folder, tmp_path, trials, monkeypatch
):
    options, run = (
        {"variants": ["logistic", "fisher"], "seeds": 2, "epochs": 1},
        study_run.run_trials,
    )
    whole, folder = folder, tmp_path / "few"
    for path in whole.glob("*.csv"):
        write(folder / path.name, first_stays(pl.read_csv(path, infer_schema_length=None), 100))

    def interrupted(*given):
        if len(trials) == 3:
            raise KeyboardInterrupt
        return run(*given)

    with monkeypatch.context() as patch:
        patch.setattr(study_run, "run_trials", interrupted)
        with pytest.raises(KeyboardInterrupt):
            study(folder, tmp_path / "one", **options)
        assert [path.name for path in (tmp_path / "one").iterdir()] == ["trials"]
    damaged = next((tmp_path / "one" / "trials").iterdir())
    damaged.write_bytes(damaged.read_bytes()[:100])
    resumed = study(folder, tmp_path / "one", **options)
    assert len(trials) == 5
    assert b"simulated-north" not in damaged.read_bytes()

    with pytest.raises(InputError, match="other settings or data"):
        study(folder, tmp_path / "one", **options | {"seeds": 1})
    study(folder, tmp_path / "one", force=True, **options | {"seeds": 1})
    assert len(trials) == 5
    changed = write(
        tmp_path / "east.csv", pl.read_csv(folder / "east.csv", infer_schema=False)[:-1]
    )
    study(folder, tmp_path / "one", force=True, variants=["logistic"], external=str(changed))
    assert len(trials) == 6

    monkeypatch.undo()
    monkeypatch.setattr(jobs, "start_worker", shortcuts.start_quick_worker)
    assert study(folder, None, cores=2, **options).findings.equals(resumed.findings)


@pytest.mark.slow
@pytest.mark.usefixtures("rough_fisher", "large_batches", "few_paths")
def test_the_command_leaves_each_site_out_in_every_order(
    folder, cli, tmp_path, trials, monkeypatch
):
    monkeypatch.setenv("MY_DATA", str(folder))
    write(tmp_path / "a" / "b_c.csv", (folder / "east.csv").read_bytes())
    text = """
        title = "<b>Mine</b>"
        sites = ["$MY_DATA/north.csv", { simulate = "south", stays = 150, shift = 2 }, "a/b_c.csv"]
        leave_one_out = true
        orders = "all"
        seeds = 1
        epochs = 1
        variants = ["logistic", "=50%"]
        custom."=50%" = { like = "fisher", fisher = 0.5 }
    """
    out = tmp_path / "out"
    status, said, _ = cli("study", write(tmp_path / "study.toml", text), "--out", out, "--cores", 1)
    assert (status, "one seed" in " ".join(said.split())) == (0, True)
    assert (
        len({(t.order, t.left_out) for t in trials if t.options.settings.get("fisher") == 0.5})
        == 6
        == len(trials) - 3
    )
    assert all(trial.left_out not in trial.order for trial in trials)
    table = pl.read_csv(out / "table.csv").filter(variant="'=50%", measure="auroc")
    each = table.filter(pl.col("scored").str.ends_with(", left out"))["value"]
    assert (len(each), table["value"][0]) == (3, pytest.approx(each.mean()))
    assert "b\\_c, left out" in (out / "table.md").read_text()
    assert "=50\\%" in (out / "table.tex").read_text()
    for name in ("report.html", "table.md", "table.tex", "table.csv"):
        assert "simulated" in (out / name).read_text().lower()
    assert "<b>" not in (out / "report.html").read_text()


@pytest.mark.usefixtures("rough_fisher", "large_batches", "few_paths")
def test_a_study_of_photographs_in_two_scenarios(clinics, tmp_path):
    north, south, east = map(str, clinics)
    tiny = {"backbone": "test_efficientnet", "weights": "random", "size": 32, "frozen": True}
    tiny |= {"crop": "none", "mean": 0.2, "std": [0.1, 0.2, 0.3]}
    variants = ["fisher", "temperature", "preset"]
    given = QUICK | tiny | {"model": "images", "external": east, "variants": variants}
    given["scenarios"] = {"on": {"sites": [north, south]}, "back": {"sites": [south, north]}}
    found = secondsite.study(given, tmp_path / "study", cores=1).findings
    for variant, options in (("fisher", {"fisher": 100, "epochs": 2}), ("preset", {})):
        scored = "east, external"
        run = secondsite.train_images([south, north], external=east, resamples=0, **tiny, **options)
        row = found.filter(scenario="back", variant=variant, scored=scored, measure="brier")
        assert row["value"].item() == pytest.approx(run.metrics["sites"]["east"]["brier"]["value"])

    flipped = shutil.copytree(east, tmp_path / "east") / "labels.csv"
    write(flipped, pl.read_csv(flipped).with_columns(label=1 - pl.col("label")))
    given |= {"external": flipped.parent}
    again = secondsite.study(given, tmp_path / "study", cores=1, force=True).findings
    one, other = (
        f.filter(scored="east, external", measure="auroc")["value"] for f in (found, again)
    )
    np.testing.assert_allclose(one, 1 - other)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"variants": ["fischer"]}, "no variant 'fischer'. Did you mean 'fisher'"),
        ({"variants": ["cmp", "cmp"]}, "none twice"),
        ({"seed": 3}, "'seed' is not a setting. Did you mean 'seeds'"),
        ({"seeds": []}, "at least one"),
        ({"fisher": -1}, "fisher"),
        ({"sites": []}, "names no site"),
        ({"sites": "$NO_SUCH_FOLDER/a.csv"}, "NO_SUCH_FOLDER is not set"),
        ({"sites": [{"name": "north"}]}, "`data`"),
        ({"orders": [["north"]]}, "every site once: north, south"),
        ({"custom": {"both": {"cmp": 2}}}, "built-in"),
        ({"model": "images", "variants": ["lightgbm"]}, "is for stays"),
        ({"backbone": "resnet18"}, "no use for `backbone`"),
        ({"model": "images", "mean": [124, 116, 104]}, "Divide values"),
        ({"model": "images", "std": {"red": 1}}, "`std` must be"),
        ({"scenarios": {"x": {"rounds": 0}}}, "scenario x: `rounds`"),
        ({"variants": ["alone"], "fragments": 1000, "seeds": 9}, "the limit"),
    ],
)
def test_a_bad_study_is_refused_before_any_training(folder, tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        study(folder, tmp_path, **settings)
    assert not list(tmp_path.iterdir())


def test_a_variant_turns_a_penalty_on_at_the_preset_s_weight_or_the_study_s():
    def weights(name, **settings):
        options = variant_of(Scenario(**settings), name).options
        return options.fisher, options.cmp, options.cmp_form

    assert weights("both", preset="paper") == (1, 3000, "ratio")
    assert weights("cmp", cmp=3.0) == (0, 3.0, "excess")
    assert weights("fisher", fisher=0.0) == (0, 0, None)
    assert weights("no-penalty", fisher=2.0, cmp=3.0) == (0, 0, None)
    assert weights("mine", custom={"mine": {"like": "no-penalty", "fisher": 2.0}}) == (2, 0, None)


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.name)
def test_a_shipped_study_is_valid_and_has_five_seeds(path):
    title, _, scenarios = read_study(path)
    assert title == tomllib.loads(path.read_text("utf-8"))["title"]
    assert {len(scenario.seeds) for scenario in scenarios.values()} == {5}


def test_text_stays_text_in_markdown_and_latex():
    table = ReportTable("t", "A", ["x|y", "z"], [["<i>\\in_{}", Cell("-1", "(a-1 & -2)")]], "n")
    assert (
        "| x\\|y | z |\n|---|---|\n| \\<i\\>\\\\in\\_{} | -1 (a-1 \\& -2) |"
        in markdown(table).decode()
    )
    row = (
        r"\textless{}i\textgreater{}\textbackslash{}in\_\{\} & $-$1\newline{\tiny (a-1 \& $-$2)} \\"
    )
    assert row in latex(table).decode()


def test_a_site_with_no_event_does_not_void_the_average():
    rows = cohort(900, 4).with_columns(label=pl.when(site="h003").then(0).otherwise("label"))
    settings = {"model": "regression", "variants": ["preset"], "seeds": 1, "resamples": 50}
    made = secondsite.study(settings | {"sites": [rows], "leave_one_out": True}, cores=1)
    found = dict(made.findings.filter(measure="auroc").select("scored", "value").rows())
    assert found["h003, left out"] is None
    others = [found[f"h00{at}, left out"] for at in range(3)]
    assert found["the sites left out, on average"] == pytest.approx(sum(others) / 3)
    assert any("h003" in notice and "averaged" in notice for notice in made.metrics["notices"])


@pytest.mark.usefixtures("rough_fisher", "large_batches", "few_paths")
def test_learners_and_the_twin_s_sizes_reach_the_trials(trials):
    given = {"model": secondsite.Twin(width=8, epochs=1), "state": 4, "sites": cohort(200, 1)}
    given |= {"variants": ["preset", "wide", secondsite.Twin(memory=5, epochs=1)], "seeds": [2]}
    given |= {"custom": {"wide": {"state": 6, "learning_rate": 0.01}}, "resamples": 20}
    secondsite.study(given, cores=1)
    keys = "width", "state", "memory", "learning_rate", "seed"
    found = [tuple(trial.options.settings[key] for key in keys) for trial in trials]
    assert found == [(8, 4, None, None, 2), (8, 6, None, 0.01, 2), (None, None, 5, None, 2)]
    assert given["model"].get_params() == secondsite.Twin(width=8, epochs=1).get_params()
