"""Seeded, damaged inputs for the readers. Each case gives a right result, or an `InputError`.

The tests run a few seeds of each, and benchmarks/fuzz.py runs many.
"""

import copy
import csv
import gzip
import io
import json
import math
import shutil
from pathlib import Path

import numpy as np
import polars as pl
from builders import write

import secondsite
from secondsite.data.stays.reader import StayReader
from secondsite.data.tables.reading import read_table
from secondsite.models.base import load_model
from secondsite.storage.model_file import ModelFile, read_model_file

STORED = Path(__file__).parent / "release" / "version1"
MODELS = {"twin": "site.toml", "images": "photos", "pruned-head": "features.npz"}
SNIPPETS = [b'"', b",", b";", b"\n", b"\r", b"\0", b"\t", b" ", b"=", b"[", b"-", b"\xff", b"1e400"]
SNIPPETS += [b"9" * 30, b"NaN", b"\xef\xbb\xbf", b"2024-02-30", b"'", b"\\", b"^.*$", b"[" * 3000]
NUMBERS = [0, -1, 1, 3, 1e-9, 1e-3, 0.3, 1e4, 1e9, 10**12, 1e300, math.inf, math.nan]
NAMES = ["HR", "hr", "Age", "Hour", "Stay", "Outcome", "fluids", "WBC", "*", "^.*$", "a=b", "", " "]
VALUES = [*NUMBERS, *NAMES, True, [], [[]], {}, [0, 1], "\0", ".", {"HR": "Age"}, {"min": 9}]
SPANS = [*NUMBERS, "1s", "15min", "999999d", "-2h", "47:30"]
ROLES = ["id", "time", "date", "label", "patient", "split", "site", "variable", "value", "start"]
ROLES += ["end", "event_time", "prediction_time"]
# Values of the right type, which get further than others.
SETTINGS = {
    **dict.fromkeys(["at", "horizon", "step", "length"], SPANS),
    **dict.fromkeys(["treatments", "categorical", "ignore", "name", "positive"], NAMES),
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


def damaged(content, rng, within=None):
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
    for key, number, word in zip(ids, numbers, words, strict=True):
        typed = f"{number:,}".translate(str.maketrans(marks))
        writer.writerow([key, missing if math.isnan(number) else typed, word])
    content = text.getvalue().encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"]))
    table = read_table(write(folder / "t.csv", rng.choice([bytes, gzip.compress])(content)))
    assert table.text("id").to_list() == ids
    assert table.text("word").to_list() == words
    np.testing.assert_allclose(table.numbers("number"), numbers, rtol=1e-12)


def damaged_table(folder, rng):
    """A format with a checksum gives the same stays. Any other gives sound ones."""
    names = {"Stay": "id", "Hour": "time", "Outcome": "label"}
    frame = pl.read_csv(STORED / "stays.csv", infer_schema_length=None).rename(names)
    frame, content = frame.with_columns(label=pl.col("time") > 8), io.BytesIO()
    frame = frame.rename({"MAP": rng.choice(["MAP", "*", "^.*$", "a=b", "len", "literal", "0"])})
    kind = rng.choice(["csv", "csv", "csv.gz", "excel", "parquet"])
    getattr(frame, f"write_{kind.removesuffix('.gz')}")(content)
    whole = gzip.compress(content.getvalue(), mtime=0) if kind == "csv.gz" else content.getvalue()
    (site,) = StayReader()(write(folder / "t.dat", rng.choice([whole, *[damaged(whole, rng)] * 5])))
    _require_sound(site.data)
    if kind in ("csv.gz", "excel"):
        assert site.digest == StayReader()(frame)[0].digest


def description(folder, rng):
    """Any setting with any value, or a damaged file."""
    shutil.copy(STORED / "stays.csv", folder)
    if rng.random() < 0.3:
        content = damaged((STORED / "site.toml").read_bytes(), rng)
    else:
        settings = {"data": "stays.csv", "positive": "sepsis", "columns.id": "Stay"}
        settings |= {"columns.time": "Hour", "columns.label": "Outcome", "rename.Pulse": "HR"}
        for key in rng.sample(sorted(SETTINGS), rng.randint(1, 2)):
            settings[key] = rng.choice(SETTINGS[key] if rng.random() < 0.8 else VALUES)
        content = "\n".join(f"{key} = {_toml(value)}" for key, value in settings.items())
    for stays in secondsite.inspect(write(folder / "site.toml", content)).sites.values():
        _require_sound(stays)


def damaged_model(folder, rng):
    """It is refused, or it is the same model."""
    whole = (STORED / f"{rng.choice(list(MODELS))}.safetensors").read_bytes()
    header = 8 + int.from_bytes(whole[:8], "little")
    path = write(folder / "m.safetensors", damaged(whole, rng, rng.choice([header, None])))
    found, own = load_model(path, (), None, "cpu").to_file(), write(folder / "own", whole)
    assert found.to_bytes() == read_model_file(own).to_bytes()


def rewritten_model(folder, rng):
    """With a right checksum over wrong content. If it is taken, its risks are risks."""
    name = rng.choice(list(MODELS))
    file = read_model_file(STORED / f"{name}.safetensors")
    tensors, details = dict(file.tensors), copy.deepcopy(file.details)
    if rng.random() < 0.3:
        own = tensors.pop(key := rng.choice(sorted(tensors)))
        others = [own[..., :-1], own[None], own.astype("i4"), np.full(own.shape, np.nan, "f4")]
        tensors |= rng.choice([{}, *({key: other} for other in others)])
    else:
        holder, key = details, rng.choice(sorted(details))
        while isinstance(inner := holder[key], dict | list) and inner and rng.random() < 0.9:
            holder, key = inner, rng.choice(sorted(inner) if type(inner) is dict else [0, -1])
        holder[key] = rng.choice([None, *(v for v in VALUES if str(v) not in ("inf", "nan"))])
    path = write(folder / "m.safetensors", ModelFile(file.kind, tensors, details).to_bytes())
    risks = secondsite.predict(path, STORED / MODELS[name]).predictions.select("^risk.*$")
    assert ((risks.to_numpy() >= 0) & (risks.to_numpy() <= 1)).all()


CASES = [saved_table, damaged_table, description, damaged_model, rewritten_model]


def _require_sound(stays):
    assert len(stays) == stays.ids.n_unique() > 0
    assert stays.values.shape == (stays.offsets[-1], len(stays.variables))
    assert not np.isinf(stays.values).any()
    assert set(np.nan_to_num(stays.labels)) <= {0, 1}
    assert (np.diff(stays.time)[np.diff(stays.stay_of_row) == 0] > 0).all()


def _toml(value):
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {_toml(own)}" for key, own in value.items()) + "}"
    return str(value) if isinstance(value, float) else json.dumps(value)
