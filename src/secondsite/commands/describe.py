"""Draft the `site.toml` of a table or of a folder of tables."""

from pathlib import Path

from secondsite.arguments import Place, checked
from secondsite.errors import InputError
from secondsite.sites.records.description import database_name
from secondsite.sites.records.layouts.roles import template
from secondsite.sites.records.linked.databases import database_in, shipped_text
from secondsite.sites.records.linked.draft import draft
from secondsite.tables.files import require_exists
from secondsite.tables.names import toml_value
from secondsite.tables.reading import read_table


@checked
def describe(site: Place, *, encoding: str | None = None) -> str:
    """Draft a site.toml to save and edit.

    For MIMIC-III, MIMIC-IV and eICU it is the description that ships with the package. For any
    other folder of tables, or for one table, it is a draft whose guesses you must check.

    Args:
        site: A folder of tables, one table, or one of the names mimic3, mimic4 and eicu.
        encoding: The encoding of text files that are not UTF-8, such as cp1250.

    Returns:
        The text, in TOML.
    """
    if not (path := Path(site)).exists():
        try:
            return shipped_text(database_name(str(site)))
        except ValueError:
            require_exists(path)
    declared = f"encoding = {toml_value(encoding)}\n" if encoding else ""
    if not path.is_dir():
        return declared + template(read_table(path, lenient=True, encoding=encoding))
    if name := database_in(path):
        data = toml_value(path.resolve().as_posix())
        return f"data = {data}\n{declared}{shipped_text(name)}"
    if not (text := draft(path, encoding)):
        raise InputError(
            f"{path} has no table with a row for each stay and another with their measurements, as "
            "far as their columns show. docs/guides/raw-tables.md explains how to write a "
            "site.toml."
        )
    return declared + text
