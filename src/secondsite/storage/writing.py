"""Write files safely.

Each is whole or absent, whatever stops the program. CSV holds no text that a spreadsheet would run.
"""

import contextlib
import os
import re
import secrets
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import polars as pl

from secondsite.errors import InputError

CHUNK_ROWS = 200_000
_FORMULA = r"^'*[=+\-@\t\r]"
_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
CSV, HTML, ONNX, SAFETENSORS, TOML = ".csv", ".html", ".onnx", ".safetensors", ".toml"
_FILE_NAME = (
    r"(?i).+\.(csv|tsv|txt|parquet|xlsx?|json|toml|html?|pdf|docx?|md|png|jpe?g|svg|zip|gz"
    r"|onnx|safetensors|npz|pth?|pkl)"
)


def require_named(
    path: Path, suffix: str, argument: str = "out", others: tuple[str, ...] = ()
) -> None:
    """Refuse a name that promises another format than that of this `suffix`, or of the `others`."""
    said = path.suffix.lower()
    allowed = said in (suffix, *others) or (said, suffix) == (".txt", CSV)
    if re.fullmatch(r"\.[a-z][a-z0-9]*|\.7z", said) and not allowed:
        stem = path.stem.removesuffix(suffix)
        raise InputError(
            f"{path.name} names a {said} file, but only a {' or '.join((suffix, *others))} file "
            f"can be written. Give `{argument}` a name such as {stem}{suffix}."
        )


def require_writable(folder: Path) -> None:
    """Refuse a folder that cannot be written to, so that a run fails before its work begins."""
    if re.fullmatch(_FILE_NAME, folder.name) and not folder.exists():
        raise InputError(
            f"{folder.name} names a {folder.suffix} file, but a folder of files would be written "
            f"there. Give it a name such as {folder.stem}."
        )
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not existing.is_dir():
        raise InputError(f"{existing} is a file, not a folder. Choose another place.")
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise _unwritable(folder, error) from None


def require_replaceable(path: Path, mark: bytes | None, force: bool, argument: str = "out") -> None:
    """Refuse an output file that cannot be written, or that must not be overwritten.

    A command may replace its own earlier output, which it recognises by the first bytes, `mark`.
    Replacing any other file, or any file at all if `mark` is None, needs `force`.
    """
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give `{argument}` a file name.")
    require_writable(path.parent)
    if path.exists() and not force:
        with path.open("rb") as file:
            if mark is None or file.read(len(mark)) != mark:
                raise InputError(
                    f"{path} exists. Choose another `{argument}`, or add `force=True` to "
                    "overwrite it."
                )


def write_files(files: Mapping[Path, bytes | Iterable[bytes]]) -> None:
    """Write every file under a temporary name, and then rename them in order.

    Missing folders are made. If a write fails, no file is replaced and those folders are removed.
    """
    staged: dict[Path, Path] = {}
    made: list[Path] = []
    try:
        for path, content in files.items():
            if path.is_dir():
                raise InputError(f"{path} is a folder, where a file must go. Choose another place.")
            for folder in reversed([folder for folder in path.parents if not folder.exists()]):
                folder.mkdir(exist_ok=True)
                made.append(folder)
            staged[path] = path.with_name(f".{secrets.token_hex(6)}.partial")
            with staged[path].open("xb") as file:
                file.writelines([content] if isinstance(content, bytes) else content)
                file.flush()
                os.fsync(file.fileno())
        for path, temporary in staged.items():
            temporary.replace(path)
    except OSError as error:
        raise _unwritable(path, error) from None
    finally:
        for temporary in staged.values():
            with contextlib.suppress(OSError):
                temporary.unlink()
        for folder in reversed(made):
            with contextlib.suppress(OSError):  # rmdir leaves a folder that holds files
                folder.rmdir()


def remove_partial_files(folder: Path) -> None:
    """Remove the temporary files that a killed process left in a folder.

    No other process may be writing there.
    """
    for path in folder.glob(".????????????.partial"):
        path.unlink(missing_ok=True)


def _unwritable(path: Path, error: OSError) -> InputError:
    return InputError(
        f"{path} cannot be written: {error.strerror}. Fix that or choose another place."
    )


def csv_bytes(frame: pl.DataFrame, *, header: bool = True) -> bytes:
    """Return a table as CSV, with an apostrophe before any text or heading like a formula."""
    frame = frame.with_columns(_escaped(pl.col(pl.String)).name.keep())
    frame.columns = pl.select(_escaped(pl.lit(pl.Series(frame.columns)))).to_series().to_list()
    return frame.write_csv(include_header=header).encode()


def csv_chunks(frame: pl.DataFrame) -> Iterator[bytes]:
    """Yield `csv_bytes` in chunks of rows, so that a large table's text is never held whole."""
    for start in range(0, max(len(frame), 1), CHUNK_ROWS):
        yield csv_bytes(frame.slice(start, CHUNK_ROWS), header=not start)


def _escaped(text: pl.Expr) -> pl.Expr:
    formula = text.str.contains(_FORMULA) & ~text.str.contains(_NUMBER)
    return pl.when(formula).then(text.str.replace("^", "'")).otherwise(text)
