"""Turn the labels of photographs into an outcome: an event, a class, or several labels."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from secondsite.errors import InputError, listed, suggestion
from secondsite.metrics.sample import Outcome
from secondsite.notices import notice
from secondsite.sites.photos.description import ImageDescription
from secondsite.sites.photos.files import composed
from secondsite.tables.labels import PLAIN, binary_labels, canonical
from secondsite.tables.table import Table

MAX_CLASSES = 100
UNGRADABLE = ("ungradable", "ungradeable", "not gradable", "non-gradable")
# A cut-off on grades, such as ">=2", "2+" or "grade 2 and above".
_CUT = re.compile(r"(?:>=|≥) *(\d+)|(?:grade +)?(\d+) *(?:\+|(?:and|or) +(?:above|over|up|more))")


def label_columns(
    table: Table, named: Sequence[str] | None, taken: Sequence[str], known: Sequence[str]
) -> dict[str, str]:
    """Find the column of each label, and return the columns by the labels' names.

    Args:
        table: The label file.
        named: The columns that the site's description names, or None to look for them.
        taken: The columns that have another role, and so cannot be labels.
        known: The names of the model's labels if it has several, and otherwise empty.
    """
    if named is not None:
        return {column: column for column in map(table.require, named)}
    of_model = {name: table.find(name, f"label_{name}") for name in known}
    if any(of_model.values()):
        return {name: column for name, column in of_model.items() if column}
    if column := table.find("label"):
        return {column: column}
    taken = [name.casefold() for name in taken]
    others = [column for column in table.cells.columns if column.casefold() not in taken]
    if len(prefixed := [c for c in others if c.casefold().startswith("label_")]) > 1:
        return {column[len("label_") :]: column for column in prefixed}
    flags = [c for c in others if _is_flag(table.categories(c))]
    if len(flags) < 2 or known:
        return {}
    notice(f"{table.name}: the labels are its {len(flags)} columns of 0 and 1: {listed(flags)}.")
    return {column: column for column in flags}


def _is_flag(cells: pl.Series) -> bool:
    """Return whether a column is mostly 0 and 1, with at most one other value.

    Allowing a stray value means that it is reported as an error later, instead of hiding the
    column.
    """
    plain = [text for text, label in _canonical_forms(cells).items() if label in PLAIN]
    others = set(_canonical_forms(cells).values()) - set(PLAIN)
    return len(others) <= 1 and cells.is_in(plain).sum() > 0.7 * cells.count()


def _phrases(cells: pl.Series) -> pl.Series:
    """Split each cell of free text into a list of lower-case phrases."""
    listing = cells.str.to_lowercase().str.replace_all(r"\s*[,;|\x{ff0c}]\s*", ",")
    return listing.str.split(",")


def _canonical_forms(cells: pl.Series) -> dict[str, str]:
    """Map each distinct text in a column to its canonical form."""
    return {text: canonical(text) for text in cells.drop_nulls().unique().sort()}


def ungradable(labels: Table, description: ImageDescription, rows: int) -> np.ndarray:
    """Return an (N,) mask of the images whose label says that they could not be graded."""
    words, found = {*UNGRADABLE, *map(canonical, description.ungradable)}, np.zeros(rows, bool)
    for cells in labels.cells:
        marked = [text for text, label in _canonical_forms(cells).items() if label in words]
        found |= cells.is_in(marked).fill_null(False).to_numpy()
        if description.keywords:
            marked_phrase = _phrases(cells).list.eval(pl.element().is_in(words)).list.any()
            found |= marked_phrase.fill_null(False).to_numpy()
    return found


def standardised_labels(labels: Table, description: ImageDescription) -> Table:
    """Return the labels after applying the site's `rename` and `keywords`."""
    if labels.cells.width != 1:
        return labels
    cells, new = labels.cells.to_series(), {canonical(k): v for k, v in description.rename.items()}
    cells = cells.replace(
        {t: new[label] for t, label in _canonical_forms(cells).items() if label in new}
    )
    if not description.keywords:
        return replace(labels, cells=cells.to_frame())
    denied = pl.element().str.contains(r"\b(no|not|without|negative for)\b")
    cells = _phrases(cells).list.eval(pl.element().filter(~denied)).list.join(",")
    flags = {
        name: cells.str.contains_any([composed(p).lower() for p in phrases]).cast(pl.String)
        for name, phrases in description.keywords.items()
    }
    return replace(labels, cells=pl.DataFrame(flags))


def outcome_of(
    labels: Table, description: ImageDescription, positive: str | None, as_classes: bool
) -> Outcome:
    """Decide from the first site's labels what a new model is to predict.

    Several label columns give several labels. One column gives a binary event if an event is named
    or it has at most two values, and classes otherwise. With `as_classes`, two values are also
    classes, unless they plainly mean yes and no.
    """
    names = labels.cells.columns
    if len(names) > 1:
        if positive is not None:
            raise InputError(
                f"{labels.source} has several labels, so `positive` does not apply. To learn one, "
                "name it as label under [columns] in a site.toml."
            )
        return Outcome("labels", tuple(names))
    if not names or positive is not None or description.positive is not None:
        return Outcome()
    found = {
        label: text for text, label in reversed(_canonical_forms(labels.cells.to_series()).items())
    }
    if len(description.classes or found) <= 2 and (set(found) <= set(PLAIN) or not as_classes):
        return Outcome()
    if len(found) > MAX_CLASSES:
        raise InputError(
            f"{labels.source}: {names[0]} has {len(found):,} different values; the limit is "
            f"{MAX_CLASSES} classes. Check the column."
        )
    _require_single(labels)
    classes = [label if _is_number(label) else text for label, text in found.items()]
    ordered = sorted(classes, key=lambda c: (0, float(c), "") if _is_number(c) else (1, 0, c))
    return Outcome("classes", tuple(description.classes or ordered))


def _require_single(labels: Table) -> None:
    """Refuse a column whose cells seem to list several labels, such as "dr;glaucoma"."""
    found = set(_canonical_forms(labels.cells.to_series()).values())
    for text in sorted(found):
        parts = {part.strip() for part in re.split("[;|,+]", text)}
        if len(parts) > 1 and "" not in parts and (parts & found or re.search("[;|]", text)):
            raise InputError(
                f"{labels.source}: {text!r} looks like several labels in one cell. Give each a "
                "column of 0 and 1, or list them under [keywords] in a site.toml."
            )


def names_nothing_known(labels: Table, outcome: Outcome, positive: str | None) -> bool:
    """Return whether no folder is named as a label of the model.

    Such folders probably stand for batches or patients, and not for classes.
    """
    known = {*map(canonical, (*outcome.names, *(positive or "").split(","))), *PLAIN}
    found = _canonical_forms(labels.cells.to_series()).values()
    cut = is_cut_off(positive)
    return not any(label in known or (cut and re.fullmatch(r"\d", label)) for label in found)


def is_cut_off(positive: str | None) -> bool:
    """Return whether `positive` is a cut-off on grades, such as ">=2"."""
    return bool(_CUT.fullmatch((positive or "").strip().casefold()))


def _is_number(text: str) -> bool:
    return bool(re.fullmatch(r"-?\d+(\.\d+)?", text))


def label_matrix(
    labels: Table, outcome: Outcome, description: ImageDescription, positive: str | None, rows: int
) -> np.ndarray:
    """Return the (N, K) labels for an outcome, with NaN where a label is unknown.

    The site's own `positive`, if its description has one, takes precedence over the argument.
    """
    matrix, names = np.full((rows, len(outcome.names)), np.nan, np.float32), labels.cells.columns
    if not any(cells.count() for cells in labels.cells):
        return matrix
    if outcome.task == "labels":
        columns = [labels.find(name) for name in outcome.names]
        if not any(columns):
            raise InputError(
                f"{labels.source} has none of the model's labels, {listed(outcome.names)}. "
                "Give it a column of 0 and 1 for each."
            )
        if absent := [n for n, column in zip(outcome.names, columns, strict=True) if not column]:
            notice(f"{labels.name} has no column for {listed(absent)}, which count as unknown.")
        for index, column in enumerate(columns):
            matrix[:, index] = binary_labels(labels, column, None) if column else np.nan
    elif len(names) > 1:
        raise InputError(
            f"{labels.source} has several labels ({listed(names)}), but the model learns one. "
            "Name it as label under [columns] in a site.toml."
        )
    elif outcome.task == "classes":
        matrix[:] = _classes(labels, outcome.names)
    elif description.keywords:
        matrix[:, 0] = binary_labels(labels, names[0], None)
    else:
        if description.classes:
            _classes(labels, description.classes)
        matrix[:, 0] = _events(labels, description, positive)
    return matrix


def _classes(labels: Table, classes: Sequence[str]) -> np.ndarray:
    """Return one-hot labels, with NaN where the class is unknown.

    Classes are matched by name, so a site that lacks one class keeps the order of the others.
    """
    cells, places = labels.cells.to_series(), {canonical(c): at for at, c in enumerate(classes)}
    spelled = _canonical_forms(cells)
    if strays := [text for text, label in spelled.items() if label not in places]:
        raise _unexpected_label(labels, strays[0], f"the classes are {listed(classes, 12)}")
    place = {text: places[label] for text, label in spelled.items()}
    index = cells.replace_strict(place, default=None, return_dtype=pl.Float32).to_numpy()[:, None]
    return np.where(np.isnan(index), np.nan, index == np.arange(len(classes)))


def _unexpected_label(labels: Table, text: str, but: str) -> InputError:
    """Return the error for an unexpected label. `but` says what was expected."""
    cells = labels.cells.to_series()
    return InputError(
        f"{labels.where((cells == text).arg_true()[0])}: {cells.name} is {text[:40]!r}, but {but}. "
        "Correct it, or in a site.toml list it as ungradable or map it under [rename]."
    )


def _events(labels: Table, description: ImageDescription, inherited: str | None) -> np.ndarray:
    """Return (N,) labels of a binary event: 1, 0, or NaN where unknown.

    The event is a cut-off on grades, or one or more labels. The site's own `positive` names it, or
    else the run's, which is `inherited`.
    """
    cells = labels.cells.to_series()
    positive = inherited if description.positive is None else description.positive
    spelled = _canonical_forms(cells)
    found = {*spelled.values(), *map(canonical, description.classes)}
    if isinstance(positive, str) and (cut := _CUT.fullmatch(positive.strip().casefold())):
        least = float(cut[1] or cut[2])
        words = [
            text for text, label in spelled.items() if not _is_number(label) or label[0] == "-"
        ]
        if words and found <= set(PLAIN):  # yes and no need no cut
            return binary_labels(labels, cells.name, None)
        if words:
            raise _unexpected_label(
                labels, words[0], f"{positive!r} cuts grades that are numbers from 0"
            )
        if description.positive is None and "1" in found and found <= {"0", "1"} and least > 1:
            raise InputError(
                f"{labels.source}: {cells.name} holds only 0 and 1, and the event is {positive!r}. "
                f'In its site.toml, set positive = 1, or positive = "{positive}" for grades.'
            )
        codes = {text: float(float(label) >= least) for text, label in spelled.items()}
        grades = sorted(set(spelled.values()), key=float)
        under = [grade for grade in grades if float(grade) < least]
        notice(
            f"{labels.name}: the event is {cells.name} "
            f"{listed(grades[len(under) :], 12) or 'nothing'}; "
            f"no event is {listed(under, 12) or 'nothing'}."
        )
        return cells.replace_strict(codes, default=None, return_dtype=pl.Float64).to_numpy()
    _require_single(labels)
    if isinstance(positive, str) and canonical(positive) not in found:
        positive = tuple(event.strip() for event in positive.split(","))
    if positive is None:
        if len(found) > 2:
            raise InputError(
                f"{labels.source}: {cells.name} holds {listed(spelled)}, but the model learns one "
                "event. Say which with `positive`, or as positive in site.toml."
            )
        return binary_labels(labels, cells.name, None)
    events = [positive] if isinstance(positive, str) else list(positive)
    unknown = [event for event in events if canonical(event) not in found]
    if len(unknown) == len(events) and len(found) > (2 if len(events) == 1 else 1):
        raise InputError(
            f"{labels.source}: no label is {listed(events)}. {suggestion(events[0], spelled)} "
            "Say which is the event with `positive`, or as positive in site.toml."
        )
    if unknown and len(events) > 1:
        notice(f"{labels.name}: no label is {listed(unknown)}.")
    return binary_labels(labels, cells.name, events)
