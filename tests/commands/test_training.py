import json

import numpy as np
import polars as pl
import pytest
from builders import first_stays, read_site, records, trained_part, write
from sklearn.metrics import brier_score_loss, roc_auc_score

import secondsite
from secondsite import InputError, Twin, train_twin

pytestmark = pytest.mark.usefixtures("rough_fisher", "few_paths")


def auroc(run, site="east"):
    return run.metrics["sites"][site]["auroc"]["value"]


def weights(twin):
    return {name: tensor.tobytes() for name, tensor in twin.model_file().tensors.items()}


@pytest.fixture(scope="module")
def small(hospitals, tmp_path_factory):
    """Plain tables of 80 stays. North lacks a variable and never measures another."""
    folder = tmp_path_factory.mktemp("small")
    north, south, east = (first_stays(records(site), 80) for site in hospitals)
    north = north.drop("Resp").with_columns(WBC=None)
    return [
        write(folder / f"{n}.csv", t)
        for n, t in [("north", north), ("south", south), ("east", east)]
    ]


def test_the_run_folder_keeps_its_contract(trained, hospitals):
    names = {file.name for file in trained.folder.iterdir() if file.is_file()}
    assert names == {"model.safetensors", "predictions.csv", "metrics.json", "report.html"}
    table = pl.read_csv(trained.folder / "predictions.csv")
    metrics = json.loads((trained.folder / "metrics.json").read_text())
    assert table.columns == ["site", "patient", "id", "time", "label", "risk", "alarm"]
    assert table["risk"].equals(trained.predictions["risk"])
    assert (table["alarm"] == (table["risk"] >= metrics["threshold"])).all()
    assert metrics["roles"] == {
        "north": "internal test",
        "south": "internal test",
        "east": "external",
    }
    assert (metrics["format_version"], metrics["simulated"]) == (1, True)
    for (site,), rows in table.group_by("site"):
        measures = metrics["sites"][site]
        assert measures["auroc"]["value"] == pytest.approx(
            roc_auc_score(rows["label"], rows["risk"])
        )
        assert measures["brier"]["value"] == pytest.approx(
            brier_score_loss(rows["label"], rows["risk"])
        )
        assert all({"value", "lower", "upper"} <= set(entry) for entry in measures.values())
    assert set(table.filter(site="north")["id"]) == set(read_site(hospitals[0]).parts(0)[2].ids)
    east = table.filter(site="east").select("id", "time", "label")
    assert east.equals(records(hospitals[2]).select("id", "time", "label"))


def test_it_learns_and_shows_the_earlier_site_after_each_visit(trained):
    assert auroc(trained) > 0.85
    first, second = trained.metrics["history"]
    assert (list(first["sites"]), list(second["sites"])) == (["north"], ["north", "south"])
    assert second["sites"]["north"]["auroc"]["value"] == pytest.approx(auroc(trained, "north"))


@pytest.mark.parametrize("options", [{"seed": 3, "fragments": 2}, {"preset": "paper"}])
def test_passing_the_file_on_equals_one_run(options, small, tmp_path, large_batches):
    north, south, east = small
    whole = train_twin([north, south], external=east, epochs=2, resamples=0, **options)
    first = Twin(epochs=2, **options).fit(north)
    first.save(passed := tmp_path / "first.safetensors")
    fragments = options.get("fragments", 1)  # the other settings travel in the file
    second = train_twin(south, from_model=passed, fragments=fragments, resamples=0)
    for name, run in {"whole": whole, "second": second}.items():
        run.learner.save(tmp_path / name)
    assert trained_part(tmp_path / "second") == trained_part(tmp_path / "whole")
    assert any("which the model adds: Resp" in notice for notice in second.metrics["notices"])
    risks = second.learner.predict_risks(east)
    assert risks["risk"].rank().equals(whole.predictions.filter(site="east")["risk"].rank())


def test_test_patients_column_order_and_row_order_influence_nothing(small, tmp_path, large_batches):
    table, test = pl.read_csv(small[1]), read_site(small[1]).parts(0)[2].ids.to_list()
    held_out = pl.col("id").is_in(test)
    changed = table.with_columns(
        HR=pl.when(held_out).then(500).otherwise("HR"),
        label=pl.when(held_out).then(1 - pl.col("label")).otherwise("label"),
    )
    changed = write(tmp_path / "changed.csv", changed.reverse().select(table.columns[::-1]))
    plain, other = (Twin(epochs=2).fit(site) for site in (small[1], changed))
    assert weights(plain) == weights(other)
    assert plain.model_.card.threshold == other.model_.card.threshold
    assert weights(plain) != weights(Twin(epochs=2, seed=1).fit(small[1]))


def test_rounds_and_pooling(small, large_batches):
    sizes = [len(read_site(site).parts(0)[0].time) for site in small[:2]]
    toured = train_twin(small[:2], resamples=0, rounds=2, epochs=1)
    pooled = train_twin(small[:2], resamples=0, pooled=True, fragments=3, epochs=1)
    for run, expected in [(toured, sizes * 2), (pooled, [sum(sizes)])]:
        rounded = [size // 5 * 5 for size in expected]
        assert [v["samples"] for v in run.file.details["visits"]] == rounded
        assert list(run.metrics["sites"]) == ["north", "south"]
    assert toured.metrics["history"][-1]["after"] == "south, round 2"


AWKWARD = {
    "tiny": lambda table: first_stays(table, 4),
    "tiny and septic": lambda table: first_stays(
        table.filter(pl.col("label").max().over("id") == 1), 6
    ),
    "nine stays": lambda table: first_stays(table.filter(pl.col("id") > table["id"][900]), 9),
    "no events": lambda table: table.with_columns(label=0),
    "few variables": lambda table: table.select("id", "time", "label", "HR", "Age"),
    "single steps": lambda table: table.filter(time=1),
}


@pytest.fixture(scope="module")
def west(tmp_path_factory):
    return records(secondsite.simulate(tmp_path_factory.mktemp("w"), stays=300, seed=1).sites[1])


@pytest.mark.parametrize("kind", AWKWARD)
@pytest.mark.slow
def test_an_awkward_last_site_does_not_wreck_the_model(kind, west, trained, hospitals, tmp_path):
    site = write(tmp_path / "west.csv", AWKWARD[kind](west))
    run = train_twin(site, from_model=trained.folder, resamples=0)
    before, after = trained.predictions.filter(site="east"), run.learner.predict_risks(hospitals[2])
    assert roc_auc_score(after["label"], after["risk"]) > auroc(trained) - 0.03
    assert 0.6 < after["risk"].mean() / before["risk"].mean() < 1.6


@pytest.mark.parametrize("kind", ["tiny and septic", "no events", "few variables"])
@pytest.mark.slow
@pytest.mark.usefixtures("few_paths")
def test_nor_does_an_awkward_first_site(kind, hospitals, tmp_path):
    north, south, east = hospitals
    site = write(tmp_path / "west.csv", AWKWARD[kind](first_stays(records(north), 100)))
    found = Twin(epochs=4).fit([site, south]).predict_risks(east)
    assert np.isfinite(found["risk"].to_numpy()).all()
    assert roc_auc_score(found["label"], found["risk"]) > 0.85


def test_with_no_event_anywhere_measures_are_null_with_a_reason(small, tmp_path):
    site = write(tmp_path / "well.csv", pl.read_csv(small[1]).with_columns(label=0))
    run = train_twin(site, epochs=1, resamples=20)
    measure = run.metrics["sites"]["well"]["auroc"]
    assert (measure["value"], measure["reason"]) == (None, "no row has the event")
    assert any("placeholder" in notice for notice in run.metrics["notices"])


def test_a_site_that_the_incoming_model_learned_from_is_not_external(trained, hospitals, tmp_path):
    with pytest.raises(InputError, match="not external"):
        train_twin(hospitals[2], tmp_path / "run", from_model=trained.model, external=hospitals[0])


@pytest.mark.usefixtures("rough_fisher", "few_paths")
def test_real_sepsis_is_learned_from_a_part_of_hospital_a(real_data, tmp_path):
    stays = read_site(real_data / "physionet2019" / "A.zip").data
    stays = stays.select(np.arange(len(stays)) % 7 == 0)
    table = pl.DataFrame(stays.values, stays.variables).with_columns(
        id=stays.ids.gather(stays.stay_of_row), time=stays.time, label=stays.labels
    )
    table.write_parquet(tmp_path / "A.parquet")
    run = train_twin(tmp_path / "A.parquet", fragments=2, epochs=4, resamples=0)
    measures = {key: entry["value"] for key, entry in run.metrics["sites"]["A"].items()}
    assert measures["auroc"] > 0.72
    assert measures["next_rmse_MAP"] < measures["carried_rmse_MAP"]
    assert [e["column"] for e in run.metrics["dictionary"] if "empty" in e["reason"]] == ["EtCO2"]


def challenge_utility(label, hour, alarm):
    """One stay's utility, as the PhysioNet 2019 challenge defines it (Reyna et al., 2020)."""
    if not label.any():
        return -0.05 * alarm.sum()
    since_onset = hour - (hour[label == 1][0] + 6)
    caught = np.interp(since_onset, [-12.3, -6, 3], [-0.05, 1, 0])
    missed = np.interp(since_onset, [-6, 3], [0, -2])
    return np.where(alarm, caught, missed)[since_onset <= 3].sum()


def test_the_threshold_has_the_best_utility_for_the_last_fragments_weights(hospitals):
    twin = Twin(fragments=2, epochs=2).fit(hospitals[0])
    tune = read_site(hospitals[0]).parts(0)[1].ids.implode()
    rows = twin.predict_risks(hospitals[0]).filter(pl.col("id").is_in(tune))
    stays = [stay["label", "time", "risk"].to_numpy().T for stay in rows.partition_by("id")]

    def utility(threshold):
        return sum(challenge_utility(label, hour, risk >= threshold) for label, hour, risk in stays)

    each = [utility(risk) for risk in rows["risk"].unique()]
    # Only thresholds with five patients between each two are tried.
    assert utility(twin.model_.card.threshold) == pytest.approx(max(each), rel=0.01)
    assert max(each) > max(utility(0), utility(1)) + 1
