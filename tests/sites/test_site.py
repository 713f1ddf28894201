import tomllib

import numpy as np
import pytest
from builders import NAN, read_site, write

from secondsite import InputError
from secondsite.sites.records.units import declared_conversion
from secondsite.sites.site import with_distinct_names

TABLE = "ID,Time,Label,HR,drug\nb,2,1,91,1\n007,1,0,80,0\nb,1,0,,0\n"


def test_a_plain_table_in_any_row_order(tmp_path):
    stays = read_site(write(tmp_path / "west.csv", TABLE)).data
    assert (stays.ids.to_list(), stays.time.tolist()) == (["007", "b"], [1, 1, 2])
    assert stays.labels.tolist() == [0, 0, 1]
    np.testing.assert_array_equal(stays.values, [[80, 0], [NAN, 0], [91, 1]])


def test_a_description_names_the_site_and_its_treatments(tmp_path):
    write(tmp_path / "t.csv", TABLE)
    write(tmp_path / "site.toml", '\ufeffname = "West"\ndata = "t.csv"\ntreatments = ["Drug"]')
    site = read_site(tmp_path)
    assert (site.name, site.data.treatments, site.simulated) == ("West", {"drug"}, False)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('data = "t.csv"\ntreatment = ["drug"]', "Did you mean 'treatments'"),
        ('data = "t.csv"\ntreatments = ["drugs"]', "Did you mean 'drug'"),
        ('data = "t.csv"\nstep = "often"', "step: give hours as a number"),
        ('data = "t.csv"\ntime = "hour"', r"belongs under \[columns\]"),
        ('data = "t.csv"\n[columns]\nid = "stay"', "no column 'stay'"),
        ('data = "t.csv"\n[units]\nHR = "bpm to Hz"', "give the factor"),
        ('data = "t.csv"\n[ranges]\nHRR = [0, 1]', "Did you mean 'HR'"),
        ('data = "t.csv"\n[filter]\nHR = 5', "leaves nothing"),
        ('data = "t.csv"\nsince = 2020-01-01', "has no dates"),
        ('data = "t.csv"\nhorizon = 6', "no event_time"),
        ('data = "t.csv"\nzone = "Mars"', "unknown"),
        ('data = "other.csv"', "other.csv does not exist"),
        ('name = "West"', "data: field required"),
        ("data = ", "not valid TOML"),
    ],
)
def test_a_bad_description(text, message, tmp_path):
    write(tmp_path / "t.csv", TABLE)
    with pytest.raises(InputError, match=message):
        read_site(write(tmp_path / "site.toml", text))


def labelled(tmp_path, labels, positive=None):
    rows = "".join(f"{index},1,{label},80\n" for index, label in enumerate(labels))
    return read_site(write(tmp_path / "t.csv", "id,time,label,HR\n" + rows), positive).data.labels


@pytest.mark.parametrize(
    ("labels", "positive", "expected"),
    [
        (["1.0", "0", "NA"], None, [1, 0, NAN]),
        (["TRUE", "false", "Yes"], None, [1, 0, 1]),
        (["well", "Septic", "septic"], "septic", [0, 1, 1]),
        (["well", "well"], "septic", [0, 0]),
        (["0", "1"], "septic", [0, 1]),
        (["0", "1"], "0", [1, 0]),
        (["TRUE", "FALSE"], "1", [1, 0]),
        (["TRUE", "TRUE"], "1", [1, 1]),
        (["1", "2"], "2", [0, 1]),
        (["1", "1"], "2", [0, 0]),
    ],
)
def test_labels(labels, positive, expected, tmp_path):
    np.testing.assert_array_equal(labelled(tmp_path, labels, positive), expected)


@pytest.mark.parametrize(
    ("labels", "positive", "message"),
    [
        (["healthy", "glaucoma"], None, "`positive`"),
        (["1", "2"], None, "`positive`"),
        (["healthy", "glaucoma"], "glaukoma", "but not 'glaukoma'"),
        (["Sepsis", "Sepsis"], "septic", "but not 'septic'"),
        (["0", "0", "1", "1", "l"], None, "line 6: label is 'l'"),
    ],
)
def test_labels_that_need_a_word_from_the_user(labels, positive, message, tmp_path):
    with pytest.raises(InputError, match=message):
        labelled(tmp_path, labels, positive)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,hour,HR\n1,1,80\n1,2,81", "no column 'time'"),
        ("id,time,label\n1,1,0", "no variables"),
        ("id,time,HR\n1,1,80\n,2,80", "line 3: id is empty"),
        ("id,time,patient,HR\n1,1,a,80\n1,2,b,80", "line 3: patient changes"),
        ("id,time,patient,split,HR\n1,1,a,train,80\n2,1,a,test,80", "1 patient"),
        ("id,time,split,HR\n1,1,holdout,80", "train, tune or test"),
    ],
)
def test_a_bad_table_of_stays(text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read_site(write(tmp_path / "t.csv", text))


def test_a_table_brings_its_own_split(tmp_path):
    rows = "".join(f"{i},1,{'test' if i < 50 else 'train'},80\n" for i in range(450))
    train, tune, test = read_site(write(tmp_path / "t.csv", "id,time,split,HR\n" + rows)).parts(0)
    assert sorted(map(int, test.ids)) == list(range(50))
    assert len(train) + len(tune) == 400
    assert 30 < len(tune) < 70


def test_sites_of_one_name_are_told_apart(tmp_path):
    paths = [write(tmp_path / name, TABLE) for name in ("a/t.csv", "b/t.csv", "b/t.txt", "u.csv")]
    names = [site.name for site in with_distinct_names([read_site(path) for path in paths])]
    assert names == ["a/t", "b/t (2)", "b/t (3)", "u"]


def test_ids_and_row_numbers_are_not_variables(tmp_path, caplog):
    rows = "".join(f"{i},{i + 1},{i},1,{i // 2},{7 * i},{80 + i % 3}\n" for i in range(30))
    header = "Unnamed: 0,X,id,time,subject_id,hadm_id,HR\n"
    stays = read_site(write(tmp_path / "t.csv", header + rows)).data
    assert (stays.variables, stays.patients.n_unique()) == (("HR",), 15)
    assert "as identifiers: X, hadm_id" in caplog.text


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ('columns.site = "id"', "both the id and the site"),
        ("units.HR = 1e300", "makes HR too large"),
        ('zone = "+01:00"', "is unknown"),
        (f"at = {'[' * 3000}", "not valid TOML"),
        (f'static = "{"x" * 300}"', "cannot be opened"),
    ],
    ids=lambda text: text[:12],
)
def test_an_absurd_setting(setting, message, tmp_path):
    write(tmp_path / "t.csv", "id,time,HR\n1,1,80\n")
    with pytest.raises(InputError, match=message):
        read_site(write(tmp_path / "site.toml", f'data = "t.csv"\n{setting}'))


@pytest.mark.parametrize(
    ("table", "columns"),
    [
        ("Case,Age,Patient Age,Died\n1,50,50,0\n1,50,50,0\n", {"id": "Case", "label": "Died"}),
        (
            "BedNo,Visit,Admission Time,Chart Time\n4,1,0,1\n4,1,0,2\n",
            {"id": "Visit", "time": "Chart Time"},
        ),
        (
            "Fall,Stunde,fluids\n" + "".join(f"{n // 9},{n % 9},0\n" for n in range(36)),
            {"id": "Fall", "time": "Stunde"},
        ),
        (
            "note,CaseNo,drawn,Event type,Died\nx,1,2024-01-01,a,0\n"
            "y,1,2024-01-02,b,1\nz,2,2024-01-02,c,1\n",
            {"id": "CaseNo", "time": "drawn", "label": "Died"},
        ),
    ],
)
def test_a_starting_description_guesses_by_whole_words_and_by_content(table, columns, tmp_path):
    with pytest.raises(InputError) as unknown:
        read_site(write(tmp_path / "t.csv", table))
    assert tomllib.loads(unknown.value.template)["columns"] == columns


def test_advice_on_a_unit_is_valid_toml():
    advice = declared_conversion("", "F to C").advice("Temp (°F)", "north")
    assert tomllib.loads(advice.partition("site.toml: ")[2][:-1]) == {"Temp (°F)": "F to C"}
