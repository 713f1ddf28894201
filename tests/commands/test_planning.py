from itertools import product

import numpy as np
import polars as pl
import pytest
import truth
from builders import first_stays, write

import secondsite
from secondsite import InputError
from secondsite.datasets.simulated_stays import VARIABLES
from secondsite.disclosure import WITHHELD

NOISE, COHORT = truth.cohort(truth.NORTH, 300, 2)
ROWS = COHORT.records("north")
FEW, AT = first_stays(ROWS, 20), 4


def test_the_plans_beat_usual_care_in_the_simulator_within_their_limits(skilled):
    found = secondsite.plan(skilled, ROWS, at=AT, budget=4, max_total={"fluids": 1}, paths=10)
    assert found.folder is None
    doses = pl.col("antibiotic", "fluids").cast(float, strict=False)  # some cells say "usual"
    totals = found.plan.group_by("id").agg(doses.sum())
    assert (totals["antibiotic"] + totals["fluids"]).max() == 4
    assert totals["fluids"].max() <= 1
    planned = truth.replay(truth.NORTH, NOISE, AT, found.plan)
    events = [(c.severity[:, AT : AT + 12].max(1) > 2).sum() for c in (planned, COHORT)]
    assert events[0] < 0.9 * events[1]

    for _, ranks in found.ranking.group_by("id"):
        assert ranks["rank"].to_list() == list(range(1, len(ranks) + 1))
        assert ranks["score"].is_sorted()
        assert {"no treatment", "usual care"} <= set(ranks["plan"])
        assert ranks["chosen"].sum() == 1
        usual, chosen = ranks.filter(plan="usual care"), ranks.filter(chosen=1)
        if usual["cost"].item() <= 1:  # so it keeps to the limits
            assert chosen["plan"].item() == "usual care" or chosen["difference_upper"].item() < 0


def test_the_search_is_nearly_as_good_as_trying_every_plan(skilled, tmp_path):
    scores = []
    for doses in product((0, 1), repeat=4):
        if 3 * sum(doses[:2]) + sum(doses[2:]) <= 4:
            plan = pl.DataFrame({"step": [1, 2], "antibiotic": doses[:2], "fluids": doses[2:]})
            risks = secondsite.forecast(skilled, FEW, steps=2, at=AT, plan=plan).forecast
            scores.append(risks.filter(variable="risk")["mean"].to_numpy().reshape(-1, 2).mean(1))
    options = {"steps": 2, "at": AT, "cost": "antibiotic=3", "budget": 4, "allow_rare": True}
    certain = secondsite.load(skilled)  # so that no dose is left out as doubtful
    certain.model_.correction.covariance[:] = certain.model_.correction.heterogeneity[:] = 0
    ranking = secondsite.plan(certain, FEW, tmp_path, **options).ranking
    best = ranking.filter(pl.col("plan") != "usual care").unique(
        "id", keep="first", maintain_order=True
    )
    assert np.isclose(best["score"], np.min(scores, axis=0), rtol=1e-3).mean() >= 0.8  # it is local
    np.testing.assert_allclose(best["score"], np.min(scores, axis=0), rtol=0.1, atol=3e-4)
    chosen = ranking.filter(chosen=1)["score"].to_numpy()
    again = secondsite.forecast(skilled, FEW, steps=2, at=AT, plan=tmp_path / "plan.csv").forecast
    risks = again.filter(variable="risk")["mean"].to_numpy()
    np.testing.assert_allclose(risks.reshape(-1, 2).mean(1), chosen, rtol=1e-3)


def test_a_target_range_is_reached_more_often_than_by_usual_care(skilled, cli, tmp_path):
    site, out = write(tmp_path / "site.csv", first_stays(ROWS, 100)), tmp_path / "plans"
    status, said, _ = cli(
        "plan", skilled, site, "--at", AT, "--target", "map=80:88", "--paths", 10, "--out", out
    )
    plan = pl.read_csv(out / "plan.csv")
    pressures = (
        cohort.values[:100, AT : AT + 6, list(VARIABLES).index("MAP")]
        for cohort in (truth.replay(truth.NORTH, NOISE, AT, plan), COHORT)
    )
    planned, usual = (np.abs(values - values.clip(80, 88)).mean() for values in pressures)
    assert (status, planned < 0.85 * usual) == (0, True)
    page = (out / "report.html").read_text()
    for text in (said, page, plan["assumes"][0], (out / "ranking.csv").read_text()):
        assert "o hidden confounding" in " ".join(text.split())
    assert "Simulated data" in page
    assert "simulated-north" not in page


def test_the_planner_keeps_out_of_rare_plans_unless_allowed(skilled):
    vitals = {"HR": 50.0, "MAP": 103, "Resp": 9, "Temp": 35.6, "O2Sat": 99, "Age": 60}
    well = pl.DataFrame({"id": "well", "time": range(1, 9), **vitals})
    careful, bold = (
        secondsite.plan(skilled, well, target="MAP=130:", allow_rare=allow).plan
        for allow in (False, True)
    )
    assert (careful["rare"].max(), bold["rare"].min()) == (0, 1)
    assert careful["fluids"].cast(float, strict=False).sum() < bold["fluids"].sum() == 6


def test_a_limit_of_zero_leaves_no_treatment(skilled, tmp_path):
    found = secondsite.plan(skilled, FEW, tmp_path, at=AT, max_dose=["fluids=0.5", "antibiotic=0"])
    assert set(found.ranking.filter(chosen=1)["plan"]) == {"no treatment"}
    with pytest.raises(InputError, match="`force=True`"):
        secondsite.plan(skilled, FEW, tmp_path)


def test_force_replaces_earlier_plans_and_never_a_run(skilled, tmp_path):
    for steps in (1, 2):
        secondsite.plan(skilled, FEW, tmp_path, steps=steps, force=True)
    assert pl.read_csv(tmp_path / "plan.csv")["step"].max() == 2
    write(tmp_path / "metrics.json", '{"format_version": 1, "sites": {}}')
    with pytest.raises(InputError, match="whose report would be lost"):
        secondsite.plan(skilled, FEW, tmp_path, force=True)


def test_the_means_over_stays_are_published_unless_there_are_few(skilled):
    many, few = (secondsite.plan(skilled, first_stays(ROWS, n), steps=1, at=AT) for n in (20, 3))
    chosen = many.ranking.filter(chosen=1)["score"].mean()
    assert many.metrics["plans"]["chosen"]["score"] == pytest.approx(chosen)
    assert many.table.rows[0][:2] == ["The chosen plan", f"{chosen:.3g}"]
    assert {mean for means in few.metrics["plans"].values() for mean in means.values()} == {
        WITHHELD
    }
    assert {cell for row in few.table.rows for cell in row[1:]} == {WITHHELD}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_dose": "fluid=1"}, "not one of the model's treatments. Did you mean 'fluids'"),
        ({"max_total": "fluids"}, "TREATMENT=AMOUNT"),
        ({"cost": "fluids=1,5"}, "not a number"),
        ({"cost": ["fluids=1", "FLUIDS=2"]}, "twice"),
        ({"cost": {"fluids": -1}}, "from 0 up"),
        ({"budget": -1}, "`budget`"),
        ({"target": "MAP=65"}, "is no range"),
        ({"target": "MAP=90:65"}, "holds no value"),
        ({"target": "Age=20:30"}, "not a variable that the model forecasts"),
        ({"steps": 49}, "between 1 and 48"),
        ({"at": "all"}, "one time"),
    ],
)
def test_bad_options_are_refused(skilled, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        secondsite.plan(skilled, FEW, tmp_path / "plans", **options)
    assert not list(tmp_path.iterdir())
