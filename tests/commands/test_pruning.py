import numpy as np
import polars as pl
import pytest
from builders import classifier, first_stays, read_site, records, write
from safetensors.numpy import save_file
from scipy.special import expit
from sklearn.metrics import average_precision_score, roc_auc_score

from secondsite import GreedyFeaturePruner, InputError, Twin, predict, prune
from secondsite.forecasting.scoring import next_step_errors
from secondsite.learners.registry import load

SPLIT = np.repeat(["train", "tune", "test"], [600, 300, 300])


def saved(path, **arrays):
    np.savez(path, **arrays)
    return path


def test_a_few_tune_labels_do_not_make_the_risks_extreme(tmp_path):
    Z, y, (weight, bias) = classifier("binary", 1200, 20)
    logits = Z @ weight[0] + bias
    tune = 600 + np.argsort(logits[600:630])
    y[tune] = np.r_[[0] * 14, 1, 0, [1] * 14]  # the logits all but separate them
    split = np.array(["train"] * 600 + ["tune"] * 30 + ["test"] * 570)
    head = saved(tmp_path / "head.npz", weight=weight / 8, bias=bias / 8)
    home = saved(tmp_path / "home.npz", features=Z, labels=y, split=split)
    risks = prune(head, home, rule="paper", resamples=0).predictions["risk"].to_numpy()
    assert np.std(np.log(risks / (1 - risks))) < 1.1 * np.std(logits / 8)


@pytest.mark.parametrize(("events", "hidden"), [(10, True), (11, False)])
@pytest.mark.usefixtures("undrawn")
def test_the_tune_scores_of_a_few_events_are_not_published(tmp_path, events, hidden):
    Z, y, (weight, bias) = classifier("binary", 1200, 8)
    y[600:900] = np.arange(300) < events
    home = saved(tmp_path / "home.npz", features=Z, labels=y, split=SPLIT, weight=weight, bias=bias)
    run = prune(home, out=tmp_path / "run", rule="paper", resamples=20)
    logits, found = Z[600:900] @ weight[0], run.metrics["pruning"]
    score = (roc_auc_score(y[600:900], logits) + average_precision_score(y[600:900], logits)) / 2
    assert found["methods"]["none"]["tune_score"] == (None if hidden else pytest.approx(score))
    assert (found["tune_gain"]["value"] is None) == hidden
    assert (f"from {score:.3f}" not in run.report.read_text()) == hidden
    assert ("figures/pruning_grid.svg" not in run.metrics["attachments"]) == hidden


@pytest.mark.parametrize("task", ["binary", "two classes", "classes", "labels"])
def test_the_command_equals_the_pruner_and_predict_uses_its_model(task, tmp_path):
    Z, y, (weight, bias) = classifier(task, 1500, 20)
    save_file({"fc.weight": weight, "fc.bias": bias}, tmp_path / "head.safetensors")
    home = saved(tmp_path / "home.npz", features=Z[:1200], labels=y[:1200], split=SPLIT)
    away = saved(tmp_path / "away.npz", X=Z[1200:], y=y[1200:], age=np.arange(300))
    run = prune(tmp_path / "head.safetensors", home, external=away, rule="paper", resamples=0)
    pruner = GreedyFeaturePruner((weight, bias)).fit(Z[:600], y[:600], (Z[600:900], y[600:900]))
    np.testing.assert_array_equal(run.model_file().tensors["mask"], pruner.support_)

    risks = predict(run, away, by="age").predictions
    assert risks.drop("age").equals(run.predictions.filter(site="away"))
    columns = risks.select(pl.col("^risk.*$")).to_numpy()
    np.testing.assert_allclose(
        columns, pruner.predict_proba(Z[1200:])[:, -columns.shape[1] :], atol=1e-9
    )
    methods = run.metrics["pruning"]["methods"]
    assert list(methods) == ["none", "greedy", "magnitude", "l1"]
    assert methods["greedy"]["tune_score"] == pytest.approx(pruner.grid_["tune_score"].max())
    assert list(run.metrics["pruning"]["stages"]) == ["before", "after", "refitted"]
    if task == "binary":
        unpruned = roc_auc_score(y[1200:], Z[1200:] @ weight[0])
        assert run.metrics["comparisons"]["away"]["second"]["auroc"]["value"] == pytest.approx(
            unpruned
        )


def test_one_file_may_hold_everything_and_no_gain_is_said_plainly(tmp_path):
    rng = np.random.default_rng(0)
    Z = rng.normal(size=(3000, 4))
    y = np.where(rng.random(3000) < expit(2 * Z.sum(1)), "ill", "well")
    parts = {"Z_train": Z[:2000], "y_train": y[:2000], "Z_val": Z[2000:], "y_val": y[2000:]}
    everything = saved(tmp_path / "all.npz", W=-np.ones(4), classes=["ill", "well"], **parts)
    with pytest.raises(InputError, match="`positive`"):
        prune(everything)
    run = prune(everything, rule="paper", resamples=50, positive="ill")
    assert run.metrics["outcome"]["names"] == ["ill"]
    assert run.metrics["pruning"]["methods"]["none"]["tune_score"] > 0.9
    assert "bias is taken as 0" in run.metrics["notices"][0]
    assert "keeps 4 of 4 features (100%). Tune data shows no gain" in " ".join(run.summary)
    assert run.metrics["sites"]["all"]["auroc"]["value"] is None  # it has no test part


def redundant(classes, rows=1200, width=40):
    """Return features that are all near copies of the logits, with their labels and their head."""
    rng = np.random.default_rng(0)
    y = rng.integers(classes, size=rows)
    sources = rng.normal(size=(rows, classes)) + 1.5 * np.eye(classes)[y]
    sources = sources[:, 1:] if classes == 2 else sources
    loadings = np.tile(np.eye(sources.shape[1]), width)[:, :width]
    Z = sources @ loadings + rng.normal(size=(rows, width)) / 8
    return {"features": Z, "labels": y, "weight": loadings / loadings.sum(1, keepdims=True)}


@pytest.mark.parametrize("classes", [2, 3])
def test_by_default_redundant_features_go(classes, tmp_path):
    run = prune(saved(tmp_path / "a.npz", **redundant(classes), split=SPLIT), resamples=0)
    methods = run.metrics["pruning"]["methods"]
    assert run.model_file().tensors["mask"].sum() == methods["greedy"]["kept"] <= 24
    before, after = (methods[m]["sites"]["a"]["auroc"]["value"] for m in ("none", "greedy"))
    assert after > before - 0.003
    assert "The tune patients show no loss" in " ".join(run.summary)


@pytest.mark.parametrize(("tuned", "why"), [(60, "do not show"), (16, "are too few to show")])
def test_by_default_a_gain_by_chance_changes_no_risk(tuned, why, tmp_path):
    rng = np.random.default_rng(3)
    Z, weight = rng.normal(size=(600, 40)), np.linspace(0.1, 0.5, 40)
    y = rng.random(600) < expit(Z @ weight)
    split = np.repeat(["train", "tune", "test"], [300, tuned, 300 - tuned])
    site = saved(tmp_path / "a.npz", features=Z, labels=y, split=split, weight=weight, bias=[0.5])
    run = prune(site, resamples=0)
    found, tune = run.metrics["pruning"], split == "tune"
    paper = GreedyFeaturePruner((weight, [0.5])).fit(Z[:300], y[:300], (Z[tune], y[tune]))
    assert found["methods"]["paper"]["kept"] == paper.support_.sum() < 40
    assert found["methods"]["greedy"] == found["methods"]["none"]
    np.testing.assert_allclose(predict(run, site).predictions["risk"], expit(Z @ weight + 0.5))
    summary = " ".join(run.summary)
    assert f"All 40 features are kept, because the tune patients {why}" in summary
    assert "--rule paper" in summary


def test_with_worst_site_each_site_must_show_no_loss(tmp_path):
    arrays = redundant(2)
    head = saved(tmp_path / "head.npz", weight=arrays.pop("weight"))
    sites = [
        saved(
            tmp_path / f"{name}.npz", split=SPLIT[rows], **{k: v[rows] for k, v in arrays.items()}
        )
        for name, rows in {"large": np.arange(1200) % 20 > 0, "small": slice(0, None, 20)}.items()
    ]
    pooled, worst = (prune(head, sites, worst_site=w, resamples=0) for w in (False, True))
    assert pooled.metrics["pruning"]["unchanged"] is None
    assert "too few" in worst.metrics["pruning"]["unchanged"]


@pytest.mark.parametrize(
    "named", [{"group_size": 4}, {"min_keep": 0}, {"method": "l1"}, {"grouping": "correlated"}]
)
def test_naming_a_setting_gives_the_papers_rule(named, tmp_path):
    site = saved(tmp_path / "a.npz", **redundant(2, 200, 8))
    assert prune(site, resamples=0, **named).metrics["settings"]["rule"] == "paper"
    with pytest.raises(InputError, match="chooses the features by itself"):
        prune(site, rule="no-loss", **named)


@pytest.mark.usefixtures("few_paths", "undrawn")
def test_a_twin_of_the_papers_preset_gets_the_papers_rule(hospitals, tmp_path):
    site = write(tmp_path / "site.csv", first_stays(records(hospitals[0]), 120))
    twin = Twin(preset="paper", epochs=1).fit(site)
    assert prune(twin, site, resamples=0).metrics["settings"]["rule"] == "paper"


@pytest.mark.parametrize("method", ["greedy", "magnitude", "l1"])
@pytest.mark.slow
@pytest.mark.usefixtures("few_paths")
def test_pruning_a_twin_changes_its_risks_and_not_its_forecasts(
    method, trained, hospitals, tmp_path
):
    north, south, east = hospitals
    options = {"method": method, "worst_site": True, "group_size": 2, "resamples": 0}
    run = prune(trained.folder, [north, south], external=east, **options)
    before, after = (load(r, "cpu") for r in (trained, run))
    stays = read_site(east).data
    assert after.mask.sum() == run.metrics["pruning"]["methods"][method]["kept"]
    assert next_step_errors(after, stays) == next_step_errors(before, stays)
    logits = after.head(before.features(stays) * after.mask)
    risks = predict(run, east).predictions["risk"]
    np.testing.assert_allclose(risks, after.card.risks(logits)[:, 0], rtol=1e-3)
    assert run.metrics["sites"]["east"]["auroc"]["value"] > 0.85
    unpruned = run.metrics["comparisons"]["east"]["second"]["auroc"]["value"]
    assert unpruned == pytest.approx(trained.metrics["sites"]["east"]["auroc"]["value"], abs=1e-6)


Z, y, (WEIGHT, BIAS) = classifier("classes", 200, 12)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"features": np.where(Z > 2.5, np.nan, Z)}, "site.npz features hold nan at row"),
        ({"features": Z[:, :9]}, "takes 12 features, but the data has 9"),
        ({"weight": WEIGHT.T}, "transposed"),
        ({"labels": y + 2}, "outside the head's classes"),
        ({"labels": y * 0}, "one class only"),
        ({"labels": y[:50]}, "one entry for each"),
        ({"labels": y.astype(object)}, "need pickle"),
        ({"labels": None}, "has no labels"),
        ({"features": None}, "no array named features"),
        ({"weight": None}, "no array named weight"),
        ({"patient": np.arange(200) // 2, "split": np.tile(["train", "test"], 100)}, "100 patient"),
        ({"id": np.zeros(200)}, "id is repeated"),
    ],
)
def test_bad_input_gets_a_clear_error(fault, message, tmp_path):
    arrays = {"features": Z, "labels": y, "weight": WEIGHT, "bias": BIAS} | fault
    site = saved(tmp_path / "site.npz", **{k: v for k, v in arrays.items() if v is not None})
    with pytest.raises(InputError, match=message):
        prune(site, site, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_damaged_files_and_shared_rows_are_refused(trained, tmp_path):
    site = saved(tmp_path / "site.npz", features=Z, labels=y, weight=WEIGHT, bias=BIAS)
    copy = saved(tmp_path / "copy.npz", features=Z[5:8].astype(np.float32), labels=y[:3])
    with pytest.raises(InputError, match="3 row"):
        prune(site, out=tmp_path / "run", external=copy)
    for content in (b"", site.read_bytes()[:999], trained.model.read_bytes()[:-9]):
        with pytest.raises(InputError, match=r"damaged|cut short"):
            prune(write(tmp_path / "bad", content), site, out=tmp_path / "run")
