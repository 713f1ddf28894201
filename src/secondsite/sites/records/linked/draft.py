"""Write a `site.toml` to start from, for an unknown folder of tables."""

import json
import re
from pathlib import Path

import polars as pl

from secondsite.errors import listed
from secondsite.notices import keep_notices
from secondsite.sites.records.linked import guessing as guess
from secondsite.sites.records.linked.guessing import Sample
from secondsite.sites.records.linked.tables import Folder
from secondsite.sites.records.units import toml_key
from secondsite.tables.labels import PLAIN, canonical

MOST_VARIABLES, MOST_UNMAPPED = 20, 10  # of one table: those that are listed, and those offered
_EVENT = r"(?i)dead|died|death|expired|deceased"


@keep_notices(quietly=True)
def draft(path: Path, encoding: str | None) -> str | None:
    """Return a description with a guess for each table, or None if no table looks like stays."""
    samples = guess.samples_of(folder := Folder(path, encoding))
    if not (found := guess.stay_table(samples)):
        return None
    stays, stay_id = found
    joined, rest, joins = [stays], [own for own in samples if own is not stays], []
    for sample in sorted(rest, key=lambda own: -len(own.table)):
        pairs = [pair for pair in guess.matching(sample, joined) if sample.is_unique(pair[0])]
        if pairs and not (sample.times and sample.named(guess.VALUE)):
            joins += ["", "[[joins]]", *_keyed(sample, pairs[0]), *_static(sample)]
            joined.append(sample)
    rest = [own for own in rest if all(own is not other for other in joined)]
    measurements, used = [], list[str]()
    for sample in rest:
        if sample.times and (pairs := guess.matching(sample, joined)):
            pair = min(
                pairs,
                key=lambda pair: (pair[2] != stay_id, sample.table.cells[pair[0]].null_count()),
            )
            measurements += _measurements(sample, pair, rest, used)
    if not measurements:
        return None
    unused = [own.name for own in rest if own.name not in used]
    read = {own.table.source for own in samples}
    unused += [f"{file.name} (unreadable)" for file in folder.files if str(file) not in read]
    roles, settings = _roles(joined, stay_id)
    return "\n".join(
        [
            "# A starting site.toml: check each guess. See docs/guides/raw-tables.md.",
            *([f"# These tables are not used: {_comment(listed(unused, 30))}"] if unused else []),
            f"data = {_quoted(path.resolve().as_posix())}",
            'at = "24h"   # the hour at which the outcome is judged',
            *settings,
            "",
            "[columns]",
            *roles,
            "",
            "[stays]",
            f"file = {_quoted(stays.name)}",
            *_static(stays),
            *joins,
            *measurements,
        ]
    )


def _roles(joined: list[Sample], stay_id: str) -> tuple[list[str], list[str]]:
    """Return the lines of [columns], and the settings that they call for."""
    stays, found, settings = joined[0], {"id": stay_id}, []

    def first(role: str, columns: list[str]) -> None:
        if columns := [column for column in columns if column not in found.values()]:
            found[role] = columns[0]

    first("patient", [c for own in joined for c in own.named(guess.PATIENT)])
    dated = [column for column in stays.times if stays.is_dated(column)]
    dated.sort(key=stays.table.cells.columns.index)
    first("start", stays.named(guess.START, dated) or dated)
    ends = stays.named(guess.END, stays.times)
    first("end", stays.named("icu|unit", ends) or ends or dated)
    if "start" in found:
        first(
            "birth",
            [c for own in joined for c in own.named("birth|born|dob|geburt") if own.is_dated(c)],
        )
    if "end" in found and not stays.is_dated(found["end"]):
        settings.append(_time_unit(found["end"]))
    outcomes = [(o, c) for o in joined for c in o.named(guess.OUTCOME) if len(o.values(c)) == 2]
    if outcomes := sorted(outcomes, key=lambda pair: "hosp" not in pair[1].casefold()):
        sample, found["label"] = outcomes[0]
        if not {canonical(own) for own in sample.values(found["label"])} <= set(PLAIN):
            labels = sample.values(found["label"]).sort().to_list()
            events = [label for label in labels if re.search(_EVENT, label)]
            line = f"positive = {_quoted(events[0])}" if len(events) == 1 else '# positive = ""'
            settings.append(
                f"{line}   # the label of the event: {' or '.join(map(_quoted, labels))}"
            )
    roles = ("id", "patient", "start", "end", "birth", "label")
    return [f"{r} = {_quoted(found[r])}" if r in found else f'# {r} = ""' for r in roles], settings


def _static(sample: Sample) -> list[str]:
    """List only the age and the sex, since other columns may be known only after the outcome."""
    patterns = {"Age": "^(anchor)?age$|^alter$", "Sex": "^(sex|gender|geschlecht)$"}
    pairs = [f"{n} = {_quoted(c)}" for n, own in patterns.items() for c in sample.named(own)[:1]]
    columns = f"   # of {_comment(listed(sample.table.cells.columns, 12))}"
    return [
        f"variables = {{ {', '.join(pairs)} }}{columns}" if pairs else f"# variables = []{columns}"
    ]


def _keyed(sample: Sample, pair: tuple[str, Sample, str]) -> list[str]:
    key, _, theirs = pair
    on = [f"on = {_quoted(theirs)}"] if key.casefold() != theirs.casefold() else []
    return [f"file = {_quoted(sample.name)}", f"key = {_quoted(key)}", *on]


def _measurements(
    sample: Sample, pair: tuple[str, Sample, str], others: list[Sample], used: list[str]
) -> list[str]:
    """Describe a table of measurements, and add its name and its dictionary's to `used`."""
    time = sample.times[0]
    lines = ["", "[[measurements]]", *_keyed(sample, pair), f"time = {_quoted(time)}"]
    lines += [] if sample.is_dated(time) else [_time_unit(time)]
    free = [c for c in sample.table.cells.columns if c not in (*sample.times, pair[0])]
    repeated = [column for column in free if not sample.is_unique(column)]
    items = sample.named(guess.ITEM, repeated)
    values = [c for c in sample.named(guess.VALUE, free) if sample.numeric_share(c) > 0.3]
    values = [column for column in values if column not in items[:1]]
    if not (items and values):
        columns = [
            c for c in free if c not in sample.named(guess.KEY) and sample.numeric_share(c) > 0.9
        ]
        used += [sample.name] if columns else []
        return [*lines, f"variables = [{', '.join(map(_quoted, columns))}]"] if columns else []
    used.append(sample.name)
    item, value, names = items[0], values[0], {}
    lines += [f"item = {_quoted(item)}", f"value = {_quoted(value)}"]
    lines += [f"unit = {_quoted(column)}" for column in sample.named(guess.UNIT, free)[:1]]
    if found := guess.dictionary_for(sample, item, [own for own in others if own is not sample]):
        dictionary, code, name = found
        used.append(dictionary.name)
        names = dict(zip(dictionary.table.text(code), dictionary.table.text(name), strict=True))
        settings = {"file": dictionary.name, "item": code, "variable": name}
        lines.append(
            f"dictionary = {{ {', '.join(f'{k} = {_quoted(v)}' for k, v in settings.items())} }}"
        )
    return [*lines, "", *_variables(sample, item, value, names)]


def _variables(sample: Sample, item: str, value: str, names: dict[str, str]) -> list[str]:
    """List the commonest items that hold numbers, and offer the next ones in comments."""
    table = sample.table
    number = table.text(value).str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
    rows = pl.DataFrame({"item": table.text(item), "number": number}).drop_nulls("item")
    each = rows.group_by("item").agg(
        pl.len(), numbers=pl.count("number"), median=pl.median("number")
    )
    variables: dict[str, list[tuple[str, int, float]]] = {}
    spelled: dict[str, str] = {}
    for code, count, numbers, median in each.sort("len", "item", descending=True).rows():
        if 2 * numbers > count:
            name = (names.get(code) or code).replace("=", " ")
            variables.setdefault(spelled.setdefault(name.casefold(), name), []).append(
                (code, count, median)
            )
    ordered = sorted(variables.items(), key=lambda pair: -sum(own[1] for own in pair[1]))
    where = "" if sample.whole else f" of the first {len(table):,} rows"
    lines = [f"[measurements.variables]   # the commonest of {len(ordered):,} numeric items{where}"]
    for place, (name, items) in enumerate(ordered[: MOST_VARIABLES + MOST_UNMAPPED]):
        codes = ", ".join(_quoted(code) for code, _, _ in items)
        medians = listed(f"{own[2]:g}" for own in items)
        counts = f"{sum(own[1] for own in items):,} rows, median {medians}"
        mark = "# " if place >= MOST_VARIABLES else ""
        lines.append(f"{mark}{toml_key(name)} = [{codes}]   # {counts}")
    return lines


def _time_unit(column: str) -> str:
    units = {"sec": "seconds", "min|offset": "minutes", "day": "days"}
    unit = next((unit for own, unit in units.items() if re.search(own, column.casefold())), "hours")
    return f'time_unit = "{unit}"   # a guess from the name {_comment(column)}'


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _comment(text: str) -> str:
    """Keep a user's text within the one line of a comment."""
    return re.sub(r"[\x00-\x1f\x7f]", " ", text)
