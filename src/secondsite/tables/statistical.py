"""Read a file of Stata, SPSS or SAS, with its value labels, its dates and its elapsed times."""

import mmap
import re
from collections import Counter
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from secondsite.errors import InputError, listed, require_extra
from secondsite.notices import notice
from secondsite.tables.durations import elapsed_or_clock
from secondsite.tables.files import require_bytes, require_encoding
from secondsite.tables.names import normalised
from secondsite.tables.numbers import MISSING, USUAL_CODES

_READERS = {
    ".dta": "read_dta",
    ".sav": "read_sav",
    ".zsav": "read_sav",
    ".por": "read_por",
    ".sas7bdat": "read_sas7bdat",
    ".xpt": "read_xport",
}
STATISTICAL_SUFFIXES = tuple(_READERS)
CELL_BYTES = 8  # what a cell counts for against the limit on size

DAY, YEAR = 86_400, 31_557_600  # in seconds
_RECORD = 80  # the bytes of each line of a SAS transport file
_SPSS_ORIGIN, _ORIGIN = datetime(1582, 10, 14), datetime(1960, 1, 1)
_WIDTH = r"\d*\.?\d*"
_SPSS_DATES = "[AEJS]?DATE|QYR|MOYR|WKYR"
_SAS_DATES = (
    "DATE|DAY|DOWNAME|HDATE|HEBDATE|JULDAY|JULIAN|PDJUL[GI]|MINGUO|NENGO|MONNAME|MONTH|MONYY|QTRR?"
    "|(DDMMYY|MMDDYY|YYMMDD|MMYY|YYMM|YYQR?)[BCDNPSZ]?|YYMON|YEAR|(WEEK|WORD)DAT[EX]|WEEKDAY"
    "|(YY)?WEEK[UVW]|(B|E|IS|ND)8601DA|NLDATE[A-Z]*|[A-Z]{3}DF(DD|DE|DN|DWN|MN|MY|WDX|WKX)"
)
_SAS_STAMPS = (
    "DATETIME|DATEAMPM|MDYAMPM|DT(DATE|MONYY|WKDATX|YEAR|YYQC|WEEKV)"
    "|(B|E|IS|ND)8601(D[TNXZ]|LX)|NLDATM[A-Z]*|[A-Z]{3}DFDT"
)
_SAS_TIMES = "TIME|TIMEAMPM|TOD|HHMM|HOUR|MMSS|(B|E|IS|ND)8601(T[MXZ]|LZ)|NLTIM[A-Z]*"
_STATA_MONTHS = {"m": 1, "q": 3, "h": 6, "y": 12}
# The months, counted from January 1970, before which a leap second was inserted.
_LEAPS = (30, 36, 48, 60, 72, 84, 96, 108, 120, 138, 150, 162, 186, 216, 240, 252, 270, 282, 294,
          312, 330, 348, 432, 468, 510, 546, 564)  # fmt: skip


Codes = dict[str, float | str]  # by their value labels


def statistical_cells(path: Path, encoding: str | None) -> tuple[pl.DataFrame, dict[str, Codes]]:
    """Return the file's cells, and the codes of each column that is read as its value labels.

    A value that the file declares as missing is null.
    """
    require_extra("stats", "pyreadstat")
    import pyreadstat

    suffix = path.suffix.lower()
    read = getattr(pyreadstat, _READERS[suffix])
    options: dict[str, Any] = {"output_format": "polars"} | _encoding_options(path, encoding)
    try:
        _, about = read(str(path), metadataonly=True, **options)
        require_bytes(path, (about.number_rows or 0) * about.number_columns * CELL_BYTES)
        _require_whole(path, sum(about.variable_storage_width.values()))
        cells, about = read(str(path), disable_datetime_conversion=True, **options)
        labels = about.variable_value_labels | _catalogue_labels(path, about, options)
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, UnicodeError) as error:
        if isinstance(error, UnicodeError) or re.search("encoding|character set", str(error)):
            raise InputError(
                f"{path} has text in an encoding that the file does not name rightly. Set encoding "
                '= "cp1252" or the like in site.toml, or give `encoding`.'
            ) from None
        raise InputError(
            f"{path} is damaged or cut short, or is not what its suffix says ({error}). Copy or "
            "save it again."
        ) from None
    decoded, columns, codes = _decoder(path, encoding), [], {}
    for column in cells:
        name, form = column.name, about.original_variable_types.get(column.name) or ""
        of_codes = {decoded(code): decoded(word) for code, word in labels.get(name, {}).items()}
        if column.dtype == pl.String:
            column = column.replace({t: decoded(t).strip() or None for t in column.unique() if t})
            column = column.replace("", None)
        column, coded = _labelled(path.name, column.alias(decoded(name)), of_codes)
        if coded:
            codes[normalised(column.name.strip())] = coded
        columns.append(_timed(path, column, form) if column.dtype.is_numeric() else column)
    if suffix == ".por" and any(
        c.str.contains("\ufffd").any() for c in columns if c.dtype == pl.String
    ):
        notice(
            f"{path.name} has letters that a .por file cannot hold, so words that differ only in "
            "those are read as one. Save it as .sav."
        )
    return pl.DataFrame(columns), codes


def _encoding_options(path: Path, encoding: str | None) -> dict[str, str]:
    """With a declared encoding, have each byte read as one letter, for `_decoder` to decode.

    The library knows encodings only by the names that the system's iconv has for them.
    """
    if not encoding:
        return {}
    require_encoding(encoding)
    if path.suffix.lower() == ".por":
        raise InputError(
            f"{path} has its own table of characters, as every .por file has, so no encoding can "
            "apply to it. Leave encoding out or, if its text looks wrong, save it as .sav."
        )
    if b"id".decode(encoding, "replace") != "id":
        raise InputError(f"{path} cannot be in {encoding}, as no such file is. Leave encoding out.")
    return {"encoding": "ISO-8859-1"}


def _decoder(path: Path, encoding: str | None) -> Callable[[Any], Any]:
    def decoded(value: Any) -> Any:
        if not (encoding and isinstance(value, str)):
            return value
        try:
            return value.encode("latin-1").decode(encoding)
        except UnicodeError:
            raise InputError(f"{path}: its text is not {encoding}. Check the encoding.") from None

    return decoded


def _require_whole(path: Path, row_bytes: int) -> None:
    """Refuse the files that the library would read only in part, with no error."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        whole = content[:11] != b"<stata_dta>" or b"</stata_dta>" in content[-_RECORD:]
        if path.suffix.lower() == ".xpt" and row_bytes:
            heading = content.find(b"HEADER RECORD*******OBS")
            if content.find(b"HEADER RECORD*******MEMB", heading) >= 0:
                raise InputError(f"{path} holds several data sets. Export one to a file.")
            rows, rest = divmod(len(content) - heading - _RECORD, row_bytes)
            promised = content[heading + 48 : heading + 63].strip()  # version 5 has only zeros
            whole = not (len(content) % _RECORD or content[len(content) - rest :].strip(b" \0"))
            whole &= rest < _RECORD and not (promised.isdigit() and rows < int(promised))
    if not whole:
        raise InputError(f"{path} is cut short, as its length shows. Copy or export it again.")


def _catalogue_labels(path: Path, about: Any, options: dict[str, Any]) -> dict[str, dict]:
    """Return the value labels of a SAS data set, which are in a file beside it."""
    import pyreadstat

    beside = path.with_suffix(".sas7bcat"), path.with_name("formats.sas7bcat")
    is_sas = path.suffix.lower() == ".sas7bdat"
    if not (catalogue := next((file for file in beside if is_sas and file.is_file()), None)):
        return {}
    formats = pyreadstat.read_sas7bcat(str(catalogue), **options)[1].value_labels
    return {column: formats.get(name, {}) for column, name in about.variable_to_label.items()}


def _labelled(source: str, cells: pl.Series, labels: dict[Any, str]) -> tuple[pl.Series, Codes]:
    """Replace a column's codes by their labels, if all or nearly all of the codes have one.

    Otherwise the column is a measurement with a few remarks, such as 999 for "not done".
    """
    is_text = cells.dtype == pl.String
    labels = {  # a letter among numbers is one of the missing values, such as .a
        code.strip() if is_text else code: word.strip()
        for code, word in labels.items()
        if word.strip() and isinstance(code, str) == is_text
    }
    values = cells.drop_nulls().unique().sort().to_list() if labels else []
    if not (used := [value for value in values if value in labels]):
        return cells, {}
    bare = [value for value in values if value not in labels]
    missing = [
        code
        for code in bare
        if code in USUAL_CODES and (code > max(used) + 1 or code < 0 <= min(used))
    ]
    others = [code for code in bare if code not in missing]
    if bare and not is_text and (len(used) < 2 or len(others) > max(1, len(used) // 4)):
        remarks = listed(f"{_code(code)} ({labels[code]})" for code in used)
        notice(
            f"{source}: only some values of {cells.name} have a label, so all stay as they are: "
            f"{remarks}. If these mean missing, list them under missing in site.toml."
        )
        return cells, {}
    if missing:
        notice(
            f"{source}: {listed(map(_code, missing))} has no label in {cells.name}, whose other "
            "codes have, and is read as missing."
        )
    words = _told_apart(labels | {code: _code(code) for code in others})
    words = {code: words[code] for code in (*used, *others)}
    cells = cells.replace_strict(words, default=None, return_dtype=pl.String)
    return cells, {normalised(word): code for code, word in words.items()}


def _told_apart(labels: dict[Any, str]) -> dict[Any, str]:
    """Add its code to each label that several codes have, unless it is a word for missing."""
    plain = {code: normalised(word).casefold() for code, word in labels.items()}
    counts = Counter(word for word in plain.values() if word not in MISSING)
    return {
        code: f"{word} ({_code(code)})" if counts[plain[code]] > 1 else word
        for code, word in labels.items()
    }


def _code(value: Any) -> str:
    return value if isinstance(value, str) else format(value, ".15g")


def _timed(path: Path, cells: pl.Series, form: str) -> pl.Series:
    """Turn numbers into the dates, timestamps or elapsed times that their display format says.

    The display may hide the days of an elapsed time or the hour of a date, and both are kept.
    """

    def shows(names: str) -> bool:
        return bool(re.fullmatch(f"({names}){_WIDTH}", form.strip().upper()))

    suffix, origin = path.suffix.lower(), _ORIGIN
    seconds = cells.cast(pl.Float64).fill_nan(None)
    largest = float(np.nanmax(np.abs(seconds.to_numpy()), initial=0))
    if suffix == ".dta":
        if not (found := re.fullmatch(r"%-?(?:t([cCdwmqhyb])|d)(.*)", form)):
            return cells
        if (unit := found[1] or "d") == "b":
            notice(f"{path.name}: {cells.name} counts business days, and is read as a number.")
            return cells
        seconds, dated = _stata_seconds(seconds, unit), unit not in "cC"
        clock_alone = found[2] and not re.search("[CYyJjNnDdWwq]|[Mm]on", found[2])
        elapsed = not dated and largest / 1000 < (20 if clock_alone else 1) * YEAR
    else:
        is_sas = suffix in (".xpt", ".sas7bdat")
        dated = shows(_SAS_DATES if is_sas else _SPSS_DATES)
        clock = shows(_SAS_TIMES if is_sas else "[DM]?TIME")
        if not (dated or clock or shows(_SAS_STAMPS if is_sas else "DATETIME|YMDHMS")):
            return cells
        elapsed, origin = clock and largest < 20 * YEAR, origin if is_sas else _SPSS_ORIGIN
        seconds = seconds * DAY if dated and is_sas else seconds
    if (wrong := ~seconds.is_between(-400 * YEAR, 8000 * YEAR)).any():
        raise InputError(
            f"{path}, row {wrong.arg_true()[0] + 1}: {cells.name} is no date, though its format is "
            f"{form}. Correct the format, or declare that value as missing."
        )
    spans = (seconds * 1000).round().cast(pl.Int64).cast(pl.Duration("ms")).cast(pl.Duration("us"))
    if elapsed:
        return elapsed_or_clock(spans)
    stamps = spans.to_frame().select(pl.first() + origin).to_series()
    if dated and not (seconds % DAY).sum():
        return stamps.cast(pl.Date)
    return stamps.dt.replace_time_zone("UTC") if shows("(B|E|IS|ND)8601D[XZ]") else stamps


def _stata_seconds(cells: pl.Series, unit: str) -> pl.Series:
    """Return the seconds from 1960 to each of Stata's times, or to the start of its period."""

    def month_starts(months: Any) -> np.ndarray:  # which are counted from 1970
        since = np.asarray(months, "datetime64[M]") - np.datetime64(_ORIGIN, "s")
        return since.astype(float)

    if unit in "cd":
        return cells / 1000 if unit == "c" else cells * DAY
    values = cells.fill_null(0).to_numpy()
    if unit == "C":
        leaps = month_starts(_LEAPS) + np.arange(1, len(_LEAPS) + 1)
        seconds = values / 1000 - np.searchsorted(leaps, values / 1000, "right")
    elif unit == "w":  # every year has 52 weeks, and the first starts on 1 January
        years, weeks = np.divmod(np.floor(values.clip(-1e6, 1e6)).astype(int), 52)
        seconds = month_starts(12 * years - 120) + weeks * 7 * DAY
    else:
        periods = np.floor(values.clip(-1e6, 1e6)).astype(int) - (1960 if unit == "y" else 0)
        seconds = month_starts(periods * _STATA_MONTHS[unit] - 120)
    return pl.Series(cells.name, seconds).set(cells.is_null(), None)
