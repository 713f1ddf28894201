import io
import tomllib

import numpy as np
import pandas as pd
import polars as pl
import pytest
from builders import write

import secondsite
from secondsite import InputError
from secondsite.sites.features import has_several_labels
from secondsite.sites.photos.reader import PhotoReader
from secondsite.sites.records.reader import StayReader
from secondsite.sites.sources import read_each

WRONG = {
    "int": 7,
    "None": None,
    "ndarray": np.zeros((3, 2)),
    "Series": pd.Series([1, 0]),
    "LazyFrame": pl.LazyFrame({"image": ["a.png"], "label": [1]}),
    "list": [[71, 1], [58, 0]],
    "dict": {"age": [71, 58], "label": [1, 0]},
    "bytes": b"age,label\n71,1\n",
    "StringIO": io.StringIO("age,label\n71,1\n"),
}
TAKERS = {
    "records": lambda site: read_each(StayReader(), site),
    "photographs": lambda site: read_each(PhotoReader(), site),
    "inspect": secondsite.inspect,
    "describe_site": secondsite.describe_site,
}


@pytest.mark.parametrize("taker", TAKERS)
@pytest.mark.parametrize("kind", WRONG)
def test_a_site_of_a_wrong_type_is_told_what_a_site_may_be(kind, taker):
    found = "(list|dict)" if kind == "dict" else kind  # a dict's values are taken for sites
    with pytest.raises(InputError, match=f"A site is .*a path.*data frame.*, not .*{found}"):
        TAKERS[taker](WRONG[kind])


@pytest.mark.parametrize("kind", WRONG)
def test_a_site_of_features_must_be_a_path(kind):
    with pytest.raises(InputError, match=r"\.npz or \.safetensors files"):
        has_several_labels(WRONG[kind])


def test_a_draft_is_toml_whatever_a_column_is_called(tmp_path):
    name = 'stay "é" \\ \x7f\x1b x'
    table = pl.DataFrame({name: [1, 1], "time": [0, 1], "HR": [80, 90]})
    draft = secondsite.describe(write(tmp_path / "a b.csv", table.write_csv()))
    assert tomllib.loads(draft)["columns"] == {"id": name, "time": "time"}
