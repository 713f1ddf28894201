import mmap

import polars as pl
import pytest
from builders import first_stays, records, write

import secondsite
from secondsite import InputError
from secondsite.notices import keep_notices, kept_notices
from secondsite.sites import cache
from secondsite.sites.records import shards
from secondsite.sites.records.reader import StayReader
from secondsite.tables import chunks


@pytest.fixture
def as_large(monkeypatch, tmp_path):
    """Once called, it makes small tables count as large ones."""
    monkeypatch.setenv("SECONDSITE_CACHE", str(tmp_path / "cache"))

    def lower_the_limits():
        monkeypatch.setattr(shards, "LARGE_CELLS", 1000)
        monkeypatch.setattr(shards, "SHARD_CELLS", 15_000)
        monkeypatch.setattr(chunks, "CHUNK_BYTES", 50_000)
        monkeypatch.setattr(chunks, "CHUNK_CELLS", 20_000)
        for module in (cache, shards):
            monkeypatch.setattr(module, "BLOCK_CELLS", 5000)

    return lower_the_limits


@pytest.fixture(scope="module")
def rows(hospitals):
    number = pl.col("id").str.slice(-3).cast(int)
    wards = pl.when(number == 7).then(pl.lit("rare")).otherwise("ward " + (number % 3).cast(str))
    return first_stays(records(hospitals[0]), 100).with_columns(ward=wards)


def shuffled(rows, folder):
    return write(folder / "a.csv", rows.sample(fraction=1, shuffle=True, seed=0))


def european(rows, folder):
    notes = rows.with_columns(note=pl.lit('seen\nby "us"; ') + pl.col("id"))
    text = notes.write_csv(separator=";", decimal_comma=True, line_terminator="\r\n")
    return write(folder / "a.csv", ("Export für die Studie\r\n" + text + "\r\n").encode("cp1252"))


def long_with_other_tables(rows, folder):
    long = rows.unpivot(["HR", "MAP", "Temp"], index=["id", "time"]).drop_nulls()
    long.write_parquet(folder / "events.parquet")
    write(folder / "static.csv", rows.select("id", "Age", "ward").unique().sort("id"))
    write(folder / "outcomes.csv", rows.select("id", "time", "label"))
    return folder


def cut_and_filtered(rows, folder):
    split = pl.when(pl.col("Age") % 4 == 0).then(pl.lit("test")).otherwise(pl.lit("train"))
    write(folder / "a.csv", rows.with_columns(split=split, site=pl.col("ward").str.to_uppercase()))
    return write(folder / "site.toml", 'data = "a.csv"\nfilter.Age = { min = 50 }\n')


def numbered_with_a_stray_word(rows, folder):
    first = pl.col("id") == rows["id"][0]
    lab = pl.when(first).then(pl.lit("1.5")).when(pl.col("row") == 3000).then(pl.lit("haemolysed"))
    return write(folder / "a.csv", rows.with_row_index("row").with_columns(lab=lab))


def with_one_rare_drug(rows, folder):
    long_with_other_tables(rows, folder)
    long = pl.read_parquet(folder / "events.parquet")
    rare = [long[:1].with_columns(variable=pl.lit(name)) for name in ("drug", "junk")]
    pl.concat([long, *rare]).write_parquet(folder / "events.parquet")
    return write(folder / "site.toml", 'data = "."\nrates = ["drug"]\nignore = ["junk"]')


def filtered_to_one_stay(rows, folder):
    write(folder / "a.csv", rows)
    return write(folder / "site.toml", 'data = "a.csv"\nfilter.ward = ["rare"]')


SAVED = [shuffled, european, long_with_other_tables, cut_and_filtered, numbered_with_a_stray_word]


@pytest.mark.parametrize("save", [*SAVED, with_one_rare_drug, filtered_to_one_stay])
def test_a_site_in_shards_is_the_site_read_whole(save, rows, as_large, tmp_path):
    (tmp_path / "site").mkdir()
    path = save(rows, tmp_path / "site")
    whole = StayReader(by=["ward"])(path)
    as_large()
    for one, other in zip(whole, StayReader(by=["ward"])(path), strict=True):
        assert isinstance(other.data.values.base, mmap.mmap)
        assert (one.name, one.digest, one.simulated) == (other.name, other.digest, other.simulated)
        assert one.data.keys().equals(other.data.keys())
        for ours, theirs in zip(one.parts(0), other.parts(0), strict=True):
            assert ours.digest() == theirs.digest()


def test_it_trains_to_the_same_model(rows, as_large, rough_fisher, large_batches, tmp_path):
    def model_bytes():
        return secondsite.Twin(epochs=1, preset="paper").fit(path).model_file().to_bytes()

    path = shuffled(rows, tmp_path)
    whole = model_bytes()
    as_large()
    assert model_bytes() == whole


def test_it_is_prepared_once_and_again_if_damaged_or_changed(rows, as_large, tmp_path, monkeypatch):
    as_large()
    path, prepare, made = shuffled(rows, tmp_path), shards._write_entry, []
    monkeypatch.setattr(shards, "_write_entry", lambda *given: made.append(prepare(*given)))

    def digest():
        return StayReader()(path)[0].digest

    first = digest()
    assert (digest(), len(made)) == (first, 1)
    (entry,) = (tmp_path / "cache").iterdir()
    for count, name in enumerate(
        ["values", "steps.parquet", "stays.parquet", "about.json", "checksum"], 2
    ):
        content = bytearray((entry / name).read_bytes())
        content[len(content) // 2] ^= 1
        (entry / name).write_bytes(content)
        assert (digest(), len(made)) == (first, count)
    shuffled(rows.with_columns(pl.col("HR") + 1), tmp_path)
    assert digest() != first


def test_a_fault_is_named_by_its_line_in_the_whole_file(rows, as_large, tmp_path):
    as_large()
    lines = rows.write_csv().splitlines()
    lines[2999] += ",1,2"
    lines[3199] = lines[3199].replace(",", ",x", 1)
    with keep_notices():
        StayReader()(write(tmp_path / "a.csv", "\n".join(lines) + "\n"))
        shard_notices = " ".join(kept_notices())
    assert "are skipped (line 3000)" in shard_notices
    assert "no readable time, and are skipped (line 3200)" in shard_notices


def test_the_whole_table_decides_each_type(rows, as_large, tmp_path):
    """Each of these columns would get another type in some shard if that were read alone."""
    number = pl.col("id").str.slice(-3).cast(int)
    table = rows.with_columns(
        score=pl.when(number == 1).then(pl.lit("1")).when(number < 6).then(pl.lit("high")),
        level=pl.when(number == 2).then(pl.lit("n.d.")).when(number < 30).then(number * 1.5),
        note="seen " + (number % 40).cast(str) + " times",
        band=pl.when(number == 3).then(pl.lit("3-4")).otherwise(number % 3),
    )
    path = write(tmp_path / "a.csv", table)
    whole = StayReader()(path)[0]
    as_large()
    large = StayReader()(path)[0]
    assert large.digest == whole.digest
    for ours, theirs in zip(large.dictionary, whole.dictionary, strict=True):
        assert ours == theirs
    types = [entry.type for entry in large.dictionary[-4:]]
    assert types == ["category", "number", "free text", "category"]
    knowing = StayReader(known=["score"])(path)[0]
    assert "score" in knowing.data.variables
    assert StayReader()(path)[0].digest == whole.digest


def test_what_only_the_whole_can_show_is_still_refused(rows, as_large, tmp_path):
    as_large()
    ids, stay = rows["id"].unique().sort(), pl.col("id")
    split = pl.when(stay == ids[0]).then(pl.lit("test")).otherwise(pl.lit("train"))
    for index in range(1, 4):
        patient = pl.when(stay == ids[index]).then(pl.lit(ids[0])).otherwise(stay)
        with pytest.raises(InputError, match="in more than one part"):
            StayReader()(write(tmp_path / "a.csv", rows.with_columns(split=split, patient=patient)))
    write(tmp_path / "a.csv", rows)
    for setting, message in {
        "treatments = 'x'": "names 'x'",
        "filter.Age = [1]": "nothing",
    }.items():
        with pytest.raises(InputError, match=message):
            StayReader()(write(tmp_path / "site.toml", f'data = "a.csv"\n{setting}'))


def test_a_cache_that_cannot_be_written_is_named(rows, as_large, tmp_path):
    as_large()
    write(tmp_path / "cache", "a file")
    with pytest.raises(InputError, match="Set SECONDSITE_CACHE"):
        StayReader()(shuffled(rows, tmp_path))
