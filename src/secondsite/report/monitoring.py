"""Word and draw the report of `monitor`: its alarms, the calibration over time and the case mix."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from secondsite.disclosure import WITHHELD, shown
from secondsite.errors import listed
from secondsite.metrics.calibration import Calibration
from secondsite.monitoring.alarms import MOST_ALARMS, Alarm
from secondsite.monitoring.case_mix import CaseMix, Expectation, Shift
from secondsite.monitoring.dates import day_in_words
from secondsite.monitoring.history import About
from secondsite.monitoring.periods import Observed, OverTime, Performance
from secondsite.monitoring.updating import Course
from secondsite.report.canvas import COLOURS, GUIDE, as_percent, draw, label, point_style
from secondsite.report.page import MOST_SITE_ROWS, Cell, Figure, ReportTable, Row, Section
from secondsite.report.words import count_text, counted, joined, percent, suppression, with_interval
from secondsite.tables.durations import duration_words

MOST_DRAWN = 4  # outcomes
MOST_NAMED = 3  # alarms or inputs, in the summary
NO_BASELINE = (
    "Inputs cannot show that the baseline risk has changed: patients who look the same may have "
    "the outcome more or less often here. Only outcomes show that."
)
_RESULTS = [
    "Patients",
    "Observed",
    "Original risk",
    "Updated risk",
    "O/E, original",
    "O/E, updated",
]


@dataclass(frozen=True)
class Findings:
    """All that a run of `monitor` has found. A table of predictions has no case mix."""

    about: About
    course: Course | None  # None if the rows have no dates
    performance: Mapping[str, Performance]  # by outcome, as are the expectations
    expected: Mapping[str, Expectation]
    case_mix: CaseMix | None

    def date(self, day: int) -> str:
        return day_in_words(day, self.about.dated)

    def of(self, outcome: str) -> str:
        """Return words that name an outcome, unless it is the only one."""
        return "" if self.about.outcome.task == "binary" else f" for {outcome}"

    @property
    def alarms(self) -> list[Alarm]:
        return self.course.alarms if self.course else []

    @property
    def update(self) -> dict[str, Calibration]:
        """The latest update of each outcome, unless it would give a small count of events away."""
        lines = zip(
            self.about.outcome.names, self.course.latest if self.course else (), strict=False
        )
        return {name: line for name, line in lines if name in self.performance}

    @property
    def has_learned(self) -> bool:
        return bool(self.course and any(track.posterior for track in self.course.tracks))


def monitoring_sections(found: Findings) -> tuple[list[Section], ReportTable]:
    """Return the sections, of which the first is the summary, and the main table."""
    main = (
        _overall_table(found) if found.performance else _case_mix_table(found.case_mix, brief=True)
    )
    over_time = _over_time(found)
    summary = Section(
        "Summary",
        _summary(found),
        tables=[main] if main.rows else [],
        figures=over_time.figures[:1] if over_time else [],
        verdict=_verdict(found),
    )
    rest = _alarms(found), over_time, _subgroups(found), _case_mix(found), _expected(found)
    sections = [summary, *filter(None, rest), _methods(found)]
    if over_time:
        del over_time.figures[0]
    return sections, main


def monitoring_metrics(found: Findings) -> dict[str, Any]:
    """Return the keys of metrics.json."""

    def observed(one: Observed) -> dict[str, Any]:
        ratios = {"observed_expected": one.ratio(one.updated)}
        ratios["original_observed_expected"] = one.ratio(one.original)
        days = {"first": found.date(one.first), "last": found.date(one.last)}
        risks = {"mean_risk": one.updated, "original_mean_risk": one.original}
        return days | {"patients": one.patients, "observed": one.observed} | risks | ratios

    def over_time(one: OverTime) -> dict[str, Any]:
        return observed(one.whole) | {"periods": list(map(observed, one.periods))}

    def outcome(one: Performance) -> dict[str, Any]:
        groups = {
            c: {n: over_time(g) for n, g in each.items()} for c, each in one.subgroups.items()
        }
        losses = {"log_loss": one.updated_loss, "original_log_loss": one.original_loss}
        return over_time(one.everyone) | losses | {"subgroups": groups}

    def alarm(one: Alarm) -> dict[str, Any]:
        rest = {key: getattr(one, key) for key in ("kind", "outcome", "variable", "change")}
        return {"date": found.date(one.day), "since": found.date(one.since)} | rest

    course = found.course
    return {
        "site": found.about.site,
        "as_of": found.date(found.about.as_of) if course and found.expected else None,
        "update": found.update,
        "alarms": list(map(alarm, found.alarms)),
        "performance": {name: outcome(one) for name, one in found.performance.items()},
        "case_mix": found.case_mix,
        "expected": found.expected,
    }


def _verdict(found: Findings) -> str:
    alarms, site = found.alarms, found.about.site
    if alarms:
        chosen = sorted(alarms, key=lambda one: (one.kind != "input", one.day))[-MOST_NAMED:]
        each = [
            f"{_subject(found, one)} on {found.date(one.day)}" for one in alarms if one in chosen
        ]
        among = ", among them" * (len(alarms) > MOST_NAMED)
        raised = counted(len(alarms), "alarm")
        return f"Monitoring raised {raised} at {site}{among}: {joined(each)}."
    if found.has_learned:
        wholes = (one.everyone.whole for one in found.performance.values())
        ratios = [ratio for one in wholes if (ratio := one.ratio(one.original)).excludes(1)]
        ways = {"low" if (ratio.value or 0) > 1 else "high" for ratio in ratios}
        off = f"The original risks were too {' or too '.join(sorted(ways))}. " * bool(ways)
        return f"{off}Nothing changed enough over time at {site} to raise an alarm."
    return f"Too few outcomes are known at {site} to update the risks, so they are unchanged."


def _subject(found: Findings, alarm: Alarm) -> str:
    if alarm.kind == "input":
        return f"the input {alarm.variable}"
    cause = f" (likely variable: {alarm.variable})" if alarm.variable else ""
    return f"{alarm.kind}{found.of(alarm.outcome or '')}{cause}"


def _summary(found: Findings) -> list[str]:
    text = []
    for name, one in list(found.performance.items())[:MOST_DRAWN]:
        whole = one.everyone.whole
        before, after = (
            with_interval(whole.ratio(x), ".2f") for x in (whole.original, whole.updated)
        )
        change = one.updated_loss / one.original_loss - 1
        text.append(
            f"Observed/expected{found.of(name)} was {before} with the original risks, and {after} "
            "with risks that were updated from only the outcomes known before each patient's date. "
            f"The log loss {'rose' if change > 0 else 'fell'} by {abs(change):.1%}."
        )
    if found.update:
        text.append(_latest_update(found))
    elif found.has_learned:
        text.append(
            "The risks have been updated. Too few patients have the outcome, or lack it, for this "
            "report to show the update or how the risks did."
        )
    if found.course and found.course.history.is_labelled and found.expected:
        history = found.course.history
        if (history.due > found.about.as_of).any():
            text.append(
                f"Outcomes that are due after {found.date(found.about.as_of)} are not used yet. If "
                "the data was exported later than that, give its date as as_of."
            )
    text += _case_mix_sentences(found.case_mix) if found.case_mix else []
    if not found.performance:
        text += [
            _range(found, name, one) for name, one in list(found.expected.items())[:MOST_DRAWN]
        ]
        text.append(NO_BASELINE)
    return text


def _latest_update(found: Findings) -> str:
    score = "log cumulative hazard" if found.about.of_hazard else "logit"
    lines = list(found.update.items())[:MOST_DRAWN]
    each = (f"{c.intercept:z.3f} + {c.slope:.3f} × old {score}{found.of(n)}" for n, c in lines)
    return f"The latest update is: new {score} = {'; '.join(each)}."


def _results(one: Observed, limit: int) -> Row:
    ratios = (with_interval(one.ratio(risk), ".2f") for risk in (one.original, one.updated))
    risks = (f"{risk:.2%}" for risk in (one.original, one.updated))
    return [
        count_text(shown(one.patients, limit)),
        with_interval(one.observed, ".2%"),
        *risks,
        *ratios,
    ]


def _overall_table(found: Findings) -> ReportTable:
    rows: list[Row] = []
    for name, one in found.performance.items():
        whole = one.everyone.whole
        for which, risk, loss in (
            ("Original", whole.original, one.original_loss),
            ("Updated", whole.updated, one.updated_loss),
        ):
            observed, ratio = (
                with_interval(whole.observed, ".2%"),
                with_interval(whole.ratio(risk), ".2f"),
            )
            rows.append([which + found.of(name), observed, f"{risk:.2%}", ratio, f"{loss:.4f}"])
    header = ["Risks", "Observed", "Expected", "Observed/expected", "Log loss"]
    caption = "All the patients whose outcome is known, with 95% intervals"
    return ReportTable("overall", caption, header, rows, most_rows=MOST_SITE_ROWS)


def _alarms(found: Findings) -> Section | None:
    if not found.alarms:
        return None
    rows: list[Row] = [
        [
            found.date(one.day),
            one.kind + found.of(one.outcome or "") * bool(one.outcome),
            found.date(one.since),
            one.variable or "none stands out",
            one.change,
        ]
        for one in found.alarms
    ]
    header = ["Raised on", "Change in", "Patients since", "Likely variable", "What changed"]
    text = (
        "An alarm says that the latest patients differ from those before them. Look first for a "
        "new unit, assay, coding or way of recording the outcome. Updating mends a changed "
        "calibration, but not a wrong input or a lower AUROC."
    )
    table = ReportTable(
        "alarms", "Alarms, in order of date", header, rows, most_rows=MOST_SITE_ROWS
    )
    return Section("Alarms", [text], tables=[table])


def _period_rows(found: Findings, periods: Sequence[Observed], *first: str) -> Iterator[Row]:
    for one in periods:
        span = f"{found.date(one.first)} to {found.date(one.last)}"
        yield [*first, span, *_results(one, found.about.limits.min_cell_count)]


def _over_time(found: Findings) -> Section | None:
    if not found.performance:
        return None
    several, rows, figures = found.about.outcome.task != "binary", list[Row](), []
    for at, (name, one) in enumerate(found.performance.items()):
        rows += _period_rows(found, one.everyone.periods, *[name] * several)
        alarms = [a for a in found.alarms if a.kind != "input" and a.outcome in (None, name)]
        caption = (
            f"Observed against expected over time{found.of(name)}, before and after updating. The "
            "bands are 95% intervals."
        )
        plot = partial(_plot_over_time, found, one.everyone.periods, alarms)
        if at < MOST_DRAWN:
            figures.append(
                draw(f"over_time{f'_{at + 1}' * several}", caption, plot, 4.8, (1, 1), wide=True)
            )
    header = [*["Outcome"] * several, "Patients' dates", *_RESULTS]
    note = "O/E is observed/expected. Over 1, the risks are too low."
    table = ReportTable("periods", "By period", header, rows, note, most_rows=MOST_SITE_ROWS)
    return Section("Over time", tables=[table], figures=figures)


def _subgroups(found: Findings) -> Section | None:
    limit = found.about.limits.min_cell_count
    whole: list[Row] = []
    figures: list[Figure] = []
    too_few = set()
    for at, (outcome, one) in enumerate(found.performance.items()):
        for column, groups in one.subgroups.items():
            too_few |= set() if groups else {column}
            for name, group in groups.items():
                heading = f"{column}: {name}{found.of(outcome)}"
                whole.append([heading, *_results(group.whole, limit)])
            if groups and at == 0:
                caption = f"Observed/expected{found.of(outcome)} by {column}, with 95% intervals."
                plot = partial(_plot_subgroups, found, groups)
                figures.append(draw(f"subgroups_{len(figures) + 1}", caption, plot, columns=2))
    if not (whole or too_few):
        return None
    text = ["One update serves all the subgroups, so it cannot mend a difference between them."]
    text += [
        f"Too few patients have the outcome for subgroups by {listed(sorted(too_few))}."
    ] * bool(too_few)
    header, note = ["Subgroup", *_RESULTS], "metrics.json has each subgroup's periods."
    table = ReportTable("subgroups", "By subgroup", header, whole, note, most_rows=MOST_SITE_ROWS)
    return Section("Subgroups", text, tables=[table] * bool(whole), figures=figures)


def _clock(found: Findings, days: Any) -> np.ndarray:
    return np.array(days, "datetime64[D]" if found.about.dated else int)


def _middles(found: Findings, periods: Sequence[Observed]) -> np.ndarray:
    return _clock(found, [(one.first + one.last) // 2 for one in periods])


def _time_axis(found: Findings, axes: Any, periods: Sequence[Observed]) -> None:
    from matplotlib import dates

    axes.set_xlabel("Patients' date" if found.about.dated else "Patients' day")
    margin = max(1, (periods[-1].last - periods[0].first) // 50)
    axes.set_xlim(*_clock(found, [periods[0].first - margin, periods[-1].last + margin]))
    if found.about.dated:
        axes.xaxis.set_major_locator(locator := dates.AutoDateLocator(minticks=3, maxticks=7))
        axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))


def _banded(axes: Any, x: np.ndarray, estimates: Sequence[Any], **style: Any) -> None:
    values, lower, upper = np.array([(e.value, e.lower, e.upper) for e in estimates]).T
    axes.plot(x, values, **style)
    if len(x) > 1:
        axes.fill_between(x, lower, upper, color=style["color"], alpha=0.15, linewidth=0)
    else:
        axes.vlines(x, lower, upper, color=style["color"])


def _ratio_axis(axes: Any) -> None:
    axes.axhline(1, **GUIDE)
    axes.set_yscale("log")
    low, high = axes.get_ylim()
    ticks = (
        [0.2, 0.3, 0.5, 0.7, 0.85, 1, 1.2, 1.5, 2, 3, 5]
        if high / low < 10
        else [0.01, 0.1, 0.25, 0.5, 1, 2, 4, 10, 100]
    )
    axes.set_yticks(shown := [t for t in ticks if low <= t <= high], [f"{t:g}" for t in shown])
    axes.minorticks_off()
    axes.set_ylabel("Observed/expected")


def _plot_over_time(
    found: Findings, periods: Sequence[Observed], alarms: Sequence[Alarm], top: Any, bottom: Any
) -> None:
    x = _middles(found, periods)
    _banded(
        top, x, [one.observed for one in periods], color=COLOURS[-1], marker=".", label="Observed"
    )
    for at, (name, risks) in enumerate(
        {
            "Updated risks": [one.updated for one in periods],
            "Original risks": [one.original for one in periods],
        }.items()
    ):
        top.plot(x, risks, label=name, **point_style(at))
        _banded(bottom, x, list(map(Observed.ratio, periods, risks)), **point_style(at))
    for at, since in enumerate(_clock(found, [alarm.since for alarm in alarms])):
        for axes in (top, bottom):
            entry = None if at or axes is bottom else "Onset of a change"
            axes.axvline(since, color=COLOURS[3], linestyle=":", label=entry)
    top.set_ylim(0)
    top.set_ylabel("Risk")
    as_percent(top.yaxis)
    _ratio_axis(bottom)
    _time_axis(found, bottom, periods)


def _plot_subgroups(found: Findings, groups: Mapping[str, OverTime], left: Any, right: Any) -> None:
    right.sharey(left)
    for axes, title in ((left, "Original"), (right, "Updated")):
        for at, (name, group) in enumerate(groups.items()):
            ratios = [one.ratio(getattr(one, title.lower())) for one in group.periods]
            _banded(
                axes,
                _middles(found, group.periods),
                ratios,
                label=label(name) if axes is left else None,
                **point_style(at),
            )
        axes.set_title(f"{title} risks", size=10)
    for axes in (left, right):
        _ratio_axis(axes)
        _time_axis(found, axes, [group.whole for group in groups.values()])


def _points(effect: float | None) -> str:
    return "" if effect is None else f"{100 * effect:z.2g}" if abs(effect) >= 1e-4 else "0"


def _case_mix_sentences(mix: CaseMix) -> list[str]:
    parts = []
    if different := [one for one in mix.shifts if one.differs]:
        each = [
            f"{one.name} {'raises' if effect > 0 else 'lowers'} it by {_points(abs(effect))}"
            for one in different[:MOST_NAMED]
            if (effect := one.effect) and abs(effect) >= 1e-4
        ]
        parts.append(
            "These patients differ from those that the model learned from in "
            f"{listed((one.name for one in different), 8)}."
            + f" For the mean risk, in percentage points: {joined(each)}."
            * bool(each)
        )
    elif any(one.difference is not None for one in mix.shifts):
        parts.append(
            "No input that could be compared differs clearly from what the model learned from."
        )
    elif mix.shifts:
        parts.append(
            "The inputs cannot be compared with those of development, which the model does not "
            "describe."
        )
    if lacking := [one.name for one in mix.shifts if one.lacking]:
        parts.append(f"The site lacks {listed(lacking, 10)}.")
    if mix.outside not in (None, WITHHELD):
        parts.append(
            f"Of {mix.patients:,} patients, {count_text(mix.outside or 0)} have an input outside "
            "what the model has seen."
        )
    return [" ".join(parts)] if parts else []


def _case_mix_table(mix: CaseMix | None, *, brief: bool = False) -> ReportTable:
    def row(one: Shift) -> Row:
        form = "{:g}" if one.level is None else "{:.0%}"
        values = ("" if x is None else form.format(x) for x in (one.learned, one.here))
        gap = "" if one.difference is None else f"{one.difference:z.2f}"
        return [
            one.name if one.level is None else f"{one.name} = {one.level}",
            *values,
            "not recorded" if one.lacking else Cell(gap, "differs" * one.differs),
            _points(one.effect),
            count_text(one.missing),
            "" if one.outside is None else count_text(one.outside),
        ]

    shifts = [one for one in (mix.shifts if mix else []) if not brief or one.differs or one.lacking]
    header = ["Input", "Learned", "Here", "Difference, SD", "Effect, points", "Missing", "Outside"]
    note = (
        "A number shows its median, and a category the share of the level that differs most. The "
        "effect is on the mean risk, in percentage points. The last two columns count patients."
    )
    name, caption = (
        ("differences", "Inputs that differ") if brief else ("case_mix", "All the inputs")
    )
    return ReportTable(
        name,
        caption,
        header,
        list(map(row, shifts[: 10 if brief else None])),
        note,
        most_rows=MOST_SITE_ROWS,
    )


def _case_mix(found: Findings) -> Section | None:
    if not ((mix := found.case_mix) and mix.shifts):
        return None
    text = (
        "This compares the rows of this run with what the model's file keeps of its development. "
        "An input's effect is how far the mean risk would fall if that input alone had its learned "
        "distribution. A shift is no fault: the model is meant to give sicker patients higher "
        "risks. The file holds no range that rests on a few patients, so a few lie outside it at "
        "any site."
    )
    return Section("Case mix", [text], tables=[_case_mix_table(mix)])


def _range(found: Findings, name: str, one: Expectation) -> str:
    source = (
        f"its spread across {one.measured_at:,} sites"
        if one.measured_at
        else "the usual spread of models, since its own was not measured"
    )
    needs = [
        f"to within {margin:.0%} takes about {counted(events, 'event')}"
        for margin, (_, events) in one.needed.items()
        if events
    ]
    ratios, slopes = (
        "{:.2f} and {:.2f}".format(*ends) for ends in (one.observed_expected, one.slope)
    )
    text = (
        f"The mean risk{found.of(name)} is {percent(one.mean_risk)}. Before any outcome, expect "
        f"observed/expected between {ratios}, and a calibration slope between {slopes}. That would "
        f"hold at 95% of new sites, from {source}."
    )
    return text + f" To know observed/expected {', and '.join(needs)}." * bool(needs)


def _expected(found: Findings) -> Section | None:
    if not (found.performance and found.expected):
        return None
    each = [_range(found, name, one) for name, one in list(found.expected.items())[:MOST_DRAWN]]
    return Section("What was to be expected", [*each, NO_BASELINE], folded=True)


def _methods(found: Findings) -> Section:
    about, text = found.about, suppression(found.about.limits.min_cell_count)
    if wait := max(about.delay or 0, about.horizon or 0):
        text.insert(
            0,
            f"An outcome counted as known {duration_words(wait)} after its risk, whether or not it "
            "was an event, so that early events did not bias the update."
            + " Patients lost to follow-up were allowed for by inverse probability weights."
            * bool(about.horizon),
        )
    if found.course:
        text[:0] = [
            "The intercept and the slope were updated by dynamic logistic regression, in batches "
            "of whole days. They started from the spread of the model's calibration across sites, "
            "were allowed to drift, and were averaged with no update by how well each had "
            "predicted.",
            "After each batch, the latest patients were compared with those since the last alarm: "
            "in the odds of the outcome beside the original risks, in the AUROC, and in each "
            f"input's histogram. Each of those can raise at most {MOST_ALARMS} alarms.",
        ]
    return Section("Methods", text, folded=True)
