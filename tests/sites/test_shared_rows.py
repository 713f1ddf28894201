"""A few units that several sites share are left out of the scoring, and many are refused."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from builders import cohort, make_stays

import secondsite
from secondsite import InputError
from secondsite.sites.features import FeatureRows
from secondsite.sites.overlap import new_at_external, new_when_left_out
from secondsite.sites.records.reader import StayReader
from secondsite.sites.site import Site, equal_pairs
from secondsite.sites.sources import read_each

LABS = [f"lab{k}" for k in range(6)]


def trial(sites=3, each=200, imputed=()):
    """Return a table in which the rows `imputed` have the mean of every laboratory value."""
    rng, count = np.random.default_rng(0), sites * each
    labs = rng.normal(size=(count, len(LABS))).round(3)
    labs[list(imputed)] = labs.mean(0)
    return pl.DataFrame(labs, LABS).with_columns(
        id=pl.format("p{}", pl.int_range(count)),
        site=pl.format("r{}", pl.int_range(count) // each),
        label=(labs[:, 0] > rng.logistic(size=count)).astype(int),
    )


def with_copies(rows, count):
    """Give the last `count` rows the values of the first."""
    return rows.with_columns(pl.concat([rows[LABS][:-count], rows[LABS][:count]]))


def lost(sites, kept):
    return {id_ for site in sites for id_ in site.data.ids} - {i for s in kept for i in s.data.ids}


def test_every_key_that_both_sides_have_is_in_a_pair():
    left, right = np.random.default_rng(0).integers(60, size=(2, 50))
    pairs = equal_pairs(left, right)
    assert (left[pairs[:, 0]] == right[pairs[:, 1]]).all()
    assert set(pairs[:, 0]) == {at for at, key in enumerate(left) if key in right}
    assert set(pairs[:, 1]) == {at for at, key in enumerate(right) if key in left}


def test_crossvalidate_scores_all_but_the_equal_rows_and_learns_from_all():
    rows = trial(imputed=[7, 450])
    run = secondsite.crossvalidate("regression", rows, resamples=0, cores=1)
    assert set(rows["id"]) - set(run.predictions["id"]) == {"p7", "p450"}
    assert any(said.startswith("2 patient(s) are not scored") for said in run.metrics["notices"])
    flow = {step["what"]: step["count"] for step in run.metrics["flow"]}
    assert (flow["Found"], flow["Scored"]) == (600, 598)
    assert flow["Left out: the same values as at another site"] == 2
    developed = run.learner.model_.card.development  # exact counts would tell those two's outcomes
    assert developed.rounded
    assert [count % 11 for count in (developed.patients, *developed.events)] == [0, 0]
    others = rows.filter(pl.col("site") != "r1")
    model = secondsite.Regression().fit(others[LABS], others["label"], site=others["site"])
    expected = model.predict_proba(rows.filter(site="r1")[LABS])[:, 1]
    np.testing.assert_allclose(run.predictions.filter(site="r1")["risk"], expected, atol=1e-5)


def test_train_scores_an_external_site_without_the_rows_that_it_learned_from():
    north, south = with_copies(trial(2), 3).drop("site").iter_slices(200)
    run = secondsite.train("regression", north, external={"south": south}, resamples=0)
    assert run.predictions.filter(site="south")["id"].to_list() == south["id"][:-3].to_list()
    flow = {step["what"]: step["count"] for step in run.metrics["flow"]}
    assert flow["Left out: the same values as at a development site"] == 3


def test_a_study_that_leaves_sites_out_keeps_the_same_rule():
    def study(count):
        sites = with_copies(trial(2), count)
        settings = {"model": "regression", "sites": [sites], "seeds": 1, "resamples": 20}
        return secondsite.study(settings | {"variants": ["preset"], "leave_one_out": True}, cores=1)

    assert any(said.startswith("4 patient(s) are not") for said in study(2).metrics["notices"])
    with pytest.raises(InputError, match="neither would be new"):
        study(50)


@pytest.mark.parametrize(("sites", "each"), [(4, 500), (40, 50)])
def test_an_imputed_row_is_left_out_wherever_it_occurs_and_however_often(sites, each):
    imputed = [0, 1, 2, 600, 1100, 1101, 1999]
    read = StayReader()(trial(sites, each, imputed))
    assert lost(read, new_when_left_out(read)) == {f"p{at}" for at in imputed}
    inside, outside = ([s for s in read if (int(s.name[1:]) < sites / 2) == k] for k in (1, 0))
    assert lost(outside, new_at_external(inside, outside)) == {"p1100", "p1101", "p1999"}


@pytest.mark.parametrize(
    ("each", "count", "refused"),
    [
        (400, 20, False),
        (400, 21, True),
        (40, 9, False),
        (40, 10, True),
        (6, 3, False),
        (6, 4, True),
    ],
)
def test_an_overlap_is_refused_by_its_share_of_a_site(each, count, refused):
    rows = with_copies(trial(1, 1000 + each), count)
    large, small = (StayReader()(part)[0] for part in rows.iter_slices(1000))
    large, small = replace(large, name="large"), replace(small, name="small")
    for search in (
        lambda: new_when_left_out([large, small]),
        lambda: new_at_external([large], [small]),
        lambda: new_at_external([small], [large]),
    ):
        if refused:
            with pytest.raises(InputError, match=rf"^{count} patient.* too large a part"):
                search()
        else:
            assert {len(site.data) for site in search()} <= {1000 - count, each - count}


def test_the_refusal_calls_frames_by_their_keys():
    frames = dict(zip("ab", with_copies(trial(1, 200), 50).iter_slices(100), strict=True))
    with pytest.raises(InputError, match=r"patient\(s\) of b .* patients of a,"):
        new_when_left_out(read_each(StayReader(), frames))


def test_a_partial_copy_of_a_table_with_few_values_is_refused():
    first, second = (cohort(600, seed=k)["age", "pressure", "stage", "label"] for k in (0, 1))
    with pytest.raises(InputError, match="of the external site"):
        secondsite.train("regression", first, external=pl.concat([second, first[:150]]))


def test_a_site_with_only_a_shared_patient_is_not_scored():
    rows = trial(imputed=[7, 450])
    rows[450, "site"] = "single"
    run = secondsite.crossvalidate("regression", rows, resamples=0, cores=1)
    assert set(run.predictions["site"]) == {"r0", "r1", "r2"}
    *others, single = StayReader()(rows)
    with pytest.raises(InputError, match="nobody is left to score"):
        new_at_external(others, [single])


@pytest.mark.parametrize("kind", ["stays", "features"])
def test_the_other_units_of_a_shared_patient_are_left_out_too(kind):
    values = np.random.default_rng(0).normal(size=(2, 40, 12)).astype(np.float32)
    values[1, 4] = values[0, 9]
    ids, patients = (pl.Series([f"s{at // k}" for at in range(40)]) for k in (1, 2))
    north, south = (
        Site(
            name,
            name,
            replace(make_stays(*rows), patients=patients)
            if kind == "stays"
            else FeatureRows(ids, patients, rows, np.zeros((40, 1)), pl.DataFrame()),
        )
        for name, rows in zip(("north", "south"), values, strict=True)
    )
    assert lost([south], new_at_external([north], [south])) == {"s4", "s5"}
