import json
import subprocess
import sys
from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest
from builders import cohort, prediction_table, read_site, write
from sklearn.metrics import roc_auc_score

import secondsite
from secondsite import InputError

TABLE = prediction_table()


@pytest.fixture
def validate(tmp_path, undrawn):
    def run(source, **options):
        if isinstance(source, str):
            source = write(tmp_path / "p.csv", source)
        options = {"resamples": 60} | options
        return secondsite.validate(source, **options)

    return run


def value(report, measure, site="all"):
    return report.metrics["sites"][site][measure]["value"]


def as_r_writes(table):
    rows = (
        " ".join(f'"{c}"' if isinstance(c, str) else repr(c) for c in (str(n), *row))
        for n, row in enumerate(table.rows(), 1)
    )
    return "\n".join([" ".join(f'"{name}"' for name in table.columns), *rows]) + "\n"


def test_every_form_and_row_order_gives_the_same_numbers(validate, tmp_path):
    options = {"threshold": 0.2, "by": ["age", "sex"]}
    plain = validate(TABLE.write_csv(), **options).metrics
    north = TABLE.filter(site="north")
    assert plain["sites"]["north"]["auroc"]["value"] == pytest.approx(
        roc_auc_score(north["label"], north["risk"])
    )
    assert plain["counts"]["north"]["patients"] == north["patient"].n_unique()
    TABLE.write_parquet(tmp_path / "p.parquet")
    TABLE.write_excel(tmp_path / "p.xlsx")
    forms = [
        TABLE.write_csv(separator="\t"),
        TABLE.write_csv(separator=";", decimal_comma=True),
        as_r_writes(TABLE),
        tmp_path / "p.parquet",
        tmp_path / "p.xlsx",
        TABLE.sample(fraction=1, shuffle=True, seed=0),
        pd.DataFrame(TABLE.to_dict(as_series=False)).set_index(["id", "time"]),
    ]
    for form in forms:
        metrics = validate(form, **options).metrics
        for site, measures in plain["sites"].items():
            for key, entry in measures.items():
                assert metrics["sites"][site][key] == pytest.approx(entry)
            counts = [
                [(g["name"], g["patients"]) for g in m["subgroups"][site]["age"]]
                for m in (plain, metrics)
            ]
            assert counts[0] == counts[1]


def test_flags_name_the_columns_and_timestamps_count_from_each_stays_start(validate):
    start = datetime(2024, 3, 1)
    theirs = pl.DataFrame(
        {
            "hospital": TABLE["site"],
            "person": TABLE["patient"],
            "stay": TABLE["id"],
            "when": [
                str(start + timedelta(days=int(i), hours=t)) for i, t in TABLE["id", "time"].rows()
            ],
            "status": TABLE["label"].replace_strict({0: "well", 1: "septic"}),
            "p": [f"{100 * risk!r}%" for risk in TABLE["risk"]],
        }
    )
    columns = {
        "site": "hospital",
        "patient": "person",
        "id": "stay",
        "time": "when",
        "label": "status",
    }
    found = validate(theirs.write_csv(), **columns, risk="p", positive="septic", threshold=0.2)
    plain = validate(TABLE, threshold=0.2)
    for key in ("auroc", "brier", "utility", "lead_hours", "auroc_hour_alone"):
        assert found.metrics["sites"]["south"][key] == pytest.approx(
            plain.metrics["sites"]["south"][key]
        )


def test_words_need_a_positive_and_nothing_is_flipped(validate):
    text = "label,risk\nhealthy,.1\nhealthy,.2\nglaucoma,.8\nglaucoma,.9\n"
    with pytest.raises(InputError, match="`positive`"):
        validate(text)
    assert value(validate(text, positive="glaucoma", min_cell_count=1), "auroc") == 1
    assert value(validate(text, positive="healthy", min_cell_count=1), "auroc") == 0


@pytest.mark.parametrize(
    "text", ["label,risk\n0,.1\n1,.8\n", "label,risk_1,risk_0\n0,.1,.9\n1,.8,.2\n"]
)
def test_one_column_of_risks_or_one_for_each_of_two_classes(text, validate):
    assert value(validate(text, min_cell_count=1), "ece") == pytest.approx(0.15)


def test_classes_and_labels(validate):
    classes = validate(
        "label,risk_a,risk_b,risk_c\na,.7,.2,.1\nB,.1,.6,.3\nc,.2,.5,.3\nc,.1,.1,.8\n,.1,.1,.8\n",
        min_cell_count=1,
    )
    assert (value(classes, "accuracy"), value(classes, "auroc_c")) == (0.75, 0.875)
    assert classes.metrics["counts"]["all"]["missing_label"] == 1
    labels = validate(
        "label_x,label_y,risk_y,risk_x\n1,1,.2,.9\n0,0,.7,.8\n0,,.1,.1\n",
        threshold=0.5,
        min_cell_count=1,
    )
    assert [value(labels, key) for key in ("auroc_x", "auroc_y", "specificity_x")] == [1, 0, 0.5]


def test_a_second_model_is_a_column_here_or_in_a_file_with_no_sites(validate):
    both = TABLE.with_columns(other=pl.col("risk") * pl.col("time") / 30)
    each = [roc_auc_score(*both.filter(site="north")["label", c]) for c in ("risk", "other")]
    for against in (None, both["id", "time", "other"].reverse()):
        report = validate(both, against=against, against_risk="other")
        gap = report.metrics["comparisons"]["north"]["difference"]["auroc"]
        assert gap["value"] == pytest.approx(each[0] - each[1])
        assert "risk minus other" in " ".join(report.summary)
    with pytest.raises(InputError, match=r"Found: id, time, other\. .*`against_risk`"):
        validate(both, against=both["id", "time", "other"])
    for column, message in (("Risk", "first model's risks"), ("label", "holds the labels")):
        with pytest.raises(InputError, match=message):
            validate(both, against_risk=column)


@pytest.mark.parametrize(("event", "other"), [("0", "1"), ("Died", "Lived")])
def test_a_second_model_with_two_columns_and_no_labels_is_not_reversed(event, other, validate):
    table = TABLE.select(
        "id",
        "time",
        pl.col("label").replace_strict({1: event, 0: other}),
        pl.col("risk").alias(f"risk_{event}"),
        (1 - pl.col("risk")).alias(f"risk_{other}"),
    )
    report = validate(table, against=table.drop("label"), positive=event)
    assert report.metrics["comparisons"]["all"]["difference"]["auroc"]["value"] == 0


def test_a_notebook_shows_users_text_as_text(validate):
    shown = validate(TABLE.with_columns(site=pl.lit("<b>x")))._repr_html_()
    assert "&lt;b&gt;x" in shown
    assert "<b>" not in shown


def test_against_matches_rows_by_key(validate):
    other = TABLE.with_columns(risk=pl.col("risk") * pl.col("time") / 30)
    shuffled = other.select("site", "id", "time", "risk").sample(fraction=1, shuffle=True, seed=1)
    gap = validate(TABLE, against=shuffled).metrics["comparisons"]["north"]["difference"]["auroc"]
    each = [roc_auc_score(*t.filter(site="north")["label", "risk"]) for t in (TABLE, other)]
    assert gap["value"] == pytest.approx(each[0] - each[1])
    assert gap["lower"] < gap["value"] < gap["upper"]
    same = validate(TABLE, against=TABLE.reverse()).metrics["comparisons"]["south"]["difference"]
    assert [same[key][end] for key in ("auroc", "slope") for end in ("lower", "upper")] == [0] * 4


@pytest.mark.parametrize(
    ("first", "other", "message"),
    [
        (TABLE, TABLE[1:], "lacks 1 and adds 0, such as site north, id 0000, time 1"),
        (TABLE[1:], TABLE, "lacks 0 and adds 1"),
        (TABLE, TABLE.with_columns(label=1 - pl.col("label")), "another label"),
        (TABLE["label", "risk"], TABLE["label", "risk"], "never matched by position"),
        (TABLE["patient", "label", "risk"], TABLE["patient", "label", "risk"], "same key columns"),
    ],
)
def test_against_refuses_other_rows(first, other, message, validate):
    with pytest.raises(InputError, match=message):
        validate(first, against=other)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("label,risk\n0,12\n1,80\n", {}, "line 2.*percentages"),
        ("label,risk\n0,-2.2\n1,1.4\n", {}, "logits"),
        ("label,risk\n" + "0,.1\n" * 200 + "1,-999\n", {}, "line 202.*missing value"),
        ("label,risks\n0,.1\n", {}, "Did you mean 'risks'.*`risk`"),
        ("label,risk,age\n0,.1,5\n", {"by": "agee"}, "Did you mean 'age'"),
        ("label,risk\n0,\n,.2\n", {}, "no row with both"),
        ("id,label,risk\na,0,.1\nb,0,.1\na,1,.2\n", {}, "line 4 repeats.*id a"),
        ("id,time,label,risk\na,1,0,.1\na,1.0,1,.2\n", {}, "line 3 repeats"),
        ("id,time,label,risk\na,01/02/2024,0,.1\n", {}, "time is '01/02/2024'"),
        ("patient,label,risk\na,0,.1\n,1,.2\n", {}, "line 3: patient is empty"),
        ("patient,label,risk\na,0,.1\nNA,1,.2\n", {}, "line 3: patient is empty"),
        ("patient,id,time,label,risk\na,1,1,0,.1\nb,1,2,1,.2\n", {}, "line 3.*another patient"),
        ("label,risk_a,risk_b,risk_c\nd,.2,.3,.5\n", {}, "risks only for a, b, c"),
        ("label,risk_a,risk_b,risk_c\na,.9,.9,.5\n", {}, "add up to 2.3"),
        ("label,risk\n0,.1\n", {"threshold": 20}, "`threshold`"),
        ("label,risk\n0,.1\n", {"precision": {"slope": "wide"}}, "must be a number"),
        ("label,risk\n0,.1\n", {"internal": "north"}, "not a site"),
        ("site,label,risk\n" + "".join(f"{n},0,.1\n" for n in range(2001)), {}, "limit is 2000"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_bad_input_is_named_and_nothing_is_written(text, options, message, validate, tmp_path):
    with pytest.raises(InputError, match=message):
        validate(text, out=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_missing_labels_and_risks_are_counted(validate):
    report = validate("label,risk\n0,.1\n1,.8\nNA,.3\n1,\n1,NaN\n")
    assert any(
        "1 row(s) have a missing label and 2 a missing risk" in n for n in report.metrics["notices"]
    )


def test_a_runs_predictions_give_the_runs_own_evidence(trained, validate):
    again = validate(trained.folder / "predictions.csv", resamples=1000).metrics
    for key in ("roles", "threshold", "threshold_source", "simulated", "counts"):
        assert again[key] == trained.metrics[key]
    assert set(again["summary"]) <= set(trained.summary)  # which also judges the development
    for site, measures in again["sites"].items():
        assert measures.items() <= trained.metrics["sites"][site].items()


@pytest.mark.usefixtures("undrawn")
def test_a_run_in_memory_is_validated_as_its_folder_is(trained):
    from_folder, from_run = (
        secondsite.validate(given, against=given, resamples=20).metrics
        for given in (trained.folder, trained)
    )
    for key in from_folder.keys() - {"settings", "notices"}:
        assert from_run[key] == from_folder[key], key
    assert from_run["roles"]["east"] == "external"
    assert from_run["threshold"] == trained.metrics["threshold"]


@pytest.mark.usefixtures("undrawn")
def test_results_with_no_folder_are_validated_and_compared(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = cohort(900).with_row_index("id")
    left_out = secondsite.crossvalidate("regression", rows, resamples=0)
    again = secondsite.validate(left_out, resamples=0)
    assert set(again.metrics["roles"].values()) == {"left out"}
    assert again.metrics["overall"]["auroc"] == left_out.metrics["overall"]["auroc"]

    apparent = secondsite.predict(left_out, rows)
    both = secondsite.validate(apparent, against=left_out, resamples=0).metrics
    each = [roc_auc_score(*r.predictions["label", "risk"]) for r in (apparent, left_out)]
    gap = both["overall_comparison"]["difference"]["auroc"]["value"]
    assert gap == pytest.approx(each[0] - each[1])
    assert not list(tmp_path.iterdir())
    with pytest.raises(InputError, match="has no predictions"):
        secondsite.validate(again)


def test_a_result_with_no_folder_shows_its_measures(trained):
    report = secondsite.crossvalidate("regression", cohort(600, 2), resamples=0, cores=1)
    auroc = f"{value(report, 'auroc', 'h000'):.3f}"
    title, header, *rows = repr(report).splitlines()
    (north,) = (row for row in rows if row.startswith("h000"))
    assert (title, report.report) == ("Run, not written to a folder", None)
    assert north.index(auroc) == header.index("AUROC")
    assert all(part in report._repr_html_() for part in (auroc, "<img", "Nothing was written"))
    assert repr(trained).startswith(f"Run on simulated data, in {trained.folder}\n")


def test_validate_writes_to_a_temporary_folder_unless_it_is_given_one(undrawn):
    assert "AUROC" in secondsite.validate(TABLE, resamples=0).report.read_text()


def test_a_report_that_is_not_written_does_not_load_matplotlib(tmp_path):
    code = "import secondsite as s, sys; print(s.train_regression(sys.argv[1]), *sys.modules)"
    command = [sys.executable, "-c", code, write(tmp_path / "p.csv", cohort(600, 2))]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert "AUROC" in printed
    assert not {"matplotlib", "jinja2"} & set(printed)


def test_force_replaces_a_run_and_its_attachments_but_no_other_file(validate, tmp_path):
    validate(TABLE, out=tmp_path / "out", by="sex")
    mine = write(tmp_path / "out" / "tables" / "mine.csv", "keep")
    with pytest.raises(InputError, match="`force=True`"):
        secondsite.validate(TABLE, tmp_path / "out")
    validate(TABLE, out=tmp_path / "out", force=True)
    assert mine.exists()
    assert not list(mine.parent.glob("subgroups*"))
    assert json.loads((tmp_path / "out" / "metrics.json").read_text())["subgroups"]["north"] == {}


def test_the_command_imports_no_library_that_it_does_not_need(tmp_path):
    code = (
        "import atexit, sys; from secondsite.cli import main; "
        "atexit.register(lambda: print(*sys.modules)); main(sys.argv[1:])"
    )
    table, out = write(tmp_path / "p.csv", TABLE.drop("site").write_csv()), tmp_path / "out"
    command = [sys.executable, "-c", code, "validate", table, "--out", out, "--resamples", "20"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    loaded = set(printed.splitlines()[-1].split())
    assert {"polars", "matplotlib"} <= loaded
    assert not loaded & {"torch", "sklearn", "pandas", "scipy.optimize", "scipy.stats"}


def test_the_hour_alone_discriminates_at_hospital_a(real_data, validate):
    stays = read_site(real_data / "physionet2019" / "A.zip").data
    table = stays.keys().with_columns(label=stays.labels, risk=stays.time / 400)
    report = validate(table)
    expected = roc_auc_score(stays.labels, stays.time)
    assert [value(report, "auroc"), value(report, "auroc_hour_alone")] == pytest.approx(
        [expected] * 2
    )
    assert np.isfinite(value(report, "slope"))
