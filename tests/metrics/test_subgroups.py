import numpy as np
import polars as pl
import pytest
from scipy.special import expit, logit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from secondsite import InputError, validate
from secondsite.metrics.estimate import Estimate
from secondsite.metrics.pooled_subgroups import NO_OVERLAP, added_groups
from secondsite.metrics.subgroups import Subgroup
from secondsite.sites.predictions.table import grouping

pytestmark = pytest.mark.usefixtures("undrawn")


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ([(40, 11), (30, 0)], [(40, 11, True), (30, 0, True)]),
        (
            [(40, 20), (30, 10), (60, 30)],
            [(40, "withheld", True), (30, "<11", False), (60, 30, True)],
        ),
        ([(40, 20), (10, 0)], [("withheld", "withheld", True), ("withheld", "withheld", False)]),
        (
            [(40, 35), (30, 3), (60, 30)],
            [(40, "withheld", False), (30, "<11", False), (60, 30, True)],
        ),
    ],
)
def test_no_small_count_is_shown_or_can_be_worked_out(sizes, expected, tmp_path):
    labels = np.concatenate([np.arange(patients) < events for patients, events in sizes])
    of_patient = np.repeat(np.arange(len(sizes)), [patients for patients, _ in sizes])
    rows = np.repeat(np.arange(len(labels)), 3)  # counts are of patients, not of rows
    table = pl.DataFrame({"patient": rows, "label": labels[rows], "ward": of_patient[rows]})
    report = validate(table.with_columns(risk=0.3), tmp_path, by="ward", threshold=0.2, resamples=0)
    found = report.metrics["subgroups"]["all"]["ward"]
    assert not any(
        "sensitivity" in g["measures"] for g in found if isinstance(g["with_event"], str)
    )
    assert [(g["patients"], g["with_event"], bool(g["measures"])) for g in found] == expected


def test_numbers_are_cut_into_round_bands():
    ages = pl.Series("age", [*range(18, 96), None])
    bands = grouping(ages, np.arange(79))
    assert bands.names == ("under 40", "40 to under 60", "60 to under 80", "80 and over", "missing")
    assert np.bincount(bands.of_row).tolist() == [22, 20, 20, 16, 1]


def test_few_numbers_are_categories_and_many_words_are_refused():
    sexes = grouping(pl.Series([1.0, 0.0, None, 1.0]), np.arange(4))
    assert [sexes.names[index] for index in sexes.of_row] == ["1", "0", "missing", "1"]
    with pytest.raises(InputError, match="limit is 50"):
        grouping(pl.Series("name", [f"n{i}" for i in range(51)]), np.arange(51))


def clinics(size=3000, shares=(0.1, 0.3, 0.7, 0.8), by_site=0.0, shift=0.0, tilt=0.0, seed=0):
    """Four clinics, at the last two of which the group "yes" is common and `by_site` applies."""
    rng = np.random.default_rng(seed)
    site, z = rng.integers(4, size=size), rng.normal(size=size)
    group = rng.random(size) < np.array(shares)[site]
    truth = expit(z - 1.5 + by_site * (site > 1) + group * (shift + tilt * z))
    columns = {"site": site.astype(str), "group": np.where(group, "yes", "no")}
    return pl.DataFrame({**columns, "label": rng.random(size) < truth, "risk": expit(z - 1.5)})


def pooled(rows, kind="sites", **options):
    found = validate(rows, **{"by": "group", "resamples": 200} | options).metrics
    return {group["name"]: group for group in found["pooled_subgroups"][kind]["by"]["group"]}


def test_differences_agree_with_literal_formulas_overall_and_within_sites():
    rows = clinics(by_site=0.8).with_columns(old=pl.col("risk").round(1))
    found = pooled(rows, against_risk="old")
    assert (found["no"]["reference"], found["yes"]["reference"]) == (None, "no")
    yes, no = (rows.filter(group=name) for name in ("yes", "no"))

    def measures(part, weights=None):
        y, p = part["label"].to_numpy(), part["risk"].to_numpy()
        slope = LogisticRegression(C=1e9, tol=1e-8).fit(logit(p)[:, None], y, weights).coef_[0, 0]
        return np.array([roc_auc_score(y, p, sample_weight=weights), slope])

    def values(differences):
        return [differences[key]["value"] for key in ("auroc", "slope", "observed_expected")]

    ratio = yes["label"].sum() / yes["risk"].sum() / (no["label"].sum() / no["risk"].sum())
    expected = [*(measures(yes) - measures(no)), ratio]
    assert values(found["yes"]["difference"]) == pytest.approx(expected, abs=1e-4)
    others = rows.with_columns(w=1 - pl.len().over("site", "group") / pl.len().over("site"))
    same_mix = [measures(g := others.filter(group=n), g["w"].to_numpy()) for n in ("yes", "no")]
    (o1, e1), (o0, e0) = (
        part.group_by("site").agg(pl.sum("label", "risk")).sort("site").drop("site").to_numpy().T
        for part in (yes, no)
    )
    mantel_haenszel = (o1 * e0 / (e0 + e1)).sum() / (o0 * e1 / (e0 + e1)).sum()
    expected = [*np.subtract(*same_mix), mantel_haenszel]
    assert values(found["yes"]["within_sites"]) == pytest.approx(expected, abs=1e-3)
    # The groups differ only because their clinics do.
    overall, within = (found["yes"][k]["observed_expected"] for k in ("difference", "within_sites"))
    assert within["lower"] < 1 < min(within["upper"], overall["lower"])
    gain = roc_auc_score(yes["label"], yes["risk"]) - roc_auc_score(yes["label"], yes["old"])
    assert found["yes"]["comparisons"]["old"]["auroc"]["value"] == pytest.approx(gain)


def test_groups_that_share_no_site_are_not_compared_within_sites():
    found = pooled(clinics(600, shares=(0, 0, 1, 1)), resamples=0)
    (group,) = (group for group in found.values() if group["reference"])
    assert {one["reason"] for one in group["within_sites"].values()} == {NO_OVERLAP}


@pytest.mark.parametrize("censored", [False, True])
def test_groups_of_the_same_patients_are_resampled_together(censored):
    rows = clinics(400).with_row_index("patient").with_columns(days=pl.col("patient") % 50 + 1.0)
    twice = pl.concat([rows.with_columns(group=pl.lit(name)) for name in ("left", "right")])
    options = {"follow_up": "days", "horizon": 30} if censored else {}
    found = pooled(twice if censored else twice.drop("days"), **options)["right"]
    assert found["patients"] == 400
    assert found["measures"]["auroc"]["upper"] - found["measures"]["auroc"]["lower"] > 0.05
    difference = found["difference"]["auroc"]
    assert (difference["lower"], difference["upper"]) == pytest.approx((0, 0), abs=1e-6)


def test_internal_tests_are_pooled_apart_and_one_site_is_enough():
    rows = clinics(1500)
    found = validate(rows, by="group", internal=["0", "1", "2"], resamples=0).metrics
    for kind, names in (("internal_tests", ["0", "1", "2"]), ("sites", ["3"])):
        pool = found["pooled_subgroups"][kind]
        sizes = rows.filter(pl.col("site").is_in(names))["group"].value_counts().sort("group")
        assert pool["names"] == names
        assert [group["patients"] for group in pool["by"]["group"]] == sizes["count"].to_list()
        assert any(group["difference"] for group in pool["by"]["group"])
    assert [g["measures"] for g in found["subgroups"]["3"]["group"]] == [
        g["measures"] for g in pool["by"]["group"]
    ]


@pytest.mark.parametrize(
    ("truth", "said", "doubted"),
    [
        ({}, None, False),
        ({"by_site": 1.0, "shares": (0.5,) * 4}, None, False),
        ({"shift": 0.8}, "Predicted risks are too low in “group: yes”", False),
        ({"shift": -0.8}, "Predicted risks are too high in “group: yes”", False),
        ({"tilt": -0.7}, "The model ranks patients less well in “group: yes”", False),
        ({"by_site": 1.0}, "too low in “group: yes”", True),
    ],
)
def test_the_summary_names_only_the_groups_that_are_truly_worse(truth, said, doubted):
    text = " ".join(validate(clinics(**truth), by="group", resamples=200).metrics["summary"])
    assert said in text if said else "“group" not in text
    assert "“group: no” (" not in text
    assert ("may be a difference between sites" in text) == doubted


def test_a_consortium_adds_up_what_its_hospitals_could_show():
    def group(name, patients, events, expected):
        ratio = events / expected
        measures = {"observed_expected": Estimate(ratio, ratio / 2, ratio * 2)}
        return Subgroup(name, patients, events, measures | {"auroc": Estimate(0.7, 0.6, 0.8)})

    hospitals = [
        [group("f", 400, 40, 40), group("m", 100, 20, 10)],
        [group("f", 100, 30, 10), group("m", 200, 60, 10)],
        [Subgroup("f", 50, "<11"), Subgroup("m", 90, "withheld")],
    ]
    women, men = added_groups(hospitals)
    assert (women.patients, women.with_event, women.added, men.reference) == (500, 70, 2, "f")
    assert men.measures["observed_expected"].value == pytest.approx(80 / 20)
    assert men.within_sites["observed_expected"].value == pytest.approx(2)
    assert added_groups([[group("under 40", 99, 20, 9)], [group("under 50", 99, 20, 9)]]) == []
