"""A regression over masked sums: what it fits, and what the coordinator can read on the way."""

import json
from dataclasses import replace

import lost
import numpy as np
import polars as pl
import pytest
from builders import cohort, write
from consortium import Consortium
from hypothesis import given
from hypothesis import strategies as st
from pydantic import TypeAdapter

import secondsite
from secondsite import InputError
from secondsite.federation import masks
from secondsite.federation.node import PARTNERS, SENT
from secondsite.federation.protocol import Payload
from secondsite.metrics.sums import SortedKeys, histogram
from secondsite.sites.records.levels import Name
from secondsite.storage.model_file import read_model_file

pytestmark = pytest.mark.usefixtures("undrawn")
FIRST = pl.int_range(pl.len()) == 0


def hospitals(folder, frames, **settings):
    sites = {}
    for name, rows in frames.items():
        write(folder / name / "rows.csv", rows)
        text = f'data = "rows.csv"\n{settings.get(name, "")}'
        sites[name] = write(folder / name / "site.toml", text).parent
    return sites


def frames(*sizes):
    return {f"h{at}": cohort(size, seed=at).drop("site") for at, size in enumerate(sizes)}


def assert_equals_pooled(consortium, sites):
    pooled = secondsite.train_regression(sites, pooled=True, resamples=0)
    rows = cohort(300, seed=99).drop("site")
    ours, theirs = (secondsite.predict(m, rows).predictions for m in (consortium.out, pooled))
    np.testing.assert_allclose(ours["risk"], theirs["risk"], atol=1e-7)
    assert ours.drop("risk").equals(theirs.drop("risk"))  # with the same alarms, or with none
    return pooled


@given(st.integers(1, 40), st.integers(0, 99))
def test_masks_cancel_in_the_total(count, seed):
    rng = np.random.default_rng(seed)
    sums = rng.normal(size=(count, 5)) * [1e-9, 1, 1e9, 0, 1e-30]
    sites = [masks.Masks() for _ in sums[:: 1 if seed < 10 else 8]]
    for site in sites:
        site.agree([other.public_key for other in sites])
    parts = [site.masked(row, b"asked") for site, row in zip(sites, sums, strict=False)]
    expected = sums[: len(sites)].sum(0)
    np.testing.assert_allclose(masks.total_of(parts), expected, rtol=1e-12, atol=1e-17)
    if len(sites) > 1:
        assert (np.abs(masks.unmasked(parts[1:])) > 1e12).all()


def test_masks_cancel_only_for_one_question_which_is_answered_once():
    sites = [masks.Masks() for _ in range(3)]
    for site in sites:
        site.agree([other.public_key for other in sites])
    parts = [
        site.masked(np.ones(4), asked)
        for site, asked in zip(sites, [b"a", b"a", b"b"], strict=True)
    ]
    assert (np.abs(masks.unmasked(parts)) > 1e12).all()
    with pytest.raises(ValueError, match="came twice"):
        sites[0].masked(np.zeros(4), b"a")


@pytest.mark.parametrize("sums", [(3e15, 0, 0), (3e15, -4e15, 0), (3e15, -1e15, -1e15)])
def test_a_sum_that_is_cut_off_is_an_error_even_if_the_total_is_small(sums):
    sites = [masks.Masks() for _ in sums]
    for site in sites:
        site.agree([other.public_key for other in sites])

    def total(scale, asked):
        pairs = zip(sites, sums, strict=True)
        return masks.total_of(site.masked(np.array([x * scale]), asked) for site, x in pairs)

    assert total(0.5, b"within") == sum(sums) / 2
    with pytest.raises(InputError, match="masked sums cannot carry") as error:
        total(1, b"beyond")
    assert isinstance(error.value, OverflowError)  # from which Newton's method steps back


@given(st.integers(0, 400), st.integers(1, 6), st.integers(0, 99))
def test_every_bin_of_a_histogram_has_five_patients(rows, repeats, seed):
    rng = np.random.default_rng(seed)
    keys = np.sort(rng.lognormal(5, 1, rows).astype(int).clip(max=4095))
    patient = rng.integers(1 + rows // repeats, size=rows)
    found = histogram(lambda *at: SortedKeys(keys, patient).count(*at, 5), 1, 12, 5, 1 / 16)
    if len(set(patient)) < 5:
        assert not len(found.middles)
        return
    assert found.rows.sum() == rows
    for part in np.split(patient, np.searchsorted(keys, found.cuts)):
        assert len(set(part)) >= 5
    for middle, part in zip(
        found.middles, np.split(keys, found.rows.cumsum().astype(int)), strict=False
    ):
        assert part.min() <= middle <= part.max()


@pytest.mark.parametrize("sizes", [(25, 25, 25), (25, 400, 300, 2)])
def test_small_hospitals_take_part_and_the_fit_is_the_pooled_one(sizes, tmp_path):
    data = frames(*sizes)
    if len(sizes) > 3:  # one of them has nothing to train on
        data["h3"] = data["h3"].with_columns(split=pl.lit("test"))
    consortium = Consortium(sites := hospitals(tmp_path, data), tmp_path)
    report = consortium.run()
    ours, local = (
        run.metrics["development"] for run in (report, assert_equals_pooled(consortium, sites))
    )
    assert ours["sites"] == local["sites"]
    assert abs(ours["events"][0] - local["events"][0]) < 11  # either may be rounded up


def test_hospitals_agree_on_spellings_and_on_categories_that_are_rare_at_each(tmp_path):
    rare = pl.when(pl.int_range(pl.len()) < 4).then(pl.lit("größer")).otherwise("stage")
    grade = (pl.int_range(pl.len()) % 3).cast(str)
    data = {
        name: rows.with_columns(stage=rare, grade=grade.replace({"0": "low", "2": "high"}))
        for name, rows in frames(200, 150, 100, 100).items()
    }
    data["h3"] = data["h3"].rename({"age": "AGE"}).with_columns(grade=pl.lit(1))
    consortium = Consortium(sites := hospitals(tmp_path, data), tmp_path)
    consortium.run()
    assert_equals_pooled(consortium, sites)
    inputs = read_model_file(consortium.out / "model.safetensors").details["inputs"]
    names = {TypeAdapter(Name).validate_python(one["feature"]["variable"]) for one in inputs}
    assert {"age", "grade=1", "grade=low"} <= names
    assert "grade" not in names
    assert any(name.startswith("stage=grö") for name in names)


def test_neither_a_message_nor_a_total_holds_what_one_patient_has(tmp_path):
    data = frames(25, 200, 200)
    data["h0"] = data["h0"].with_columns(
        test=pl.when(FIRST).then(7351.25),
        age=pl.when(FIRST).then(83.25).otherwise("age"),
        pressure=pl.when(~FIRST).then("pressure"),
        stage=pl.when(FIRST).then(pl.lit("qzxjvkwy")).otherwise("stage"),
        split=pl.lit("train"),
    )
    consortium = Consortium(hospitals(tmp_path, data), tmp_path)
    consortium.run()
    said = b"".join(p.text.encode() + p.model for _, *both in consortium.said for p in both)
    assert not [marker for marker in (b"qzxjvkwy", b"7351.2", b"83.25") if marker in said]

    rounds = [entry for entry in consortium.said if json.loads(entry[1].text)["step"] == "sum"]
    for at in range(0, len(rounds), 3):
        parts = [reply.model for _, _, reply in rounds[at : at + 3]]
        total = masks.total_of(parts)
        assert not np.isin(total, [7351.25, 83.25]).any()
        assert (np.abs(total) < 1e9).all()
        for some in (parts[:1], parts[1:]):
            assert not len(total) or np.median(np.abs(masks.unmasked(some))) > 1e12
        if json.loads(rounds[at][1].text)["method"] == "SiteSums.adopt":
            design = json.loads(rounds[at][1].model)[2]["design"]
            flagged = [i["feature"]["variable"] for i in design["inputs"] if i["flags_missing"]]
        if json.loads(rounds[at][1].text)["method"] in ("SiteSums.products", "SiteSums.term"):
            assert flagged == ["marker"]
    record = (tmp_path / "nodes" / "h0" / SENT).read_text().splitlines()
    assert sum("masked_sums" in line for line in record) == len(rounds) // 3


def test_the_calibration_s_bands_each_hold_five_patients(tmp_path):
    consortium = Consortium(hospitals(tmp_path, frames(400, 400, 400)), tmp_path)
    consortium.run()
    parts = [r.model for _, asked, r in consortium.said if "Bands.between" in asked.text]
    others, events, _ = masks.total_of(parts).reshape(3, -1)
    assert len(events) > 8
    assert (others + events).min() >= 5


def test_a_dropout_costs_a_restart_and_the_rest_never_give_the_same_sums(tmp_path):
    consortium = Consortium(sites := hospitals(tmp_path, frames(100, 100, 100, 25)), tmp_path)
    node, asked = consortium.nodes["h3"], []

    class Restarting:
        def answer(self, payload):
            asked.append(payload)
            return (replace(node) if "SiteSums.term" in payload.text else node).answer(payload)

    consortium.nodes["h3"] = Restarting()
    with pytest.raises(InputError, match="h3 has started again"):
        consortium.run()
    assert consortium.methods("h0").count("SiteSums.term") == 1

    consortium.nodes["h3"], before = node, len(consortium.methods("h0"))
    with pytest.raises(InputError, match="h0 has added its sums to those of other hospitals"):
        consortium.run(names=["h0", "h1", "h2"], out=tmp_path / "without")
    assert consortium.methods("h0")[before:].count("SiteSums.products") == 1
    assert not consortium.said[-3][2].model
    with pytest.raises(InputError, match="h0 has added its sums to those of other hospitals"):
        consortium.run(names=["h0"], out=tmp_path / "alone")

    consortium.run()
    assert_equals_pooled(consortium, sites)
    for name in sites:
        (tmp_path / "nodes" / name / PARTNERS).unlink()
    assert consortium.run(names=["h0", "h1", "h2"], out=tmp_path / "agreed").metrics["coefficients"]


def test_a_hospital_with_one_more_patient_does_not_send_its_sums_again(tmp_path):
    consortium = Consortium(sites := hospitals(tmp_path, frames(100, 100, 25)), tmp_path)
    with pytest.raises(InputError, match="h2 is too small"):
        consortium.run(names=["h1", "h2"], out=tmp_path / "two")
    consortium.run()
    with (sites["h0"] / "rows.csv").open("a") as rows:
        rows.write("83,183,0.2,i,1,1\n")
    with pytest.raises(InputError, match="h0 has other data than in its last sums"):
        consortium.run()


def test_one_hospital_s_higher_limit_holds_for_all_and_cannot_be_lowered(tmp_path):
    data = frames(200, 200, 200)
    data["h1"] = data["h1"].with_columns(
        stage=pl.when(pl.int_range(pl.len()) < 9).then(pl.lit("qzxjvkwy")).otherwise("stage")
    )
    consortium = Consortium(hospitals(tmp_path, data, h1="min_patients = 10"), tmp_path)
    consortium.run()
    assert b"qzxjvkwy" not in (consortium.out / "model.safetensors").read_bytes()
    (_, begin, _), (_, agree, _) = [entry for entry in consortium.said if entry[0] == "h1"][:2]
    consortium.nodes["h1"].answer(begin)
    lower = Payload(agree.text.replace('"min_patients": 10', '"min_patients": 5'))
    assert json.loads(consortium.nodes["h1"].answer(lower).text)["failure"] == "limits"


def test_hospitals_that_are_too_small_together_sum_no_value(tmp_path):
    noise = {f"x{at}": np.random.default_rng(at).normal(size=9) for at in range(9)}
    wide = {name: rows.with_columns(**noise) for name, rows in frames(9, 9, 9).items()}
    consortium = Consortium(hospitals(tmp_path, wide), tmp_path)
    with pytest.raises(InputError, match="The hospitals together have"):
        consortium.run()
    assert "SiteSums.products" not in consortium.methods("h0")


def test_hospitals_are_added_to_a_model_as_on_one_machine(tmp_path):
    sites = hospitals(tmp_path, frames(500, 500, 500))
    first = secondsite.train_regression(sites["h0"], tmp_path / "first", resamples=0)
    consortium = Consortium(sites, tmp_path)
    report = consortium.run(from_model=first.model)
    local = secondsite.train_regression(sites, from_model=first.model, resamples=0)
    for ours, theirs in zip(*(r.metrics["coefficients"] for r in (report, local)), strict=True):
        assert ours == pytest.approx(theirs, abs=1e-7)
    assert report.metrics["development"] == local.metrics["development"]


def test_a_hospital_whose_two_patients_do_not_reach_the_horizon_takes_part(tmp_path):
    data = {f"h{n}": lost.patients(n, n)[0].drop("site") for n in (400, 25, 2)}
    data["h2"] = data["h2"].with_columns(follow_up=pl.col("follow_up").clip(0, 100))
    settings = dict.fromkeys(data, 'time_unit = "days"\nhorizon = 365')
    consortium = Consortium(sites := hospitals(tmp_path, data, **settings), tmp_path)
    ours = consortium.run().metrics["coefficients"]
    pooled = secondsite.train_regression(sites, pooled=True, resamples=0)
    theirs = pooled.metrics["coefficients"]
    np.testing.assert_allclose(*([c["value"] for c in each] for each in (ours, theirs)), atol=1e-7)


def test_a_tiny_hospital_lists_no_subgroups_and_a_total_names_what_it_adds_up(tmp_path):
    consortium = Consortium(hospitals(tmp_path, frames(300, 300, 9, 3)), tmp_path)
    report = consortium.run(by=("age",))
    assert report.metrics["subgroups"]["h0"]["age"]
    assert not any(report.metrics["subgroups"]["h2"].values())
    assert "2 sites together" in " ".join(report.summary)


def test_a_resumed_run_keeps_the_notices_of_its_fit(tmp_path):
    data = frames(100, 100, 100)
    data["h0"] = data["h0"].with_columns(pressure=pl.when(~FIRST).then("pressure"))
    consortium = Consortium(hospitals(tmp_path, data), tmp_path)
    node = consortium.nodes["h1"]

    class Failing:
        def answer(self, payload):
            return Payload("") if '"test"' in payload.text else node.answer(payload)

    consortium.nodes["h1"] = Failing()
    with pytest.raises(InputError, match="h1 returned a damaged reply"):
        consortium.run()
    consortium.nodes["h1"], before = node, consortium.methods("h0")
    assert any("pressure missing" in said for said in consortium.run().metrics["notices"])
    assert consortium.methods("h0") == before
