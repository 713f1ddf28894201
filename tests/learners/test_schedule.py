import polars as pl
from builders import read_site, write

from secondsite.learners.fit import with_tests
from secondsite.learners.options import TreesOptions


def test_no_patient_is_in_two_fragments_or_in_a_fragment_and_a_held_out_part(tmp_path):
    rows = "".join(f"{stay},{stay // 3},1,80,{stay % 2}\n" for stay in range(300))
    site = read_site(write(tmp_path / "t.csv", "id,patient,time,HR,label\n" + rows))
    plan = with_tests(TreesOptions(fragments=3), [site], 0)
    parts = [one.train for one in plan.fragments] + [plan.fragments[0].tune, plan.tests[0][0].data]
    assert sum(part.patients.n_unique() for part in parts) == 100
    assert sorted(pl.concat(part.ids for part in parts)) == sorted(site.data.ids)
