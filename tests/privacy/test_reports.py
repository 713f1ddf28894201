"""Try to read planted small counts back from the shared files of a run folder."""

import csv
import json
from fractions import Fraction

import numpy as np
import polars as pl
import pytest
import shortcuts
from builders import cohort, write

import secondsite
from secondsite import InputError

RISKS = np.random.default_rng(0).uniform(0.05, 0.6, 2000)


def site(name, patients, events):
    label = np.random.default_rng(patients).permutation(patients) < events
    return pl.DataFrame({"site": name, "label": label.astype(int), "risk": RISKS[:patients]})


def validated(folder, *sites, **options):
    options = {"threshold": 0.3, "resamples": 40} | options
    return secondsite.validate(pl.concat(sites), folder, **options)


def table(run, name):
    text = (run.folder / "tables" / f"{name}.csv").read_text("utf-8-sig")
    header, *rows = csv.reader(text.splitlines())
    return {row[0]: dict(zip(header, row, strict=True)) for row in rows}


def number(cell):
    """The count that a cell starts with, or None if it is hidden."""
    text = str(cell).replace(",", "").partition(" ")[0]
    return int(text) if text.isdigit() else None


def left_over(total, terms):
    """What a reader gets by taking the shown terms from the total, or None if that is hidden."""
    return number(total) and number(total) - sum(number(term) or 0 for term in terms)


def denominators(measures):
    """The denominator of each value that is an exact fraction, in its lowest terms."""
    values = [m["value"] for key, m in measures.items() if m["value"] and key != "auroc"]
    fractions = [(Fraction(value).limit_denominator(500), value) for value in values]
    return {f.denominator for f, value in fractions if float(f) == value != round(value, 3)}


def shared_text(run):
    names = ("metrics.json", "report.html", *run.metrics["attachments"])
    return "".join((run.folder / name).read_text("utf-8-sig") for name in names)


@pytest.mark.parametrize("events", [7, 193])
def test_few_events_or_few_without_follow_from_nothing(events, tmp_path, undrawn):
    sites = site("few", 200, events), site("next", 300, 97), site("large", 900, 400)
    run = validated(tmp_path, *sites)
    counts, measures = run.metrics["counts"], run.metrics["sites"]
    for name in ("few", "next"):
        for key in ("patients_with_event", "patients_without_event", "rows_with_event"):
            assert number(counts[name][key][0]) is None
        assert number(counts[name]["expected_rows"][0]) is None
        assert not denominators(measures[name])
    given = {key: found for key, found in measures["few"].items() if found["value"] is not None}
    assert list(given) == ["auroc"]
    assert given["auroc"]["lower"] is None  # Newcombe's interval is a formula of the counts
    column = [row["With the event"] for row in table(run, "measures").values()]
    assert left_over(column[0], column[1:]) == events + 97
    assert set(table(run, "decision_curves")) == {"large"}
    assert "Calibration plot: large" in shared_text(run)
    assert "Calibration plot: few" not in shared_text(run)
    assert measures["large"] == validated(None, sites[2]).metrics["sites"]["large"]


def test_two_small_counts_are_not_left_as_a_small_remainder(tmp_path, undrawn):
    run = validated(
        tmp_path, site("a", 80, 1), site("b", 90, 1), site("c", 300, 90), site("d", 400, 99)
    )
    column = [row["With the event"] for row in table(run, "measures").values()]
    assert left_over(column[0], column[1:]) == 92


@pytest.mark.parametrize("events", [0, 4])
def test_a_tiny_site_has_no_size_no_measure_and_no_reason(events, tmp_path):
    run = validated(tmp_path, site("tiny", 4, events), site("a", 200, 70), site("b", 300, 99))
    assert "row has the event" not in shared_text(run)
    assert all(found["value"] is None for found in run.metrics["sites"]["tiny"].values())
    sizes = [counts["patients"] for counts in run.metrics["counts"].values()]
    assert sizes == ["<11", "withheld", 300]
    assert run.metrics["counts"]["a"]["rows"] == "withheld"


def test_the_meta_analysis_does_not_tell_that_a_hidden_count_is_ten(undrawn):
    sites = [site(f"h{n}", 200 + n, 60) for n in range(3)]
    ten, nine = (validated(None, *sites, site("few", 90, n)) for n in (10, 9))
    assert ten.metrics["across_sites"] == nine.metrics["across_sites"]
    assert ten.metrics["across_sites"]["auroc"]["sites"] == 3


def test_subgroups_and_table_one_do_not_fill_each_others_gaps(tmp_path, undrawn):
    def wards(rows, *sizes):
        return rows.with_columns(ward=np.repeat(["x", "y", "z"], sizes))

    sites = wards(site("a", 400, 200), 3, 197, 200), wards(site("b", 600, 300), 200, 150, 250)
    run = validated(tmp_path, *sites, by="ward")
    found = {name: groups["ward"] for name, groups in run.metrics["subgroups"].items()}
    in_x = [groups[0]["patients"] for groups in found.values()]
    assert left_over(table(run, "table_1")["ward: x"]["All"], in_x) != 3
    assert left_over(400, [group["patients"] for group in found["a"]]) != 3


def test_the_few_who_were_lost_follow_from_no_other_count(tmp_path, undrawn):
    rows = site("all", 300, 100).with_row_index().with_columns(days=pl.lit(400.0))
    early = (pl.col("label") == 1) | (pl.col("index").rank().over("label") <= 3)
    rows = rows.with_columns(days=pl.when(early).then(pl.col("index") + 1.0).otherwise("days"))
    run = validated(tmp_path, rows.drop("index"), follow_up="days", horizon=365)
    counts = run.metrics["counts"]["all"]
    assert (counts["censored"], counts["patients_with_event"]) == ("<11", [100])
    assert counts["patients_without_event"] == ["withheld"]
    assert "197" not in table(run, "follow_up")["all"].values()
    assert "197" not in table(run, "table_1")["Patients"].values()


def test_the_limit_of_a_table_can_be_set(tmp_path, cli, undrawn):
    path = write(tmp_path / "p.csv", site("all", 60, 14))
    for limit, events in ((1, 14), (20, "<20")):
        out = tmp_path / str(limit)
        assert (
            cli("validate", path, "--out", out, "--min-cell-count", limit, "--resamples", 0)[0] == 0
        )
        metrics = json.loads((out / "metrics.json").read_text())
        assert metrics["counts"]["all"]["patients_with_event"] == [events]
        assert metrics["settings"]["min_cell_count"] == limit
    for wrong in (0, 2.5):
        with pytest.raises(InputError, match="`min_cell_count`"):
            secondsite.validate(path, min_cell_count=wrong)


def test_an_update_that_rests_on_few_patients_is_not_given(tmp_path, undrawn):
    rows = pl.concat([site("tiny", 3, 1), site("a", 200, 70)])
    run = secondsite.recalibrate(rows, out=tmp_path / "hidden", resamples=0)
    assert list(run.metrics["formulas"]) == list(table(run, "recalibration")) == ["a"]
    run = secondsite.recalibrate(rows, out=tmp_path / "all", resamples=0, min_cell_count=1)
    assert list(run.metrics["formulas"]) == ["tiny", "a"]


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """A run whose external site has 3 smokers, 2 patients with no pressure and 4 events."""
    rows = cohort(1000, 2).with_columns(at=pl.int_range(pl.len()).over("site"))
    inside, outside = (rows.filter(site=name).drop("site") for name in ("h000", "h001"))
    at = pl.col("at")
    outside = outside.with_columns(
        smoker=(at < 3).cast(int),
        pressure=pl.when(at >= 2).then("pressure"),
        label=at.is_between(10, 13).cast(int),
    )
    folder = tmp_path_factory.mktemp("planted")
    sites = [
        write(folder / f"{n}.csv", r.drop("at")) for n, r in (("in", inside), ("out", outside))
    ]
    with shortcuts.undrawn():
        run = secondsite.train_regression(sites[0], folder / "run", external=sites[1], resamples=0)
    return run, sites, len(outside)


def test_the_shift_does_not_give_what_table_one_hides(planted):
    run, _, patients = planted
    assert table(run, "table_1")["smoker: 1"]["External sites"] == "<11"
    shift, shares = table(run, "shift"), [f"{100 * n / patients:.3g}%" for n in (3, patients - 2)]
    assert shares[0] not in str(shift["smoker"])
    assert shares[1] not in str(shift["pressure"])
    size = run.metrics["shift"]["smoker"]
    assert size == round(size, 1) > 0.2  # the shift is still seen
    assert "about" in shift["smoker"]["in"]  # or Table 1 less this site would give it


def test_table_one_gives_no_small_number_of_missing_values(planted):
    row = table(planted[0], "table_1")["pressure: missing"]
    assert (row["All"], row["External sites"]) == ("<11", "<11")


def test_table_one_less_the_development_data_and_the_test_is_no_small_count(planted):
    run = planted[0]
    others = [
        *run.metrics["development"]["events"],
        *run.metrics["counts"]["in"]["patients_with_event"],
    ]
    totals = (
        table(run, "table_1")["Patients"].get("With the event"),
        table(run, "measures")["All sites together"]["With the event"],
    )
    assert all(map(number, others))
    assert left_over(totals[0], others) is left_over(totals[1], others[1:]) is None


def test_the_flow_does_not_give_the_size_of_a_tiny_site(planted, tmp_path, undrawn):
    sites = planted[1]
    tiny = write(tmp_path / "tiny.csv", pl.read_csv(sites[1]).tail(6))
    run = secondsite.train_regression(sites[0], tmp_path / "run", external=tiny, resamples=0)
    flow = {(step["data"], step["what"]): step["count"] for step in run.metrics["flow"]}
    assert 6 not in flow.values()
    read = flow["Development sites", "Read"]
    assert left_over(flow["All the data", "Found"], [read]) is None
    assert left_over(table(run, "table_1")["Patients"]["All"], [read]) == 0
    assert run.metrics["shift"]["age"] is None


def test_the_importance_of_a_rare_flag_is_left_out(planted, tmp_path, undrawn):
    run, sites, _ = planted
    importance = secondsite.explain(run.model, sites[1], tmp_path).metrics["importance"]
    assert "age" in importance
    assert "smoker" not in importance


def test_a_report_takes_the_strictest_limit_of_its_sites(planted, tmp_path, undrawn):
    def trained(*limits):
        inside, outside = (
            write(tmp_path / f"{path.stem}{n}.toml", f"data = '{path}'\nmin_cell_count = {n}")
            for path, n in zip(planted[1], limits, strict=True)
        )
        out = tmp_path / "-".join(map(str, limits))
        return secondsite.train_regression(inside, out, external=outside, resamples=0)

    def events(run):
        return list(run.metrics["counts"].values())[-1]["patients_with_event"]

    raised, lowered = trained(30, 1), trained(1, 1)
    for run, expected in ((raised, "<30"), (lowered, 4)):
        assert events(run) == [expected]
        for source in (run, run.folder):
            assert events(secondsite.validate(source, resamples=0)) == [expected]
    # A plain table has the default limit, and the stricter of the two models' limits holds.
    assert events(secondsite.validate(lowered, against=lowered.predictions, resamples=0)) == ["<11"]
    assert events(secondsite.validate(raised.predictions, against=raised, resamples=0)) == ["<30"]


def test_a_study_gives_no_exact_interval_of_few_events(planted):
    inside, outside = map(str, planted[1])
    settings = {"sites": [inside], "external": [outside], "model": "regression", "seeds": [0]}
    found = secondsite.study(settings | {"resamples": 40}, cores=1).findings
    few, enough = (found.filter(pl.col("scored").str.starts_with(n)) for n in ("out", "in"))
    assert few.drop_nulls("value")["measure"].unique().to_list() == ["auroc"]
    assert few["lower"].is_null().all()
    assert enough.filter(measure="observed_expected")["lower"].is_not_null().all()


def test_few_early_events_are_counted_in_no_notice_and_no_step():
    stay, hour = np.divmod(np.arange(1200), 4)
    onset = np.where(stay < 3, 0.0, np.where(stay % 3 == 0, 4.0, np.nan))
    pulse = np.random.default_rng(0).normal(80, 10, len(stay))
    rows = pl.DataFrame({"id": stay, "time": hour, "HR": pulse, "event_time": onset}).fill_nan(None)
    run = secondsite.train_regression(secondsite.describe_site(rows, horizon=2), resamples=0)
    assert any("under 11 stay(s) have the event by" in text for text in run.metrics["notices"])
    flow = {step["what"]: step["count"] for step in run.metrics["flow"]}
    assert flow["Left out: the event comes by the first step"] == "<11"
    assert flow["Found"] == flow["Read"] == "withheld"


def by_ward(events):
    """Rows with these numbers of events, by site and ward, and with 40 others in each."""
    cells = [
        site(f"h{at}", count + 40, count).with_columns(ward=pl.lit(f"w{ward}"))
        for (at, ward), count in np.ndenumerate(events)
        if count >= 0
    ]
    found = validated(None, *cells, by="ward", resamples=0).metrics
    return found, found["pooled_subgroups"]["sites"]["by"]["ward"]


def test_pooled_subgroups_come_before_those_of_one_site(undrawn):
    # The ward w1 is at one site only, where it is the next smallest beside a small count.
    found, pooled = by_ward([[3, 20, 50], [30, -1, 40], [25, -1, 35]])
    assert [group["with_event"] for group in pooled] == [58, 20, 125]
    for groups in found["subgroups"].values():
        assert [(g["patients"], g["with_event"]) for g in groups["ward"]] == [("withheld",) * 2] * 3


def test_a_withheld_count_at_one_site_does_not_follow_from_observed_expected(undrawn):
    found, pooled = by_ward([[3, 30], [25, 45]])
    assert [group["with_event"] for group in pooled] == [28, 75]
    for group in found["subgroups"]["h1"]["ward"]:
        assert set(group["measures"]) == {"auroc", "slope"}


def test_a_small_pooled_subgroup_has_no_difference_and_the_next_no_fraction(undrawn):
    _, (few, next_, large) = by_ward([[2, 12, 50], [3, 13, 60]])
    assert (few["with_event"], next_["with_event"], large["with_event"]) == ("<11", "withheld", 110)
    assert few["measures"] == few["difference"] == few["within_sites"] == {}
    assert set(next_["difference"]) == {"auroc", "observed_expected", "slope"}
    assert not denominators(next_["difference"])


def test_no_hidden_count_follows_from_all_the_sums_of_sites_and_groups_together(undrawn):
    # Each sum has two hidden terms or more, but the 4 links two blocks, and so would follow.
    linked = [[5, 6, 4, 50], [7, 8, 50, 50], [50, 50, 5, 7], [50, 50, 6, 8]]
    rng = np.random.default_rng(0)
    for events in (np.array(linked), *rng.choice([3, 7, 15, 30, 45], (5, 4, 3))):
        found, pooled = by_ward(events)
        sites = [f"h{at}" for at in range(len(events))]
        lines = [
            [
                *(g["with_event"] for g in found["subgroups"][name]["ward"]),
                *found["counts"][name]["patients_with_event"],
            ]
            for name in sites
        ]
        lines.append([*(group["with_event"] for group in pooled), 0])
        hidden = [
            at for at, count in np.ndenumerate(np.array(lines, object)) if isinstance(count, str)
        ]
        sums = np.array(
            [[at[axis] == k for at in hidden] for axis in (0, 1) for k in range(5)], float
        )
        assert (np.diag(np.linalg.pinv(sums) @ sums) < 0.999).all()  # 1 where a count is determined


def test_a_site_with_a_hidden_count_has_no_small_plot(tmp_path):
    sizes = {"few": (200, 7), "next": (210, 40), "a": (300, 90), "b": (310, 95), "c": (320, 99)}
    run = validated(tmp_path, *(site(name, *size) for name, size in sizes.items()), resamples=0)
    figure = (run.folder / "figures" / "site_calibration_1.svg").read_text()
    assert [name for name in sizes if f">{name}<" in figure] == ["a", "b", "c"]
