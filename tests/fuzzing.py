"""Generate valid and damaged inputs for the readers, from a seed.

A valid input must be read, and give the values that were written. Any other input must give a
right result or a short `InputError`. The tests try a few seeds of each generator, and
benchmarks/fuzz.py tries many.
"""

import copy
import csv
import gzip
import io
import json
import math
import random
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
from builders import write

import secondsite
from secondsite.sites.records.reader import StayReader
from secondsite.storage.model_file import ModelFile, read_model_file
from secondsite.tables.reading import read_table

STORED = Path(__file__).parent / "release" / "version1"
MODELS = {"twin": "site.toml", "images": "photos", "pruned-head": "features.npz"}
MODELS |= {f"../version1-tables/{kind}": "site.toml" for kind in ("regression", "trees")}
MODELS["../version1-tables/cohort-regression"] = "../version1-tables/cohort.toml"
LONGEST_MESSAGE = 800
SNIPPETS = [b'"', b",", b";", b"\n", b"\r", b"\0", b"\t", b" ", b"=", b"[", b"-", b"\xff", b"1e400"]
SNIPPETS += [b"9" * 30, b"NaN", b"\xef\xbb\xbf", b"2024-02-30", b"'", b"\\", b"^.*$", b"[" * 3000]
NUMBERS = [0, -1, 1, 3, 1e-9, 1e-3, 0.3, 1e4, 1e9, 10**12, 1e300, math.inf, math.nan]
NAMES = ["HR", "hr", "Age", "Hour", "Stay", "Outcome", "fluids", "WBC", "*", "^.*$", "a=b", "", " "]
VALUES = [*NUMBERS, *NAMES, True, [], [[]], {}, [0, 1], "\0", ".", {"HR": "Age"}, {"min": 9}]
SPANS = [*NUMBERS, "1s", "15min", "999999d", "-2h", "47:30"]
ROLES = ["id", "time", "date", "label", "patient", "split", "site", "variable", "value", "start"]
ROLES += ["end", "event_time", "prediction_time"]
# For each key of site.toml, values of the right type, which pass the first checks.
SETTINGS = {
    **dict.fromkeys(["at", "horizon", "step", "length"], SPANS),
    **dict.fromkeys(["treatments", "rates", "categorical", "ignore", "name", "positive"], NAMES),
    **dict.fromkeys([*(f"columns.{role}" for role in ROLES), "rename.MAP", "rename.Age"], NAMES),
    **dict.fromkeys(["data", "static", "outcomes"], ("stays.csv", "site.toml", ".", "x" * 300)),
    **dict.fromkeys(["since", "before"], ("2020-01-01", "0001-01-01", "9999-12-31T23:59:59+01:00")),
    **dict.fromkeys(["missing", "units.HR", "units.Temp"], (*NUMBERS, "F to C", "to", "C")),
    **dict.fromkeys(["simulated", "day_first"], (True, False)),
    "time_unit": ["seconds", "minutes", "days"],
    "zone": ["UTC", "Europe/Paris", "+01:00"],
    "periods": [["2020-01-01"], ["2020-01-01", "2020-01-01"]],
    "ranges.MAP": [[low, high] for low in NUMBERS for high in NUMBERS],
    "filter.Age": [{"min": number} for number in NUMBERS],
    "filter.HR": [*NAMES, *({"max": number} for number in NUMBERS)],
}


# Six stays of ten hours each, with an event in the last two hours.
STAYS = (
    pl.read_csv(STORED / "stays.csv", infer_schema_length=None)
    .rename({"Stay": "id", "Hour": "time", "Outcome": "label"})
    .with_columns(label=pl.col("time") > 8)
)


@dataclass(frozen=True)
class Case:
    """A generated input. `check` reads it, and asserts that the result is right."""

    valid: bool
    check: Callable[[], None]


def outcome(generate, folder, seed):
    """Try one seed, and return "valid", or else whether the input was "read" or "refused"."""
    case = generate(folder, random.Random(seed))
    try:
        case.check()
    except secondsite.InputError as error:
        message = str(error)
    else:
        return "valid" if case.valid else "read"
    assert not case.valid, f"The valid input of seed {seed} was refused: {message}"
    assert len(message) < LONGEST_MESSAGE
    return "refused"


def damaged(content, rng, within=None):
    """Cut, repeat, insert or alter some bytes, all within the first `within` if that is given."""
    for _ in range(rng.choice([1, 1, 2, 5])):
        at = rng.randrange(min(within or len(content), len(content)) + 1)
        head, tail, span = content[:at], content[at:], rng.choice([1, 1, 3, 40])
        content = rng.choice(
            [
                head,
                head + tail[span:],
                head + tail[:span] + tail,
                head + rng.choice(SNIPPETS) + tail,
                *[head + rng.randbytes(1) + tail[1:]] * 2,
                head + bytes(byte ^ 1 << rng.randrange(3) for byte in tail[:1]) + tail[1:],
            ]
        )
    return content


def saved_table(folder, rng):
    """However a table is saved, its cells are read as they were."""
    count, scale = rng.randint(2, 30), rng.choice([1, 100, 1e5])
    ids = [f"{rng.randrange(999):03}" for _ in range(count)]
    numbers = [round(rng.uniform(-scale, scale), rng.choice([0, 1, 3])) for _ in range(count)]
    numbers = [math.nan if rng.random() < 0.2 else number for number in numbers]
    words = rng.choices(["Zürich", "a b", "x,y", "x;y", 'say "no"', "two\nlines", "5°"], k=count)
    separator, missing = rng.choice(",;\t|"), rng.choice(["", "NA", "null", "#N/A"])
    marks = rng.choice([{}, {",": ""}, {",": "", ".": ","}, {",": ".", ".": ","}, {",": " "}])
    text = io.StringIO()
    text.write(rng.choice(["", "Export of the ward\n", "Ward\n\n", f"sep={separator}\n"]))
    ending, quoting = rng.choice(["\n", "\r\n"]), rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    writer = csv.writer(text, delimiter=separator, lineterminator=ending, quoting=quoting)
    writer.writerow(["id", "number", "word"])
    typed = [f"{number:,}".translate(str.maketrans(marks)) for number in numbers]
    for key, number, word in zip(ids, typed, words, strict=True):
        writer.writerow([key, missing if number == "nan" else number, word])
    content = text.getvalue().encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"]))
    path = write(folder / "t.csv", rng.choice([bytes, gzip.compress])(content))

    def check():
        table = read_table(path)
        assert table.text("id").to_list() == ids
        assert table.text("word").to_list() == words
        np.testing.assert_allclose(table.numbers("number"), numbers, rtol=1e-12)

    # If every number looks like 23,362, nothing shows whether its comma marks decimals.
    given = [number for number in typed if number != "nan"]
    ambiguous = given and all(re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", number) for number in given)
    return Case(not ambiguous, check)


def damaged_table(folder, rng):
    """A whole file gives the stays that were written, as does a damaged one with a checksum.

    Damage to any other file can go unseen, so its stays need only be well formed.
    """
    frame = STAYS.rename({"MAP": rng.choice(["MAP", "*", "^.*$", "a=b", "len", "literal", "0"])})
    kind, saved = rng.choice(["csv", "csv", "csv.gz", "excel", "parquet"]), io.BytesIO()
    getattr(frame, f"write_{kind.removesuffix('.gz')}")(saved)
    whole = gzip.compress(saved.getvalue(), mtime=0) if kind == "csv.gz" else saved.getvalue()
    content = whole if rng.random() < 0.25 else damaged(whole, rng)

    def check():
        (site,) = StayReader()(write(folder / "t.dat", content))
        _require_well_formed(site.data)
        if content == whole or kind in ("csv.gz", "excel"):
            _require_equal(site.data, frame)

    # Such a name in a Parquet file is a known fault, which test_fuzz.py records.
    known_fault = kind == "parquet" and {"*", "^.*$"} & set(frame.columns)
    return Case(content == whole and not known_fault, check)


def description(folder, rng):
    """Valid settings have their documented effect. Any others give well-formed stays."""
    worded = STAYS.with_columns(
        label=pl.when("label").then(pl.lit("sepsis")).otherwise(pl.lit("no"))
    )
    worded.rename({"id": "Stay", "time": "Hour", "label": "Outcome"}).write_csv(
        folder / "stays.csv"
    )
    settings = {"data": "stays.csv", "positive": "sepsis", "columns.id": "Stay"}
    settings |= {"columns.time": "Hour", "columns.label": "Outcome", "rename.Pulse": "HR"}
    expected, kind = None, rng.choice(["valid", "damaged", "arbitrary", "arbitrary", "arbitrary"])
    if kind == "valid":
        more, expected = _valid_settings(STAYS.rename({"Pulse": "HR"}), rng)
        settings |= more
    elif kind == "arbitrary":
        for key in rng.sample(sorted(SETTINGS), rng.randint(1, 2)):
            settings[key] = rng.choice(SETTINGS[key] if rng.random() < 0.8 else VALUES)
    content = "\n".join(f"{key} = {_toml(value)}" for key, value in settings.items())
    if kind == "damaged":
        content = damaged((STORED / "site.toml").read_bytes(), rng)

    def check():
        sites = secondsite.inspect(write(folder / "site.toml", content)).sites
        for stays in sites.values():
            _require_well_formed(stays)
        if expected is not None:
            (stays,) = sites.values()
            _require_equal(stays, expected)

    return Case(kind == "valid", check)


def _valid_settings(frame, rng):
    """Draw some settings, and return them with the table as they should leave it."""
    age, ignored = rng.randint(30, 55), rng.choice(["WBC", "Lactate", "O2Sat"])
    factor, lowest, highest = rng.choice([0.5, 88.4]), rng.randint(60, 75), rng.randint(80, 95)
    in_range = pl.when(pl.col("MAP").is_between(lowest, highest)).then("MAP")
    effects = [
        ("filter.Age", {"min": age}, lambda f: f.filter(pl.col("Age") >= age)),
        ("ignore", [ignored], lambda f: f.drop(ignored)),
        ("rename.Resp", "Breaths", lambda f: f.rename({"Resp": "Breaths"})),
        ("units.Temp", "F to C", lambda f: f.with_columns((pl.col("Temp") - 32) / 1.8)),
        ("units.Creatinine", factor, lambda f: f.with_columns(pl.col("Creatinine") * factor)),
        ("ranges.MAP", [lowest, highest], lambda f: f.with_columns(in_range)),
    ]
    settings = {}
    for key, value, effect in rng.sample(effects, rng.randint(1, 4)):
        settings[key], frame = value, effect(frame)
    return settings, frame


def damaged_model(folder, rng):
    """A model file is refused, unless it still holds the same model."""
    name = rng.choice(list(MODELS))
    original = STORED / f"{name}.safetensors"
    whole = original.read_bytes()
    header = 8 + int.from_bytes(whole[:8], "little")
    content = whole if rng.random() < 0.08 else damaged(whole, rng, rng.choice([header, None]))
    path = write(folder / "m.safetensors", content)

    def check():
        _require_stored_risks(_risks(path, name), name)
        assert read_model_file(path).to_bytes() == read_model_file(original).to_bytes()

    return Case(content == whole, check)


def rewritten_model(folder, rng):
    """A model is saved again with a matching checksum, most often after one entry was changed.

    An unchanged model gives its stored risks. A changed one that is accepted gives probabilities.
    """
    name = rng.choice(list(MODELS))
    file = read_model_file(STORED / f"{name}.safetensors")
    tensors, details = dict(file.tensors), copy.deepcopy(file.details)
    (changed,) = rng.choices(["nothing", "tensor", "details"], [1, 4, 10])
    if changed == "tensor":
        tensor = tensors.pop(key := rng.choice(sorted(tensors)))
        whole = tensor.clip(-1e9, 1e9).astype("i4")
        others = [tensor[..., :-1], tensor[None], whole, np.full(tensor.shape, np.nan, "f4")]
        tensors |= rng.choice([{}, *({key: other} for other in others)])
    elif changed == "details":
        holder, key = details, rng.choice(sorted(details))
        while isinstance(inner := holder[key], dict | list) and inner and rng.random() < 0.9:
            holder, key = inner, rng.choice(sorted(inner) if type(inner) is dict else [0, -1])
        holder[key] = rng.choice([None, *(v for v in VALUES if str(v) not in ("inf", "nan"))])
    path = write(folder / "m.safetensors", ModelFile(file.kind, tensors, details).to_bytes())

    def check():
        risks = _risks(path, name)
        assert ((risks >= 0) & (risks <= 1)).all()
        if changed == "nothing":
            _require_stored_risks(risks, name)

    return Case(changed == "nothing", check)


GENERATORS = [saved_table, damaged_table, description, damaged_model, rewritten_model]


def _risks(model, name):
    predictions = secondsite.predict(model, STORED / MODELS[name]).predictions
    return predictions.select("^risk.*$").to_numpy()


def _require_stored_risks(risks, name):
    stored = pl.read_csv(STORED / f"{name}.csv").select("^risk.*$").to_numpy()
    np.testing.assert_allclose(risks, stored, rtol=1e-4, atol=1e-5)


def _require_equal(stays, frame):
    """The stays hold exactly the rows of a table that has one row for each step."""
    columns = {column.name: column.to_numpy() for column in frame}
    assert stays.ids.gather(stays.stay_of_row).to_list() == columns.pop("id").tolist()
    np.testing.assert_array_equal(stays.time, columns.pop("time"))
    np.testing.assert_array_equal(stays.labels, columns.pop("label"))
    assert sorted(stays.variables) == sorted(columns)
    for name, values in zip(stays.variables, stays.values.T, strict=True):
        np.testing.assert_allclose(values, columns[name], rtol=1e-6, err_msg=name)


def _require_well_formed(stays):
    assert len(stays) == stays.ids.n_unique() > 0
    assert stays.values.shape == (stays.offsets[-1], len(stays.variables))
    assert not np.isinf(stays.values).any()
    assert set(np.nan_to_num(stays.labels)) <= {0, 1}
    assert (np.diff(stays.time)[np.diff(stays.stay_of_row) == 0] > 0).all()


def _toml(value):
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {_toml(item)}" for key, item in value.items()) + "}"
    return str(value) if isinstance(value, float) else json.dumps(value)
