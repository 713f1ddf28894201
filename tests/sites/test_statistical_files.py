import sys

import numpy as np
import pandas as pd
import pyreadstat
import pytest
from builders import read_site, write

from secondsite import InputError, describe_site

PLAIN = pd.DataFrame(
    {
        "id": [1.0, 2.0, 3.0],
        "age": [71.5, np.nan, 60.0],
        "sex": ["female", "male", "female"],
        "label": ["alive", "dead", "alive"],
    }
)
CODED = PLAIN.assign(sex=[2.0, 1.0, 2.0], label=[0.0, 1.0, 0.0])
LABELS = {"sex": {1: "male", 2: "female"}, "label": {0: "alive", 1: "dead"}}


@pytest.mark.parametrize("suffix", ["sav", "DTA", "xpt"])
def test_labels_and_declared_missing_values_give_what_a_plain_table_does(tmp_path, suffix):
    path = str(tmp_path / f"cohort.{suffix}")
    if suffix == "sav":
        coded, missing = CODED.fillna(999), {"age": [999]}
        pyreadstat.write_sav(coded, path, variable_value_labels=LABELS, missing_ranges=missing)
    elif suffix == "DTA":  # written by pandas, which does not use the same library
        coded = CODED.astype({"sex": "int8", "label": "int8"})
        coded.to_stata(path, write_index=False, value_labels=LABELS)
    else:
        pyreadstat.write_xport(PLAIN, path)
    ours, plain = (read_site(describe_site(data, positive="dead")) for data in (path, PLAIN))
    assert ours.digest == plain.digest
    assert ours.data.ids.to_list() == ["1", "2", "3"]


def test_a_measurement_with_a_labelled_code_stays_a_number_with_a_notice(tmp_path, caplog):
    path = str(tmp_path / "cohort.sav")
    pyreadstat.write_sav(CODED.fillna(-7), path, variable_value_labels={"age": {-7: "not asked"}})
    stays = read_site(path).data
    assert stays.column(stays.variables.index("age")).tolist() == [71.5, -7, 60]
    assert "only some values of age have a label, so all stay as they are: -7 (not" in caplog.text


def test_a_damaged_file_and_a_missing_extra_are_named(tmp_path, monkeypatch):
    path = write(tmp_path / "cohort.sas7bdat", "id,label\n1,0\n")
    with pytest.raises(InputError, match="is damaged"):
        read_site(path)
    monkeypatch.setitem(sys.modules, "pyreadstat", None)
    with pytest.raises(InputError, match=r"pip install '\.\[stats\]'"):
        read_site(path)
