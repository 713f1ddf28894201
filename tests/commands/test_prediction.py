import re

import numpy as np
import pytest
from builders import cohort, records, write

import secondsite
from secondsite import InputError, predict


def test_an_unlabelled_site_with_its_own_columns_gets_the_same_risks(
    trained, hospitals, tmp_path, caplog
):
    table = records(hospitals[2]).drop("label").rename({"HR": "hr"}).with_columns(Weight=70)
    site = write(tmp_path / "west.csv", table.select(table.columns[::-1]))
    result = predict(trained.model, site, tmp_path / "risks.csv").predictions
    assert result["risk"].equals(trained.predictions.filter(site="east")["risk"])
    assert result["label"].is_null().all()
    assert "Weight" not in caplog.text
    assert "simulated" in caplog.text


def test_a_site_with_other_variables_is_refused(trained, tmp_path):
    site = write(tmp_path / "west.csv", "id,time,pulse,Age\n1,1,80,50\n")
    with pytest.raises(InputError, match="only 1 of the model's 11 variables"):
        predict(trained.model, site, tmp_path / "risks.csv")
    assert not (tmp_path / "risks.csv").exists()


def test_only_its_own_earlier_output_is_replaced_unasked(trained, hospitals, tmp_path):
    east, out = hospitals[2], tmp_path / "risks.csv"
    predict(trained.model, hospitals[0], out)
    predict(trained.model, east, out)
    assert "north" not in out.read_text()
    for kept in (east / "simulated_stays.csv", trained.folder / "predictions.csv"):
        with pytest.raises(InputError, match="`force=True`"):
            predict(trained.model, east, kept)


def test_a_notebook_shows_tables(trained, hospitals):
    results = (
        secondsite.predict(trained.model, hospitals[2]),
        secondsite.forecast(trained.model, hospitals[2], steps=1, paths=2),
        secondsite.inspect(hospitals[2]),
    )
    for result, heading in zip(results, ("alarm", "lower", "Read as"), strict=True):
        assert re.search(rf"<table.*<th[^>]*>{heading}<", result._repr_html_(), re.DOTALL)


@pytest.mark.parametrize("in_shards", [False, True])
def test_risks_keep_the_order_of_the_table(tmp_path, monkeypatch, in_shards):
    rng = np.random.default_rng(0)
    rows = cohort(600, 3).with_columns(id=rng.permutation(600)).sample(600, shuffle=True, seed=0)
    model = secondsite.Regression().fit(rows)
    if in_shards:
        monkeypatch.setattr("secondsite.sites.records.shards.LARGE_CELLS", 1)
        monkeypatch.setattr("secondsite.sites.records.shards.SHARD_CELLS", 1500)
    rows.write_csv(tmp_path / "rows.csv")
    found = model.predict_risks(tmp_path / "rows.csv")
    assert found["id"].cast(int).equals(rows["id"])
    np.testing.assert_allclose(found["risk"], model.predict_proba(rows)[:, 1], atol=1e-5)
    halves = model.predict_risks([rows.tail(300).drop("id"), rows.head(300).drop("id")])
    np.testing.assert_allclose(halves["risk"], np.roll(found["risk"], 300), atol=1e-5)
