"""Turn a site's training part into the rows that the relay fits."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from secondsite.data.stays.stays import Stays
from secondsite.models.regression.design import Design
from secondsite.models.regression.relay import Rows, SiteRows
from secondsite.models.tabular.summaries import feature_chunks
from secondsite.progress import progress

MOST_KEPT_CELLS = 2**25  # a larger site's columns are made afresh for each pass


def site_rows(train: Stays, design: Design) -> SiteRows:
    """Return the labelled rows with scaled columns, which are kept only if they are few."""
    known, features = ~np.isnan(train.labels), [own.feature for own in design.inputs]
    labels = (train.labels if train.follow_up is None else train.follow_up)[known].astype(float)
    patient = labelled_patients(train).rank("dense").to_numpy().astype(np.int64) - 1

    def chunks() -> Iterator[Rows]:
        start = 0
        for chunk in feature_chunks(train, features, known):
            own, start = slice(start, start + len(chunk)), start + len(chunk)
            columns = design.columns(chunk)
            columns /= design.scales
            yield Rows(columns, labels[own], patient[own])

    def announced() -> Iterator[Rows]:
        with progress("Fitting the regression", len(labels)) as advance:
            for rows in chunks():
                yield rows
                advance(len(rows.labels))

    count = int(patient.max(initial=-1)) + 1
    if len(labels) * len(design.owners) > MOST_KEPT_CELLS:
        return SiteRows(announced, count, count < len(labels))
    kept = list(chunks())
    return SiteRows(lambda: kept, count, count < len(labels))


def labelled_patients(stays: Stays) -> pl.Series:
    """Return the patient of each row that has a label."""
    return stays.patients.gather(stays.stay_of_row[~np.isnan(stays.labels)])
