"""Plant values in simulated cohorts, and try to read them back from the files of models."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from builders import cohort, read_site
from pictures import read_photos
from pydantic import TypeAdapter

import secondsite
from secondsite import InputError, describe_site, train_trees, train_twin
from secondsite.learners.registry import load
from secondsite.learners.tabular.summaries import feature_rows
from secondsite.sites.records.levels import Name
from secondsite.storage.model_file import read_model_file

pytestmark = pytest.mark.usefixtures("undrawn", "rough_fisher", "large_batches", "few_paths")
RELEASE = Path(__file__).parents[1] / "release"
OLD_SITE = RELEASE / "version1/site.toml"
PATIENTS, TRAINING = 300, 241
ROW = pl.int_range(pl.len())
TABLE_KINDS = {"trees": (train_trees, {}), "twin": (train_twin, {"epochs": 1})}


def split(frame, training=TRAINING):
    """The first rows train, and the others tune."""
    return frame.with_columns(
        split=pl.when(training > ROW).then(pl.lit("train")).otherwise(pl.lit("tune"))
    )


def planted():
    rng = np.random.default_rng(0)
    return split(cohort(PATIENTS).drop("site")).with_columns(
        creatinine=np.r_[987.65, rng.lognormal(size=PATIENTS - 1)],
        weight=pl.when(ROW != 1).then(pl.Series(rng.normal(80, 9, PATIENTS))),
        biopsy=pl.when(ROW < 3).then(4321.25 + ROW),
        transplant=(ROW == 2).cast(int),
        bolus=pl.when(ROW == 3).then(765.25).otherwise(0),
        stage=pl.when(ROW < 4).then(pl.lit("fabry")).otherwise("stage"),
    )


def train(kind, sites, out, **options):
    function, usual = TABLE_KINDS[kind]
    return function(sites, out, resamples=0, **usual | options)


def name_in(variable):
    return TypeAdapter(Name).validate_python(variable["name"])


def variables_in(model):
    details = read_model_file(model).details
    stored = details["members"][0]["variables"] if "members" in details else details["variables"]
    return {name_in(variable): variable for variable in stored}


@pytest.fixture(scope="module", params=TABLE_KINDS)
def run(request, tmp_path_factory):
    return train(request.param, planted(), tmp_path_factory.mktemp(request.param))


def test_what_few_patients_have_is_left_out_with_a_notice(run):
    details = read_model_file(run.model).details
    assert "fabry" not in json.dumps(details)
    del details["card"]["dictionary"]  # which lists the columns of the header
    assert not [name for name in ("biopsy", "transplant", "bolus") if name in json.dumps(details)]
    notices = " ".join(run.metrics["notices"])
    assert "4 variable(s) or categories are in under 5 training patients" in notices
    assert "fabry" not in notices


def test_a_range_and_a_centre_are_no_patients_values(run):
    stored, values = variables_in(run.model)["creatinine"], planted()["creatinine"][:TRAINING]
    assert (values >= stored["high"]).sum() >= 5
    assert (values <= stored["low"]).sum() >= 5
    assert stored["centre"] == pytest.approx(values.median(), rel=0.1)
    for key in ("low", "centre", "high"):
        assert (values - stored[key]).abs().min() > 1e-6


def test_counts_do_not_tell_that_one_patient_lacks_a_value(run):
    stored = variables_in(run.model)
    for key in ("stays", "frequency"):
        assert stored["weight"][key] == stored["age"][key]
        assert stored["marker"][key] < stored["age"][key]


def test_a_hospital_can_raise_the_limit(tmp_path):
    rows = planted().with_columns(dialysis=(ROW < 12).cast(int))
    site = describe_site(rows, min_patients=20)
    stored = variables_in(train_trees(site, tmp_path / "run", resamples=0).model)
    assert "dialysis" not in stored
    assert (rows["creatinine"][:TRAINING] >= stored["creatinine"]["high"]).sum() >= 20
    with pytest.raises(InputError, match="No site has 200 training patients with the event"):
        train_trees(describe_site(rows, min_patients=200), tmp_path / "no", resamples=0)


@pytest.fixture(scope="module")
def repeated(tmp_path_factory):
    """Trees of a cohort in which the patient with the highest marker has 30 rows, all deaths."""
    rows = (
        cohort(150).drop("site").with_columns(marker=np.random.default_rng(0).lognormal(size=150))
    )
    one = ROW < 30
    rows = rows.with_columns(
        patient=pl.when(one).then(0).otherwise(ROW),
        marker=pl.when(one).then(500.0).otherwise("marker"),
        label=pl.when(one).then(1).otherwise("label"),
    )
    rows = split(rows, 130)
    model = load(train_trees(rows, tmp_path_factory.mktemp("trees"), resamples=0).model, "cpu")
    stays = read_site(rows).parts(0)[0]
    return model, feature_rows(stays, model.features), stays.patients.to_numpy()


def test_every_leaf_has_five_patients_and_no_share_counts_them(repeated):
    model, rows, patients = repeated
    forest, sizes, exact = model.forest, [], []

    def descend(node, reaching):
        if forest.feature[node] < 0:
            sizes.append(len(set(patients[reaching])))
            return
        values = rows[:, forest.feature[node]]
        left = np.where(
            np.isnan(values), forest.missing_left[node], values <= forest.threshold[node]
        )
        exact.append(abs(forest.share[node] - left[reaching].mean()) < 1e-6)
        descend(node + 1, reaching & left)
        descend(node + forest.right[node], reaching & ~left)

    for root in forest.starts[:-1]:
        descend(root, np.ones(len(rows), bool))
    assert min(sizes) >= 5
    assert np.mean(exact) < 0.3


def test_a_threshold_does_not_give_one_patients_value_from_the_next(repeated):
    model, rows, _ = repeated
    column = [feature.variable for feature in model.features].index("marker")
    values = np.unique(rows[:, column])
    thresholds = model.forest.threshold[model.forest.feature == column]
    assert len(thresholds)
    for known in (values, (values[1:] + values[:-1]) / 2):
        assert np.abs(thresholds[:, None] - known).min() > 1e-6


def test_a_twin_is_the_same_with_or_without_a_site_of_four_patients(tmp_path):
    tiny, large = split(cohort(4, seed=1).drop("site")), planted()
    alone = train("twin", {"large": large}, tmp_path / "alone")
    sites = {"first": tiny, "large": large, "last": tiny.with_columns(pl.col("age") + 1)}
    run = train("twin", sites, tmp_path / "all")
    np.testing.assert_equal(*(read_model_file(r.model).tensors for r in (run, alone)))
    assert any("under 5 training" in said and "last" in said for said in run.metrics["notices"])
    with pytest.raises(InputError, match="No site or fragment has 5 training patients"):
        train("twin", tiny, tmp_path / "none")


def test_a_later_site_leaves_no_trace_of_an_input_that_one_patient_has(tmp_path):
    first = train("twin", planted(), tmp_path / "first").model
    usual = split(cohort(60, seed=2).drop("site"), 50).with_columns(smoker=0, creatinine=None)
    marked = usual.with_columns(smoker=(ROW == 0).cast(int), creatinine=pl.when(ROW == 1).then(2.5))
    files = [
        read_model_file(train("twin", rows, tmp_path / name, from_model=first).model)
        for name, rows in {"usual": usual, "marked": marked}.items()
    ]
    np.testing.assert_equal(files[0].tensors, files[1].tensors)
    assert files[0].details["variables"] == files[1].details["variables"]


def test_a_twin_of_visits_holds_no_patients_span_gap_or_change(tmp_path):
    rng, patient = np.random.default_rng(0), np.arange(41).repeat(2)
    years = np.where(np.arange(82) % 2, rng.uniform(0.5, 1.5, 82), 0)
    years[1] = 19.5
    rows = pl.DataFrame({"id": patient, "time": years, "pressure": rng.normal(20, 3, 82)})
    rows = rows.with_columns(
        label=pl.col("id") % 2,
        height=150.0 + pl.col("id") + 3.25 * (ROW == 1),
        split=pl.lit("train"),
    )
    site = describe_site(rows, step="visit", time_unit="years")
    model = train("twin", site, tmp_path).model
    settings, stays = read_model_file(model).details["settings"], read_site(site).parts(0)[0]
    gaps = stays.gaps[~np.isnan(stays.gaps)]
    assert gaps.max() > settings["longest_record"] > np.sort(gaps)[-5]
    assert settings["usual_gap"] != pytest.approx(np.median(gaps), rel=1e-5)
    assert variables_in(model)["height"]["tick"] == 0
    assert not variables_in(model)["height"]["dynamic"]


def photographs(clinic, change):
    table = pl.read_csv(clinic / "labels.csv").with_columns(split=pl.lit("train"))
    return describe_site(change(table), images=clinic / "images", name=clinic.name)


def train_images(sites, out, **options):
    return secondsite.train_images(sites, out, size=96, resamples=0, **options)


@pytest.mark.usefixtures("tiny_default")
def test_an_image_model_learns_nothing_from_few_patients_however_many_their_pictures(
    clinics, tmp_path
):
    ill = pl.col("label") == 1
    few = photographs(
        clinics[1],
        lambda t: t.with_columns(patient=pl.when(ill).then(pl.lit("x")).otherwise("patient")),
    )
    first = train_images(clinics[0], tmp_path / "first").model
    run = train_images(few, tmp_path / "onward", from_model=first)
    np.testing.assert_equal(*(read_model_file(model).tensors for model in (run.model, first)))
    assert "south has under 5 training patients" in " ".join(run.metrics["notices"])
    with pytest.raises(InputError, match="No site or fragment has 5 training patients"):
        train_images(few, tmp_path / "none")


@pytest.mark.usefixtures("tiny_default")
def test_a_head_does_not_hold_the_features_of_the_one_patient_with_a_label(clinics, tmp_path):
    heads = []
    for at in (0, 2):
        rare = (at == ROW).cast(int)
        table = pl.read_csv(clinics[0] / "labels.csv").with_columns(
            rare=rare, split=pl.lit("train")
        )
        site = describe_site(
            table, images=clinics[0] / "images", columns={"label": ["label", "rare"]}
        )
        assert read_photos(site).parts(0)[0].labels[:, 1].sum() == 1
        run = train_images(site, tmp_path / str(at))
        heads.append(read_model_file(run.model).tensors["weights.head.weight"])
    np.testing.assert_array_equal(*heads)


@pytest.mark.parametrize(
    ("tune", "events", "message"), [(4, 30, "in the tune part"), (40, 1, "have an outcome")]
)
def test_a_bare_head_is_not_pruned_on_few_patients(tune, events, message, tmp_path):
    rng, rows = np.random.default_rng(0), np.arange(140)
    parts = np.where(rows < 80, "train", np.where(rows < 80 + tune, "tune", "test"))
    labels = np.where(rows < 80, rows < events, rows % 2).astype(int)
    arrays = {"features": rng.normal(size=(140, 6)), "weight": rng.normal(size=(1, 6))}
    np.savez(path := tmp_path / "head.npz", labels=labels, split=parts, **arrays)
    with pytest.raises(InputError, match=message):
        secondsite.prune(path, out=tmp_path / "run", method="l1", resamples=0)


@pytest.mark.parametrize("kind", TABLE_KINDS)
def test_what_is_written_from_an_old_file_has_no_rare_variable_and_no_extreme(kind, tmp_path):
    folder = RELEASE / "version1-tables"
    old, site = read_model_file(folder / f"cohort-{kind}.safetensors"), folder / "cohort.toml"
    stored = old.details["members"][0] if kind == "trees" else old.details
    by_name = {name_in(variable): variable for variable in stored["variables"]}
    by_name["age"]["high"], by_name["marker"]["stays"] = 118.0, 3
    (path := tmp_path / "old.safetensors").write_bytes(old.to_bytes())
    run = secondsite.recalibrate(path, site, tmp_path / "run", resamples=0)
    written = variables_in(run.model)
    assert "marker" not in written
    assert written["age"]["high"] < 100
    assert "format version 1" in " ".join(run.metrics["notices"])


@pytest.mark.parametrize("model", ["version1/twin", "version1-tables/trees"])
def test_an_old_model_keeps_its_risks_but_for_the_variables_that_it_loses(model):
    file, stays = read_model_file(RELEASE / f"{model}.safetensors"), read_site(OLD_SITE).data
    kind, lost = type(load(RELEASE / f"{model}.safetensors", "cpu")), ["Lactate", "fluids"]
    for holder in file.details.get("members", [file.details]):
        for variable in holder["variables"]:
            variable["stays"] = 4 if name_in(variable) in lost else variable["stays"]
    old = kind.from_file(file, "cpu")
    written = kind.from_file(file, "cpu").shareable().to_file()
    assert not [name for name in lost if name in json.dumps(written.details)]
    assert set(lost) <= set(stays.variables)
    values = np.where(np.isin(stays.variables, lost), np.nan, stays.values)
    before = old.logits(replace(stays, values=values))
    assert np.abs(kind.from_file(written, "cpu").logits(stays) - before).mean() < 0.03
