"""The page of one patient, for a clinician. It shows patients, so it is never part of a report."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np
import polars as pl

from secondsite.errors import InputError, listed, suggestion
from secondsite.forecasting.average import RISK
from secondsite.forecasting.forecast import ASSUMPTIONS, SiteForecast
from secondsite.learners.card import Card
from secondsite.learners.twin.paths import RARE
from secondsite.learners.variables import Variable, decimals_for
from secondsite.report.development import risk_cautions
from secondsite.report.explanation import calibrated_contributions
from secondsite.report.page import (
    Cell,
    Page,
    ReportTable,
    Row,
    Section,
    closing_sections,
    rendered,
)
from secondsite.report.patient_record import Columns, PatientRecord, decimals_of, number, with_unit
from secondsite.report.words import counted, joined
from secondsite.sites.records.dictionary import DOSE
from secondsite.sites.records.levels import Level, variable_of
from secondsite.sites.records.stays import VISIT
from secondsite.sites.records.visits import PHOTOGRAPH

MAX_CHARTS = 20  # origins on one page
MOST_CHARTED, MOST_LISTED, MOST_DRIVERS, MOST_NAMED = 7, 15, 6, 3  # variables
LEAST_CONTRIBUTION = 0.05  # to the logit, which moves a small risk by a twentieth
LEAST_DOSE = 0.05  # as a share of the usual dose
NO_CLEAR_DIFFERENCE = "no clear difference"
USUAL_CARE = "Care is taken to go on as it did for similar patients in the training data."


def require_chartable(charted: Sequence[str], ids: pl.Series) -> None:
    """Refuse to chart a stay that has none of the origins' `ids`, or too many origins."""
    if not charted:
        return
    known = ids.unique(maintain_order=True)
    if absent := [name for name in charted if name not in known]:
        hint = suggestion(absent[0], known.head(2000))
        raise InputError(f"`chart='{absent[0]}'` is not among the stays that are forecast. {hint}")
    if (charts := ids.is_in(charted).sum()) > MAX_CHARTS:
        raise InputError(
            f"`chart` would draw {charts:,} origins, and the limit is {MAX_CHARTS}. "
            "Name fewer stays or times."
        )


@dataclass(frozen=True)
class PatientPage(Page):
    """A page for each origin, one after another. Its own sections close them all."""

    origins: list[Page] = field(default_factory=list)

    def html(self) -> bytes:
        return rendered("patient.html", page=self).encode()


def patient_page(prepared: SiteForecast, forecast: pl.DataFrame, ids: Sequence[str]) -> PatientPage:
    """Return the page of each origin of the stays in `ids`. `forecast` is forecast.csv."""
    twin, stays, pages = prepared.twin, prepared.stays, []
    units = {entry.variable.casefold(): entry.unit for entry in prepared.dictionary if entry.unit}
    for name in ids:
        chosen, places = (stays.ids == name).to_numpy(), (prepared.keys["id"] == name).arg_true()
        stay, origins = stays.select(chosen), prepared.rows[places] - stays.offsets[chosen.argmax()]
        risks = twin.risks(stay)
        found = calibrated_contributions(twin, stay, np.isin(np.arange(len(risks)), origins))
        for place, origin, parts in zip(places, origins.tolist(), found.values, strict=True):
            record = PatientRecord(twin, stay, origin, risks, units)
            rows = forecast.join(prepared.keys[place], ["id", "time"], "semi")
            sizes = dict(zip(found.variables, parts.tolist(), strict=True))
            pages.append(_page(record, _Outlook(record, prepared, place, rows), sizes))
    title = pages[0].title if len(pages) == 1 else f"Forecasts for {listed(ids)}"
    return PatientPage(title, closing_sections(), prepared.simulated, origins=pages)


def _page(record: PatientRecord, outlook: "_Outlook", sizes: dict[str, float]) -> Page:
    """`sizes` has each variable's contribution to the logit at the origin."""
    twin, stay, now = record.twin, record.stay, record.moment(record.origin)
    ranked = sorted(sizes, key=lambda name: -abs(sizes[name]))
    drivers = {n: sizes[n] for n in ranked[:MOST_DRIVERS] if abs(sizes[n]) >= LEAST_CONTRIBUTION}
    sections = [_record_section(record, ranked, outlook.planned)]
    verdict, text = "This twin has learned no risk, so the page shows only measurements.", []
    limitations = outlook.cautions()
    if twin.knows_outcome:
        risk, threshold = float(record.risks[record.origin]), twin.card.alarm_threshold
        verdict = (
            f"At {now}, the risk of {_outcome(twin.card)} is {_chance(risk)}. "
            f"{_against_threshold(risk, threshold)}"
        )
        text = [" ".join([*_without_horizon(record), *_leading(record, drivers)])]
        sections += [_risk_section(record), _drivers_section(record, drivers)]
        limitations += risk_cautions(twin, ()) + _risk_limitations(record)
    text = [*filter(None, text), *outlook.summary()]
    summary = Section("Summary", text, verdict=verdict, limitations=limitations)
    title = f"{outlook.kind} for {stay.unit} {stay.ids[0]}, from {now}"
    return Page(title, [summary, *sections, *outlook.sections(ranked)])


def _outcome(card: Card) -> str:
    """Name the event as the data does, with its horizon if it has one."""
    event = f"“{card.event}”" if card.event else "the event"
    if not (horizon := card.horizon):
        return event
    return f"{event} within {horizon}" if " " in horizon else f"{event} by the time {horizon}"


def _without_horizon(record: PatientRecord) -> list[str]:
    """Say what the risk means if no horizon does."""
    if (card := record.twin.card).horizon:
        return []
    if (card.target or record.stay.target).kind == "stay":
        return [f"The outcome is that of the whole {record.stay.unit}, with no fixed horizon."]
    return ["The outcome is the data's label at each time, and its horizon is not stated."]


def _subject(record: PatientRecord, name: str) -> str:
    """Name a driver. It is a treatment's record that moves the risk, and not the treatment."""
    if name in map(variable_of, record.twin.treatments):
        return f"the record of {name}"
    return "what the photographs show" if name == PHOTOGRAPH and record.twin.images else name


def _leading(record: PatientRecord, drivers: dict[str, float]) -> list[str]:
    found = []
    for verb, sign in (("raised", 1), ("lowered", -1)):
        if names := [_subject(record, name) for name, size in drivers.items() if sign * size > 0]:
            found.append(f"{verb} most by {joined(names[:MOST_NAMED])}")
    return [f"The model's risk is {'. It is '.join(found)}."] * bool(found)


def _chance(risk: float) -> str:
    if not 0.001 <= risk <= 0.99:
        return "under 0.1%" if risk < 0.5 else "over 99%"
    return f"{100 * risk:.{int(risk < 0.0995)}f}%"


def _against_threshold(risk: float, threshold: float | None) -> str:
    if threshold is None:
        return "The model has no alarm threshold."
    side = "below" if risk < threshold else "at or above" if risk == threshold else "above"
    just = "just " * (_chance(risk) == _chance(threshold) and 0.001 <= risk <= 0.99)
    return f"That is {just}{side} the alarm threshold of {_chance(threshold)}."


def _risk_limitations(record: PatientRecord) -> list[str]:
    """Say where the risk at this origin is not the one that the model was checked on."""
    twin, stay, found = record.twin, record.stay, []
    if when := (twin.card.target or stay.target).words.partition(", judged at ")[2]:
        if stay.cutoffs is None or stay.cutoffs[0] != record.origin + 1:
            found.append(f"The risk and its threshold were set for {when}, and are rough here.")
    elif stay.cutoffs is not None and record.origin >= stay.cutoffs[0]:
        found.append("The record has an event before this time, so the risk no longer applies.")
    if (flags := twin.flags(stay)) is not None and flags[record.origin]:
        found.append("The record has a blank or a category that the model has not learned from.")
    return found


def _in_order(record: PatientRecord, names: Sequence[str]) -> list[Columns]:
    """Return the variables that the record has so far, in the order of these names."""
    place = {name.casefold(): at for at, name in reversed(list(enumerate(names)))}
    had = [columns for columns in record.variables if len(record.seen(columns))]
    return sorted(had, key=lambda c: place.get(variable_of(c[0].name).casefold(), len(names)))


def _latest(record: PatientRecord, columns: Columns) -> Cell:
    """Return a variable's last value, with its time unless the variable never changes."""
    row, first = record.seen(columns)[-1], columns[0]
    timed = first.treatment or any(variable.dynamic for variable in columns)
    value = record.stated(columns, record.values(columns)[row])
    return Cell(value, f"at {record.moment(row)}" * timed)


def _record_section(record: PatientRecord, ranked: Sequence[str], planned: list[str]) -> Section:
    """Show the variables that move the risk most, and first the treatments of the plans."""
    had, rows = _in_order(record, [*planned, *ranked]), list[Row]()
    given = [columns for columns in had if columns[0].treatment]
    measured = [columns for columns in had if not columns[0].treatment]
    for columns in measured[:MOST_LISTED]:
        first = columns[0]
        is_number = not isinstance(first.name, Level) and first.mean is None
        typical = record.amount(first.name, first.centre) if is_number else ""
        rows.append([variable_of(first.name), _latest(record, columns), typical])
    note = "A typical value is the median in the model's training data, and no reference range."
    if len(measured) > MOST_LISTED:
        note += f" These are the {MOST_LISTED} of {len(measured)} that move the risk most."
    table = ReportTable("", "The latest values", ["Variable", "Latest", "Typical"], rows, note)

    steps = counted(record.origin + 1, "visit")
    if record.stay.clock.step != VISIT:
        steps = f"{counted(record.origin + 1, 'step')} of {record.duration(record.gap)}"
    items = [
        f"Treatment with {variable_of(columns[0].name)} is recorded at "
        f"{len(record.seen(columns)):,} of them. The latest was {_latest(record, columns)}."
        for columns in given[:MOST_LISTED]
    ]
    known = {variable_of(c[0].name) for c in record.variables if c[0].treatment}
    if never := sorted(known - {variable_of(columns[0].name) for columns in given}):
        items.append(f"The record has no dose of {listed(never, MOST_LISTED)}.")
    photographs, taken = record.photographs()
    text = [f"The record has {steps}, from {record.moment(0)} on."]
    if photographs:
        some = f", of which {len(photographs)} of {taken} are shown," * (len(photographs) < taken)
        text.append(f"The visits and their photographs{some} follow the charts.")
    changing = [columns for columns in measured if any(v.dynamic for v in columns)]
    figures = record.course([*changing[:MOST_CHARTED], *given[:MOST_CHARTED]]) + photographs
    return Section("The record so far", text, items, [table] * bool(rows), figures)


def _risk_section(record: PatientRecord) -> Section:
    card, risks = record.twin.card, record.risks[: record.origin + 1]
    text = [f"Each point is the risk of {_outcome(card)}, from the record up to then."]
    if len(risks) > 1:
        peak = int(risks.argmax())
        text.append(f"It was highest at {record.moment(peak)}, at {_chance(risks[peak])}.")
    if (threshold := card.alarm_threshold) is not None:
        alarms = risks >= threshold
        if alarms[-1]:
            since = record.moment(np.r_[-1, np.flatnonzero(~alarms)][-1] + 1)
            text.append(f"It has been at or above the alarm threshold since {since}.")
        elif alarms.any():
            last = record.moment(np.flatnonzero(alarms)[-1])
            text.append(f"It was last at or above the alarm threshold at {last}.")
        else:
            text.append("It has never reached the alarm threshold.")
    figure = record.risk_figure(f"The risk of {_outcome(card)}.")
    return Section("The risk over time", [" ".join(text)], figures=[figure])


def _drivers_section(record: PatientRecord, drivers: dict[str, float]) -> Section:
    had = {variable_of(c[0].name): c for c in _in_order(record, [])}
    risk, items = float(record.risks[record.origin]), []
    for name, size in drivers.items():
        latest = f" (latest: {_latest(record, had[name])})" if name in had else ""
        without = risk / (risk + (1 - risk) * np.exp(size))
        items.append(
            f"{'Raised' if size > 0 else 'Lowered'} by {_subject(record, name)}{latest}. "
            f"Without it, the model would say {_chance(without)}."
        )
    text = (
        f"The model says {_chance(risk)}. Each variable was hidden in turn, as if it had never "
        "been recorded, to see how far that moves. This describes the model, and not causes: a "
        "treatment can seem to raise the risk because it is given to sicker patients."
    )
    return Section("What drives the risk", [text], items or ["No single variable moves it much."])


def difference_words(row: dict[str, float], unit: str, scale: float = 1.0) -> Cell:
    """Word a row's difference. One whose interval includes zero is not stated as a number."""
    size, low, high = (scale * row[f"difference{end}"] for end in ("", "_lower", "_upper"))
    if low == high == 0:
        return Cell("no difference")
    clear, decimals = low > 0 or high < 0, decimals_for(max(-low, high))
    if clear:  # the nearer end must not be rounded to zero
        decimals = max(decimals, decimals_for(min(abs(low), abs(high))) - 1)
    ends = (f"{'+' * (round(end, decimals) > 0)}{number(end, decimals)}" for end in (low, high))
    interval = f"95% interval {' to '.join(ends)}"
    if not clear:
        return Cell(NO_CLEAR_DIFFERENCE, f"({with_unit(interval, unit)})")
    amount = with_unit(number(abs(size), decimals), unit)
    return Cell(f"{amount} {'higher' if low > 0 else 'lower'}", f"({interval})")


def _name_of(variable: Variable) -> str:
    """Name a variable as the forecast does, so that none is taken for the risk."""
    return f"{variable.name} (measured)" if variable.name.casefold() == RISK else variable.name


class _Outlook:
    """The forecast from one origin, which is at `place` among all, with its `rows`."""

    def __init__(
        self, record: PatientRecord, prepared: SiteForecast, place: int, rows: pl.DataFrame
    ) -> None:
        self.record, self.request = record, (request := prepared.request)
        self.rows = {name: part for (name,), part in rows.group_by("variable")}
        self.plans = [p[:, place] for p in (request.plan, request.against) if p is not None]
        # A counterfactual without a plan only replays the record, and compares nothing.
        self.compares = not np.isnan(self.plans).all()
        self.plans = self.plans[: 1 + self.compares]
        self.kind, self.usual = "What-if" if self.compares else "Forecast", "usual care"
        if request.counterfactual:
            self.kind, self.usual = "Counterfactual", "the care given"
        # The hours from the origin to each step
        self.ahead = record.gap * np.arange(1, len(request.plan) + 1)
        if request.ahead is not None:
            recorded = self.rows[RISK]["ahead"].to_numpy() * request.time_unit
            self.ahead = recorded if request.counterfactual else request.ahead
        self.end = record.duration(self.ahead[-1])
        self.places = {name: at for at, name in enumerate(record.twin.treatments)}
        self.treatments = [columns for columns in record.variables if columns[0].treatment]
        self.planned = [
            variable_of(columns[0].name)
            for columns in self.treatments
            if any(not np.isnan(self._doses(plan, columns)).all() for plan in self.plans)
        ]
        self.names = [*map(self._name, self.plans, ("the plan", "the other plan"))]

    def _name(self, plan: np.ndarray, otherwise: str) -> str:
        """Call a plan by what it does, if that is one choice throughout."""
        choices = {
            self._choice(columns, doses)
            for columns in self.treatments
            if variable_of(columns[0].name) in self.planned
            for doses in self._doses(plan, columns)
        }
        if np.isnan(plan).all():
            return self.usual
        return choices.pop() if len(choices) == 1 else otherwise

    def _doses(self, plan: np.ndarray, columns: Columns) -> np.ndarray:
        return plan[:, [self.places[variable.name] for variable in columns]]

    def _choice(self, columns: Columns, doses: np.ndarray) -> str:
        """Word what a plan does with one treatment at one step."""
        name = columns[0].name
        if np.isnan(doses).any():
            how = "it was given" if self.request.counterfactual else "usual"
            return f"{variable_of(name)} as {how}"
        if not doses.any():
            return f"no {variable_of(name)}"
        if isinstance(name, Level):
            return f"{variable_of(name)} “{self.record.stated(columns, int(doses.argmax()))}”"
        repeated = self.record.given(name) == DOSE and self.record.stay.clock.step != VISIT
        every = f" every {self.record.duration(self.record.gap).removeprefix('1 ')}" * repeated
        return f"{name} at {self.record.dose(name, doses[0])}{every}"

    def _care(self, plan: np.ndarray, most: float = np.inf) -> str:
        """Word a whole plan: each treatment that it sets, and up to `most` of its doses in turn."""
        courses = []
        for columns in self.treatments:
            if np.isnan(doses := self._doses(plan, columns)).all():
                continue
            runs, steps = [], 0
            for words, run in groupby(self._choice(columns, row) for row in doses):
                start, steps = np.r_[0, self.ahead][steps], steps + len(list(run))
                runs.append(f"{words} for {self.record.duration(self.ahead[steps - 1] - start)}")
            many = f"{variable_of(columns[0].name)} at the changing doses that are listed below"
            courses.append(", then ".join(runs) if len(runs) <= most else many)
        if 0 < len(courses) < len(self.treatments):
            courses.append(f"otherwise {self.usual}")
        return "; ".join(courses) or self.usual

    def _expected(self, columns: Columns, which: int) -> str:
        """Word the mean dose of a treatment that one of the plans leaves to usual care, unless it
        is next to none."""
        means = [
            (rows["mean"] - (rows["difference"] if which else 0)).to_numpy().mean()
            for rows in (self._rows(variable) for variable in columns)
        ]
        if isinstance(name := columns[0].name, Level):
            word = self.record.stated(columns, means.index(max(means)))
            return f"{variable_of(name)} “{word}” {max(means):.0%} of the time"
        if abs(means[0]) <= LEAST_DOSE * columns[0].spread:
            return ""
        return f"{name} at {self.record.dose(name, float(f'{means[0]:.3g}'))}"

    def _rows(self, variable: Variable | None) -> pl.DataFrame:
        return self.rows[_name_of(variable) if variable else RISK]

    def _results(self, variable: Variable | None) -> list[Cell]:
        """Return the last step's forecast with its interval, the other plan's, and the difference.

        No `variable` stands for the risk.
        """
        record, last = self.record, self._rows(variable).row(-1, named=True)

        def written(value: float) -> str:
            if variable is None:
                return _chance(value)
            return record.amount(variable.name, value, decimals_of(variable))

        ends = (
            number(last[end], decimals_of(variable)) if variable else _chance(last[end])
            for end in ("lower", "upper")
        )
        cells = [Cell(written(last["mean"]), f"(90% interval {' to '.join(ends)})")]
        if self.compares:
            unit = record.unit(variable.name) if variable else "%"
            unit = "percentage points" if unit == "%" else unit
            cells.append(Cell(written(last["mean"] - last["difference"])))
            cells.append(difference_words(last, unit, 1 if variable else 100))
        return cells

    def _is_clear(self, variable: Variable | None) -> bool:
        last = self._rows(variable).row(-1, named=True)
        return self.compares and (last["difference_lower"] > 0 or last["difference_upper"] < 0)

    def _forecast(self, ranked: Sequence[str] = ()) -> list[Variable]:
        """Return the numbers that change and that the record has, with clear differences first."""
        firsts = (columns[0] for columns in _in_order(self.record, ranked))
        found = [v for v in firsts if v.dynamic and not (v.treatment or isinstance(v.name, Level))]

        def effect(variable: Variable) -> float:
            clear = self._is_clear(variable)
            return abs(self._rows(variable)["difference"][-1]) / variable.spread if clear else 0

        return sorted(found, key=effect, reverse=True)

    def summary(self) -> list[str]:
        text, variables, risky = [], self._forecast(), self.record.twin.knows_outcome
        will = "would have been" if self.request.counterfactual else "is expected to be"
        if not self.compares:
            shown = [None] if risky else variables[:MOST_NAMED]
            found = [
                f"{_name_of(v) if v else 'the risk'} {will} {self._results(v)[0]}" for v in shown
            ]
            return [f"After {self.end} of {self.usual}, {joined(found)}."] * bool(found)
        one, other = (self._care(plan, MOST_NAMED) for plan in self.plans)
        text.append(f"The plan is {one}. It is compared with {other}.")
        # The risk gets a paragraph, as do the measurements if they are very few.
        for variable in [None] * risky + variables * (len(variables) < MOST_NAMED):
            first, second, difference = self._results(variable)
            result = "That is" if self._is_clear(variable) else "There is"
            text.append(
                f"After {self.end}, {_name_of(variable) if variable else 'the risk'} {will} "
                f"{first.text} with {self.names[0]}, against {second} with {self.names[1]}. "
                f"{result} {difference}."
            )
        if len(variables) < MOST_NAMED:
            return text
        clear, more = [variable for variable in variables if self._is_clear(variable)], []
        if named := [f"{_name_of(v)} {self._results(v)[-1].text}" for v in clear[:MOST_NAMED]]:
            more.append(f"After {self.end}, the model expects the plan to make {joined(named)}.")
        if others := [_name_of(variable) for variable in clear[MOST_NAMED:]]:
            more.append(f"The difference is clear for {listed(others)} too.")
        if unclear := [_name_of(variable) for variable in variables if variable not in clear]:
            more.append(f"There is {NO_CLEAR_DIFFERENCE} in {listed(unclear, 8)}.")
        return [*text, " ".join(more)]

    def cautions(self) -> list[str]:
        if not self.compares:
            return []
        found = [
            "The comparison assumes that the record holds everything that guided treatment. It "
            "is an estimate from past patients, and not advice."
        ]
        if (rare := self.rows[RISK]["rare"].to_numpy() > 0).any():
            since = f"after {self.record.duration(self.ahead[rare.argmax() - 1])}"
            found.insert(
                0,
                f"This care is rare {since if rare.argmax() else 'from the start'}: one of the two "
                f"plans makes a choice that under {RARE:.0%} of similar patients received. "
                "Distrust the forecast and the difference from there on.",
            )
        return found

    def sections(self, ranked: Sequence[str]) -> list[Section]:
        record, twin, variables = self.record, self.record.twin, self._forecast(ranked)
        names = [f"With {name}" for name in self.names]
        shown: list[Variable | None] = [None] * twin.knows_outcome
        shown += variables[:MOST_LISTED]
        risk = f"Risk of {_outcome(twin.card)}"
        rows: list[Row] = [[_name_of(v) if v else risk, *self._results(v)] for v in shown]
        note = "The forecast's CSV file has every variable at every step."
        if rough := [v.name for v in shown if v and v.name in twin.uncalibrated]:
            note += f" The intervals of {listed(rough)} are not calibrated."
        header = ["Variable", *names, *["Difference"] * self.compares]
        table = ReportTable("", f"After {self.end}", header, rows, note)
        below = " Below is the difference, with its 95% interval." * self.compares
        figures = [
            record.forecast_figure(
                f"{record.titled(v.name) if v else risk}.{below}",
                v,
                self._rows(v),
                self.ahead,
                names,
            )
            for v in shown[: MOST_CHARTED + 1]
        ]
        text, items = f"It looks {self.end} ahead from {record.moment(record.origin)}.", []
        if self.treatments:
            text += " A dose is what one row of the record would hold, at each step."
        for which, plan in enumerate(self.plans):
            left = [c for c in self.treatments if np.isnan(self._doses(plan, c)).all()]
            role = (
                ("The plan", "The comparison")[which] if self.compares else "The forecast assumes"
            )
            items.append(f"{role} {'is ' * self.compares}{self._care(plan)}.")
            if means := [words for columns in left if (words := self._expected(columns, which))]:
                items[-1] += f" On average, that gives {listed(means, MOST_LISTED, 100)}."
        forecast = Section("The forecast", [text], items, [table] * bool(rows), figures)
        return [forecast, Section("What the forecast assumes", items=self._assumed())]

    def _assumed(self) -> list[str]:
        items = [ASSUMPTIONS if self.request.against is not None else USUAL_CARE]
        if self.request.counterfactual:
            items.append(
                "A counterfactual replays what really followed, with only the doses changed."
            )
            if len(self.record.stay.time) - 1 - self.record.origin < len(self.ahead):
                end = self.record.moment(len(self.record.stay.time) - 1)
                items[-1] += f" The record ends at {end}, and from there on this is a what-if."
        return [
            *items,
            "The patient is taken to stay in care throughout, since the model foresees neither "
            "discharge nor death. A forecast risk is the one that the model would give then.",
        ]
