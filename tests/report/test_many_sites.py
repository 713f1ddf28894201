"""Reports on several sites: the answer for a new one, and what a manuscript needs."""

import csv
import re

import numpy as np
import polars as pl
import pytest
from builders import cohort, prediction_table, write
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from secondsite import InputError, describe_site, train_regression, train_trees, validate
from secondsite.sites.records import shards


def hospitals(count, patients, tau=0.0, seed=0):
    rng = np.random.default_rng(seed)
    site, z = np.repeat(np.arange(count), patients), rng.normal(-1, 1.3, count * patients)
    label = rng.random(len(z)) < expit(z + rng.normal(0, tau, count)[site])
    return pl.DataFrame({"site": [f"h{at}" for at in site], "label": label, "risk": expit(z)})


def table(run, name):
    text = (run.folder / "tables" / f"{name}.csv").read_text("utf-8-sig")
    header, *rows = csv.reader(text.splitlines())
    return {row[0]: dict(zip(header, row, strict=True)) for row in rows}


def flow(run):
    return [(step["what"], step["count"]) for step in run.metrics["flow"]]


def test_the_stroke_trials_own_score_agrees_with_metafor(real_data):
    rows = pl.read_csv(real_data / "cohorts/ist.csv.gz", encoding="utf8-lossy", infer_schema=False)
    died = pl.col("OCCODE").replace_strict({"1": 1, "2": 0, "3": 0, "4": 0}, default=None)
    rows = rows.select(site="COUNTRY", label=died, risk="EXPD6")
    run = validate(rows.filter(pl.col("label").sum().over("site") >= 10))
    published = {
        "auroc": ([0.7974, 0.7862, 0.8081], 0.004, 0.058, 0.15),
        "observed_expected": ([0.9694, 0.8523, 1.1026], 0.015, 0.288, 0.93),
        "slope": ([1.0523, 0.9807, 1.1239], 0.012, 0.079, 0.34),
    }
    for key, (ends, within, tau, i2) in published.items():
        found = run.metrics["across_sites"][key]
        assert [found[name] for name in ("value", "lower", "upper")] == pytest.approx(
            ends, abs=within
        )
        assert found["tau"] == pytest.approx(tau, abs=0.02)
        assert (found["i2"], found["sites"]) == (pytest.approx(i2, abs=0.03), 27)
    assert re.search(
        r"At a new site like these, expect .* 0\.5\d to 1\.[78]\d observed", run.summary[0]
    )


def test_the_spread_between_sites_is_found(tmp_path):
    rows = hospitals(30, 500, tau=0.5)
    run = validate(rows, tmp_path, resamples=200, threshold=0.3)
    assert run.metrics["across_sites"]["intercept"]["tau"] == pytest.approx(0.5, rel=0.25)
    assert run.metrics["across_sites"]["slope"]["tau"] < 0.08
    assert run.metrics["across_sites"]["net_benefit"]["sites"] == 30
    overall = run.metrics["overall"]["auroc"]["value"]
    assert overall == pytest.approx(roc_auc_score(rows["label"], rows["risk"]))
    assert "prediction intervals, from all 30 sites." in run.summary[0]
    assert "poorly known" not in " ".join(run.summary)


@pytest.mark.parametrize(
    ("count", "internal", "said"),
    [
        (2, (), "too few sites to say"),
        (3, "h0", "too few external sites to say"),
        (3, (), "With only 3 sites"),
    ],
)
@pytest.mark.usefixtures("undrawn")
def test_few_sites_give_a_warning_or_no_answer(count, internal, said):
    run = validate(hospitals(count, 400), internal=internal, resamples=100)
    assert said in " ".join(run.summary)
    assert (run.metrics["across_sites"]["auroc"]["value"] is None) == ("say" in said)


def test_a_tiny_site_gets_no_verdict_and_a_wild_slope_is_named(tmp_path):
    rows = hospitals(5, 600).with_columns(
        risk=pl.when(site="h2").then(0.28 + pl.col("risk") / 20).otherwise("risk")
    )
    tiny = pl.DataFrame({"site": "tiny", "label": [True, False, False], "risk": [0.001, 0.9, 0.9]})
    run = validate(pl.concat([rows, tiny]), tmp_path, resamples=200, min_cell_count=1)
    text = " ".join(run.summary)
    assert "clearly too moderate at h2" in text
    assert "tiny" not in text
    assert run.metrics["across_sites"]["auroc"]["sites"] == 5


def test_many_small_sites_do_not_make_a_calibrated_model_look_wrong():
    run = validate(hospitals(200, 24), resamples=100)
    found = run.metrics["across_sites"]["observed_expected"]
    assert (found["value"], found["sites"]) == (pytest.approx(1, abs=0.04), 200)
    assert "too low" not in " ".join(run.summary)


@pytest.mark.usefixtures("undrawn")
def test_a_large_site_with_almost_no_event_is_named():
    rows = hospitals(4, 400).with_columns(label=pl.col("label") & (pl.col("site") != "h1"))
    assert "clearly too high at h1 (0.00)" in " ".join(validate(rows, resamples=50).summary)
    assert "too high at h1" in " ".join(validate(rows.filter(site="h1"), resamples=50).summary)


@pytest.mark.usefixtures("undrawn")
def test_reversed_labels_are_pointed_out():
    rows = hospitals(4, 400).with_columns(~pl.col("label"))
    assert "reversed (check which label" in " ".join(validate(rows, resamples=50).summary)


def test_several_labels_at_small_sites_get_a_verdict_on_the_whole():
    rows = hospitals(100, 15).select(
        "site", label_a="label", label_b="label", risk_a="risk", risk_b=pl.col("risk") / 3
    )
    assert "too low for b" in " ".join(validate(rows, resamples=50).summary)


def test_sites_that_never_alarm_count_in_the_net_benefit():
    rows = hospitals(6, 400).with_columns(
        pl.when(pl.col("site") < "h3").then("risk").otherwise(pl.col("risk") / 4)
    )
    run = validate(rows, threshold=0.3, resamples=100)
    found = run.metrics["across_sites"]["net_benefit"]
    assert found["sites"] == 6
    assert found["value"] == pytest.approx(run.metrics["overall"]["net_benefit"]["value"], rel=0.1)


@pytest.mark.usefixtures("undrawn")
def test_rows_without_ids_are_still_paired():
    rows = hospitals(1, 600).with_columns(
        other=pl.col("risk") * np.random.default_rng(1).uniform(0.8, 1, 600),
        label=pl.when(pl.int_range(600) % 30 > 0).then("label"),
    )
    bare, named = (
        validate(given, against_risk="other").metrics["comparisons"]["h0"]
        for given in (rows, rows.with_row_index("id"))
    )
    assert bare["difference"]["auroc"]["value"] == pytest.approx(
        named["difference"]["auroc"]["value"]
    )
    assert bare["difference"]["auroc"] == pytest.approx(named["difference"]["auroc"], abs=0.001)


def test_neither_the_files_nor_the_terminal_grow_with_the_sites(tmp_path, cli):
    files = []
    for count in (15, 150):
        rows = hospitals(count, 60, tau=0.5).with_columns(
            other=pl.col("risk") ** 2, sex=pl.int_range(pl.len()) % 2
        )
        path, out = write(tmp_path / f"{count}.csv", rows), tmp_path / str(count)
        options = "--against-risk", "other", "--by", "sex", "--resamples", 50
        code, printed, notices = cli("validate", path, "--out", out, *options)
        assert (code, "At a new site" in " ".join(printed.split())) == (0, True)
        assert len(printed.splitlines()) <= 45
        assert len(notices.splitlines()) <= 8
        files.append(sorted(file.name for file in out.rglob("*")))
        assert len((out / "tables/measures.csv").read_text().splitlines()) == count + 2
    assert files[0] == files[1]
    assert "This shows 40 of the 151 rows" in (out / "report.html").read_text()


def test_a_total_does_not_give_away_the_one_small_count(tmp_path, undrawn):
    few = pl.DataFrame(
        {"site": "few", "label": np.arange(50) < 4, "risk": np.linspace(0.1, 0.5, 50)}
    )
    run = validate(pl.concat([hospitals(3, 300), few]), tmp_path, resamples=0)
    counts = [row["With the event"] for row in table(run, "measures").values()]
    assert (counts.count("<11"), counts.count("withheld")) == (1, 1)


@pytest.mark.parametrize("large", [False, True])
def test_the_flow_accounts_for_every_patient(large, tmp_path, monkeypatch):
    if large:
        monkeypatch.setattr(shards, "LARGE_CELLS", 1000)
        monkeypatch.setattr(shards, "SHARD_CELLS", 5000)
    rows = cohort(1600, 4).with_row_index("id")
    rows = rows.with_columns(label=pl.when(pl.col("id") % 20 > 0).then("label"))
    path = write(tmp_path / "all.csv", rows)
    site = write(tmp_path / "site.toml", 'data = "all.csv"\nfilter = { age = { min = 50 } }')
    run = train_regression([f"{site}#h000", f"{site}#h001"], external=f"{site}#h002", resamples=0)
    old = pl.read_csv(path).filter(pl.col("age") >= 50)
    inside, outside = old.filter(pl.col("site") < "h002"), old.filter(site="h002")
    steps = flow(run)
    assert steps[:4] == [
        ("Found", 1600),
        ("Left out: the filter on age", 1600 - len(old)),
        ("Left out: at a site that was not named", len(old.filter(site="h003"))),
        ("Read", len(inside)),
    ]
    assert steps[4] == ("Left out: no outcome", inside["label"].null_count())
    assert ("Scored", inside["label"].count()) in steps
    assert (
        sum(n for what, n in steps if "no outcome" in what)
        == pl.concat([inside, outside])["label"].null_count()
    )
    assert steps[-1] == ("Scored", outside["label"].count())
    assert run.metrics["development"] == {
        "sites": 2,
        "patients": inside["label"].count(),
        "events": [inside["label"].sum()],
        "too_small": True,
    }


def test_table_one_is_by_outcome_and_role_with_missingness(tmp_path, undrawn):
    rows = cohort(900)
    inside, outside = rows.filter(pl.col("site") != "h002"), rows.filter(site="h002")
    run = train_trees(inside, tmp_path, external=outside, resamples=0)
    found, ill = table(run, "table_1"), rows.filter(label=1)
    assert found["Patients"]["External sites"] == str(len(outside))
    assert found["age"]["With the event"].startswith(f"{ill['age'].median():g} (")
    count = len(inside.filter(stage="iii"))
    assert found["stage: iii"]["Development sites"] == f"{count} ({100 * count / len(inside):.1f}%)"
    assert found["smoker: 1"]["All"].startswith(f"{rows['smoker'].sum()} (")
    assert found["marker: missing"]["All"] == f"{rows['marker'].null_count() / 9:.1f}%"

    items = table(run, "tripod_ai")
    assert len(items) == 52
    assert {re.sub(r"\D", "", item) for item in items} == set(map(str, range(1, 28)))
    assert {"3c", "6c", "8c", "21"} <= items.keys()
    assert "neither resampled nor reweighted" in items["13"]["In this report"]
    assert {re.sub(r"\D", "", item) for item in table(run, "tripod_cluster")} == set(
        map(str, range(1, 20))
    )


def test_table_one_takes_a_stays_first_value_and_hides_small_counts(tmp_path, undrawn):
    rows = prediction_table(400).with_columns(
        pulse=pl.when(pl.col("time") > 1).then(pl.col("time") * 10),
        ward=pl.when(pl.col("id") < "0005")
        .then(pl.lit("isolation"))
        .otherwise("ward " + pl.col("sex")),
    )
    site = describe_site(rows.drop("site", "risk", "patient"))
    found = table(train_regression(site, tmp_path, resamples=0), "table_1")
    assert found["pulse"]["All"] == "20 (20 to 20)"
    assert "ward: isolation" not in found
    shown = [found[f"ward: {level}"]["All"] for level in ("ward F", "ward M", "rarer categories")]
    assert (shown.count("<11"), shown.count("withheld")) == (1, 1)


@pytest.mark.usefixtures("undrawn")
def test_the_sample_size_follows_the_precision_wanted():
    rows = hospitals(1, 700)
    assert "too small to estimate" in validate(rows, resamples=0).summary[-1]
    wide = {"slope": 0.6, "observed_expected": 0.4}
    assert "too small" not in " ".join(validate(rows, precision=wide, resamples=0).summary)
    with pytest.raises(InputError, match="auroc or observed_expected or slope"):
        validate(rows, precision={"brier": 0.1})


def test_a_score_is_judged_on_discrimination_alone():
    rows = hospitals(3, 300).with_columns(points=(pl.col("risk") * 150).round()).drop("risk")
    coded = rows.with_columns(pl.when(pl.int_range(pl.len()) % 9 > 0).then("points").otherwise(-1))
    run = validate(coded, score="points", missing=-1, threshold=40, resamples=100)
    known, overall = coded.filter(pl.col("points") >= 0), run.metrics["overall"]
    assert overall["auroc"]["value"] == pytest.approx(
        roc_auc_score(known["label"], known["points"])
    )
    assert overall["sensitivity"]["value"] == pytest.approx(
        (known.filter("label")["points"] >= 40).mean()
    )
    for found in (overall["slope"], overall["net_benefit"], run.metrics["across_sites"]["slope"]):
        assert (found["value"], found["reason"]) == (None, "a score is not a risk")
    assert "gives no risks" in " ".join(run.summary)
    assert ("Left out: no score", 100) in flow(run)
    silent = validate(coded, score="points", resamples=0)
    assert any("`missing=-1`" in notice for notice in silent.metrics["notices"])


@pytest.mark.parametrize(("code", "written"), [("-1", "-1.0"), ("999", "999"), ("n.d.", "N.D.")])
@pytest.mark.usefixtures("undrawn")
def test_a_code_for_a_missing_risk_is_named_and_can_be_declared(code, written, tmp_path, cli):
    rows, gap = hospitals(1, 300), pl.int_range(pl.len()) % 6 == 0
    coded = rows.with_columns(
        risk=pl.when(gap).then(pl.lit(written)).otherwise(pl.col("risk").cast(str))
    )
    path = write(tmp_path / "coded.csv", coded)
    status, _, error = cli("validate", path, "--out", tmp_path / "refused")
    assert status == 2
    assert (f"add --missing {code}" if code != "n.d." else "not a number") in error
    clean = validate(rows.with_columns(risk=pl.when(~gap).then("risk")), resamples=0)
    found = validate(path, missing=code, resamples=0)
    assert found.metrics["sites"] == clean.metrics["sites"]
