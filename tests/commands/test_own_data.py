"""The same stays in every form give the same risks, and every kind of outcome trains."""

from datetime import datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest
from builders import first_stays, records, write

from secondsite import (
    InputError,
    describe_site,
    inspect,
    predict,
    train_twin,
    validate,
)

pytestmark = pytest.mark.usefixtures("undrawn", "rough_fisher", "large_batches", "few_paths")


def long_folder(table, folder):
    events = table.drop("Age", "label").unpivot(index=["id", "time"]).drop_nulls()
    write(folder / "events.csv", events.sample(fraction=1, shuffle=True, seed=0))
    write(folder / "static.csv", table.select("id", "Age").unique())
    write(folder / "outcomes.csv", table.select("id", "time", "label"))
    return folder


def foreign_export(table, folder):
    stamp = pl.lit(datetime(2024, 3, 30, 7)) + pl.duration(hours="time")
    theirs = table.with_columns(
        time=stamp.dt.to_string("%d.%m.%Y %H:%M"),
        Temp=pl.col("Temp") * 1.8 + 32,
        label=pl.col("label").replace_strict({0: "nein", 1: "ja"}),
    ).rename({"id": "Fall", "time": "Zeit", "label": "Sepsis", "HR": "Puls", "Temp": "Körper °F"})
    text = "Export Station 2\n\n" + theirs.write_csv(
        separator=";", decimal_comma=True, null_value="n/a"
    )
    write(folder / "export.csv", text.encode("cp1252"))
    settings = """
        data = "export.csv"
        positive = "ja"
        columns = { id = "Fall", time = "Zeit", label = "Sepsis" }
        rename = { Puls = "HR", "Körper °F" = "Temp" }
        units = { Temp = "F to C" }
    """
    return write(folder / "site.toml", settings)


def workbook(table, folder):
    table.write_excel(folder / "t.xlsx")
    return folder / "t.xlsx"


FORMS = {
    "long tables": long_folder,
    "a foreign export": foreign_export,
    "excel": workbook,
    "polars": lambda table, _: table.reverse().rename(str.upper),
    "pandas": lambda table, _: pd.DataFrame(table.to_dict(as_series=False)),
    "age on the first row only": lambda table, _: table.with_columns(
        Age=pl.when(time=1).then("Age")
    ),
    "minutes": lambda table, _: describe_site(
        table.with_columns(time=60 * pl.col("time")), time_unit="minutes"
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_clean_files_risks(form, trained, hospitals, tmp_path):
    table = first_stays(records(hospitals[2]), 30)
    found = predict(trained.model, FORMS[form](table, tmp_path), tmp_path / "p.csv").predictions
    clean = trained.predictions.filter(site="east").head(len(table))
    assert found["id", "label"].equals(clean["id", "label"])
    np.testing.assert_allclose(found["risk"], clean["risk"], rtol=1e-4)


def test_a_model_says_what_it_misses_and_what_looks_like_another_unit(
    trained, hospitals, tmp_path, caplog
):
    table = (
        records(hospitals[2])
        .rename({"Lactate": "lactat"})
        .with_columns(Temp=pl.col("Temp") * 1.8 + 32)
    )
    predict(trained.model, table, tmp_path / "p.csv")
    assert "Might it write lactat for Lactate?" in caplog.text
    assert 'Temp = "F to C"' in caplog.text
    with pytest.raises(InputError, match="steps of 2 hours, but the model's are 1"):
        predict(trained.model, describe_site(table, step=2), tmp_path / "p.csv")


@pytest.mark.parametrize("kind", ["stay", "event"])
def test_rows_after_the_prediction_time_or_the_event_change_nothing(kind, hospitals, tmp_path):
    table = first_stays(records(hospitals[0]), 150)
    onset = (pl.col("time").filter(pl.col("label") == 1).min() + 6).alias("event_time")
    outcomes = table.group_by("id").agg(onset if kind == "event" else pl.col("label").max())
    settings = {"horizon": 6} if kind == "event" else {"at": 10}
    later = pl.col("time") >= (onset.over("id") if kind == "event" else 11)
    changed = table.with_columns(HR=pl.when(later).then(200).otherwise("HR"))
    plain, other = (
        train_twin(
            describe_site(t.drop("label"), outcomes=outcomes, **settings),
            epochs=2,
            resamples=0,
        )
        for t in (table, changed)
    )
    assert plain.metrics["sites"] == other.metrics["sites"]
    np.testing.assert_equal(*(run.file.tensors for run in (plain, other)))
    assert not plain.predictions["risk"].equals(other.predictions["risk"])
    assert len(plain.predictions) == table["id"].is_in(plain.predictions["id"].implode()).sum()
    if kind == "stay":
        assert set(plain.predictions.drop_nulls("label")["time"]) == {10}
        assert "as predicted at hour 10" in " ".join(plain.summary)
    again = validate(write(tmp_path / "predictions.csv", plain.predictions), resamples=0)
    assert again.metrics["sites"]["site"]["auroc"] == plain.metrics["sites"]["site"]["auroc"]


def test_one_export_serves_as_development_and_external_sites(hospitals, tmp_path):
    parts = [
        first_stays(records(site), 60).with_columns(site=pl.lit(site.name)) for site in hospitals
    ]
    export = write(tmp_path / "all.csv", pl.concat(parts, how="vertical_relaxed"))
    run = train_twin(export, tmp_path / "run", external=f"{export}#east", epochs=1, resamples=0)
    assert run.metrics["roles"] == {
        "north": "internal test",
        "south": "internal test",
        "east": "external",
    }
    assert "How the sites differ" in run.report.read_text()
    assert predict(run.model, export, tmp_path / "p.csv").predictions["site"].n_unique() == 3
    assert predict(run.model, f"{export}#*TH").predictions["site"].unique().len() == 2
    with pytest.raises(InputError, match="Did you mean 'east'"):
        predict(run.model, f"{export}#eats", tmp_path / "p.csv")


def test_inspect_ranks_shift_and_flags_units_and_leaks(hospitals):
    north = records(hospitals[0]).with_columns(Glucose=130 + 4 * (pl.col("HR") - 90))
    other = north.with_columns(
        Temp=pl.col("Temp") * 1.8 + 32,
        Glucose=pl.col("Glucose") / 18,
        O2Sat=pl.col("O2Sat") / 100,
        MAP=pl.col("MAP") + 8,
        ever=pl.col("label").max().over("id"),
        culture=pl.when(label=1).then(1),
    )
    found = inspect({"north": north, "other": other, "east": hospitals[2]})
    guesses = {s.name: (c.old, c.new) for s in found.shifts for c in s.mismatches.values()}
    assert guesses == {
        "Temp": ("F", "C"),
        "Glucose": ("mmol/L", "mg/dL"),
        "O2Sat": ("fraction", "percent"),
    }
    order = [shift.name for shift in found.shifts]
    assert order.index("Temp") < order.index("MAP") < order.index("HR")
    assert 'ignore = ["ever", "culture"]' in " ".join(found.notices["north"])
    profile = found.profiles["north"]["lactate"]
    assert profile.share_of_steps == north["Lactate"].count() / len(north)
    assert profile.quantiles(0, 1) == pytest.approx(
        [north["Lactate"].min(), north["Lactate"].max()]
    )


def test_inspect_prints_a_description_that_then_works(cli, hospitals, tmp_path):
    names = {"id": "Encounter No", "time": "Hours since admission", "label": "Sepsis flag"}
    export = write(tmp_path / "export.csv", first_stays(records(hospitals[0]), 20).rename(names))
    status, out, err = cli("inspect", export)
    assert (status, "no column 'id'" in err) == (2, True)
    status, out, _ = cli("inspect", write(tmp_path / "site.toml", out))
    assert status == 0
    assert "20 stays of 20 patients" in out
    assert "stays have it" in out


def test_yaib_runs_to_a_report_that_calls_the_sample_small(real_data):
    aki = real_data / "yaib" / "aki"
    run = train_twin(aki / "eicu_demo", external=aki / "mimic_demo", epochs=3, resamples=20)
    assert "at mimic_demo is too small" in " ".join(run.summary)
    assert run.metrics["sites"]["eicu_demo"]["auroc"]["value"] > 0.6
