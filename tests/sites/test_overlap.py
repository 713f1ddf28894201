from dataclasses import replace

import numpy as np
from builders import NAN, make_stays, read_site

from secondsite.sites.records.stays import offsets_of, shared_stays


def test_a_copy_is_found_with_other_ids_labels_and_columns(hospitals):
    north, south = (read_site(site).data for site in hospitals[:2])
    assert not len(shared_stays(north, south))
    copy = north.select(np.isin(np.arange(len(north)), [5, 9]))
    copy = replace(
        copy,
        ids="x" + copy.ids,
        time=copy.time + 100,
        labels=1 - copy.labels,
        values=copy.values[:, :0:-1],
        variables=tuple(name.upper() for name in copy.variables[:0:-1]),
    )
    assert sorted(shared_stays(north, copy).tolist()) == [[5, 0], [9, 1]]


def test_stays_that_could_be_equal_by_chance_are_not_copies():
    sparse = make_stays([NAN] * 20, [80] * 20, [80, 81, 82])
    assert not len(shared_stays(sparse, sparse))


def test_the_same_values_in_another_order_are_another_stay():
    values = list(range(70, 90))
    assert not len(shared_stays(make_stays(values), make_stays(values[::-1])))


def test_a_copy_is_found_though_cut_short_and_partly_recoded(hospitals):
    north = read_site(hospitals[0]).data
    kept = north.step_of_row < np.repeat(north.lengths - 1, north.lengths)
    values = north.values[kept]
    values[:, north.columns(["Age", "Temp"])] += 1
    copy = replace(
        north, offsets=offsets_of(north.lengths - 1), time=north.time[kept], values=values
    )
    found = shared_stays(north, copy)
    assert (found[:, 0] == found[:, 1]).all()
    assert len(found) > 0.9 * len(north)
