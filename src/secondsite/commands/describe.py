"""The command `describe`."""

import json
from pathlib import Path

from secondsite.arguments import Place, checked
from secondsite.errors import InputError
from secondsite.sites.records.layouts.roles import USUAL_NAMES
from secondsite.sites.records.layouts.template import template
from secondsite.sites.records.linked.databases import database_in, shipped_text
from secondsite.sites.records.linked.draft import draft
from secondsite.sites.records.settings import database_name
from secondsite.tables.files import require_exists
from secondsite.tables.reading import read_table


@checked
def describe(site: Place, *, encoding: str | None = None) -> str:
    """Return the text of a `site.toml` to save and edit.

    For MIMIC-III, MIMIC-IV and eICU it is the description that ships with the package. For any
    other folder of tables, or for one table, it is a draft whose guesses you must check.

    Args:
        site: A folder of tables, one table, or one of the names `mimic3`, `mimic4` and `eicu`.
        encoding: The encoding of text files that are not UTF-8.

    Returns:
        The text, in TOML.
    """
    if not (path := Path(site)).exists():
        try:
            return shipped_text(database_name(str(site)))
        except ValueError:
            require_exists(path)
    declared = f"encoding = {json.dumps(encoding)}\n" if encoding else ""
    if not path.is_dir():
        return declared + template(read_table(path, lenient=True, encoding=encoding), USUAL_NAMES)
    if name := database_in(path):
        data = json.dumps(path.resolve().as_posix(), ensure_ascii=False)
        return f"data = {data}\n{declared}{shipped_text(name)}"
    if not (text := draft(path, encoding)):
        raise InputError(
            f"{path} has no table with a row for each stay and another with their measurements, as "
            "far as their columns show. docs/guides/raw-tables.md explains how to write a "
            "site.toml."
        )
    return declared + text
