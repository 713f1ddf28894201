"""A level keeps its two parts, and any other name is only a name."""

import pickle

import numpy as np
import polars as pl
import pytest
from pydantic import TypeAdapter

import secondsite
from secondsite.sites.records.levels import Level, Name, with_earlier_levels


def test_a_name_passes_through_json_and_pickle_with_its_parts():
    names, form = ["a=b=c", Level("a=b", "c"), Level("a", "b=c", "==")], TypeAdapter(list[Name])
    for again in form.validate_json(form.dump_json(names)), pickle.loads(pickle.dumps(names)):
        assert again == names
        assert [getattr(name, "level", None) for name in again] == [None, "c", "b=c"]
    assert len({name.casefold() for name in names}) == 3


def test_a_number_that_is_named_like_a_level_is_another_variable():
    table = {"Sex": ["f", "m"] * 10, "sex=f": np.arange(20) % 7 + 0.5, "label": [0, 0, 1, 1] * 5}
    (cohort,) = secondsite.inspect(pl.DataFrame(table)).sites.values()
    assert sorted(cohort.variables) == ["Sex==f", "Sex=m", "sex=f"]
    sums = cohort.aligned([Level("sex", "f"), "sex=f"], np.arange(20)).sum(0)
    assert sums.tolist() == [10, table["sex=f"].sum()]


@pytest.mark.parametrize("new", ["band (1=a)=>=60", ">=60"])
def test_a_level_is_renamed_whatever_signs_it_has(new):
    table = pl.DataFrame({"band (1=a)": ["x=y", "low"] * 10, "label": [0, 0, 1, 1] * 5})
    site = secondsite.describe_site(table, rename={"band (1=a)=x=y": new})
    (cohort,) = secondsite.inspect(site).sites.values()
    assert {name.level for name in cohort.variables} == {"low", ">=60"}


def test_an_earlier_file_has_a_level_unless_it_was_a_number():
    levels = {"sex=f": ["sex", "f"], "sex=m": ["sex", "m"], "x (1=a)=>=6": ["x (1=a)", ">=6"]}
    levels["x (1=a)=<6"] = ["x (1=a)", "<6"]
    centres = dict.fromkeys([*levels, "smokes 1=yes", "age>=65", "age>=80"], 0) | {"sex=years": 60}
    details = {
        "variables": [{"name": name, "centre": at, "spread": 0.5} for name, at in centres.items()],
        "features": [{"variable": name, "summary": "last"} for name in centres],
        "sites": [{"name": "sex=f"}],
    }
    found = with_earlier_levels(details)
    expected = [[*levels[name], "="] if name in levels else name for name in centres]
    assert [one["name"] for one in found["variables"]] == expected
    assert [one["variable"] for one in found["features"]] == expected
    assert found["sites"] == details["sites"]
