"""The sums of a regression's periods must not differ by a patient who entered alone."""

import lost
import numpy as np
import polars as pl
from builders import read_site

from secondsite.learners.regression.design import Design
from secondsite.learners.regression.disclosure import _shorten_follow_up
from secondsite.learners.regression.likelihood import Hazards, Rows
from secondsite.learners.regression.rows import SiteSums


def test_a_lone_entrant_cannot_be_read_from_the_periods_of_a_site():
    ages, row = np.r_[103.0, np.linspace(40, 80, 59)], pl.int_range(pl.len())
    table = pl.DataFrame({"age": ages}).with_columns(
        follow_up=300 + row, label=row % 2, entry=pl.when(row == 0).then(100).otherwise(0)
    )
    site = SiteSums(read_site(lost.site(table, columns={"entry": "entry"})).data, 5)
    hazards = Hazards(24 * lost.HORIZON, 2, False, False, (0, 1 / 8, 1 / 4, 3 / 8, 1 / 2, 3 / 4))
    site.adopt(Design(()), hazards)

    def differences():
        """Return the ages summed over each of the early periods, less those of the one before."""
        rows = Rows(np.c_[np.ones(60), ages], site.labels, site.patient, site.entry)
        from_each = hazards.term_at([rows], np.zeros(7), 0)[1].precision[1, 2:]
        return np.diff(-np.diff(from_each)[:3] * 8)

    assert np.isclose(differences().sum(), 103)
    _shorten_follow_up(site)
    assert np.allclose(differences(), 0)
