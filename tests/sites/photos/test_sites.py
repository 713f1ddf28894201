import shutil

import numpy as np
import polars as pl
import pytest
from builders import write
from pictures import read_photos, write_images

from secondsite import InputError, describe_site
from secondsite.metrics.sample import Outcome
from secondsite.notices import keep_notices, kept_notices
from secondsite.sites.photos.description import holds_images
from secondsite.sites.photos.reader import PhotoReader

NAMES = "a.jpg", "b.PNG", "c.1.tif", "d.jpg"


def site(folder, table, toml=None):
    write_images(folder / "images", *NAMES)
    write(folder / "labels.csv", table)
    if toml:
        write(folder / "site.toml", toml)
    return folder


def labelled(folder, labels, toml=None):
    rows = "".join(f"{name},{label}\n" for name, label in zip(NAMES, labels, strict=True))
    return site(folder, f"image,label\n{rows}", toml)


@pytest.mark.parametrize(
    "table",
    [
        "image,label\na.jpg,0\nb.PNG,1\nc.1.tif,1\nd.jpg,0\n",
        "Image;Label;;\r\nA;no;;\r\nb;yes;;\r\nc.1;yes;;\r\n d ;no;;\r\n",
        "filename,label\nimages/a.jpg,0.0\nC:\\old\\b.png,1.0\nc.1.png,1.0\n./d.JPG,0.0\n",
    ],
)
def test_a_label_file_as_people_save_it(tmp_path, table):
    photos = read_photos(site(tmp_path, table)).data
    assert photos.ids.to_list() == list(NAMES)
    assert photos.labels[:, 0].tolist() == [0, 1, 1, 0]
    assert holds_images(tmp_path)


@pytest.mark.parametrize("positive", [">=2", "2+", "2 and above", "grade 2 or more", "2,3,4"])
def test_a_cut_off_turns_grades_into_an_event(tmp_path, positive):
    assert read_photos(labelled(tmp_path, [0, 1, 2, 4]), positive).data.labels.T.tolist() == [
        [0, 0, 1, 1]
    ]


@pytest.mark.parametrize(
    ("labels", "positive", "message"),
    [
        (["healthy", "healthy", "glaucoma", "glaucoma"], None, "`positive`"),
        (["healthy", "suspect", "glaucoma", "glaucoma"], "glaukoma", "Did you mean 'glaucoma'"),
        ([0, 1, 1, 0], ">=2", "only 0 and 1"),
        ([0, -1, 2, 3], ">=2", "'-1'"),
        (["dr", "amd", '"dr, amd"', "none"], "dr", "several labels in one cell"),
        ([0, 1, "2?", 3], ">=2", "line 4"),
        (["dr", "amd", "dr;amd", "none"], None, "several labels in one cell"),
    ],
)
def test_ambiguous_labels_are_refused(tmp_path, labels, positive, message):
    with pytest.raises(InputError, match=message):
        read_photos(labelled(tmp_path, labels), positive)


def test_ungradable_images_are_counted_and_left_out(tmp_path):
    with keep_notices():
        photos = read_photos(labelled(tmp_path, [0, 5, "Ungradable", 1], "ungradable = 5")).data
        assert any("2 image(s) are ungradable" in notice for notice in kept_notices())
    assert photos.ids.to_list() == ["a.jpg", "d.jpg"]


def test_a_later_site_keeps_the_first_site_s_classes(tmp_path):
    reader = PhotoReader()
    reader(write_images(tmp_path / "home", *(f"{grade}/x.jpg" for grade in (0, 1, 2, 3, 10))))
    assert reader.outcome == Outcome("classes", ("0", "1", "2", "3", "10"))
    away = write_images(tmp_path / "away", "0/x.jpg", "2/y.jpg", ".ipynb_checkpoints/z.jpg")
    assert reader(away)[0].data.labels.argmax(1).tolist() == [0, 2]
    with pytest.raises(InputError, match="'7', but the classes are"):
        reader(write_images(tmp_path / "odd", "7/x.jpg", "0/x.jpg"))


def test_class_folders_within_a_split(tmp_path):
    write_images(
        tmp_path, "train/ill/1.jpg", "train/well/2.jpg", "val/ill/3.jpg", "test/well/4.jpg"
    )
    found = read_photos(tmp_path, "ill")
    parts = [(part.ids.to_list(), part.labels.sum()) for part in found.parts(0)]
    assert parts == [
        (["train/ill/1.jpg", "train/well/2.jpg"], 1),
        (["val/ill/3.jpg"], 1),
        (["test/well/4.jpg"], 0),
    ]


def test_one_persons_eyes_on_both_sides_of_a_split_are_refused(tmp_path):
    by_column = site(tmp_path / "a", "image,label,patient,split\na,0,p,train\nb,1,p,test\n")
    by_name = write_images(tmp_path / "b", "train/0/7_left.jpg", "test/1/7_right.jpg")
    for folder in (by_column, by_name):
        with pytest.raises(InputError, match=r"1 patient\(s\) are in more than one part"):
            read_photos(folder)


def test_a_pattern_finds_the_patient(tmp_path):
    write_images(tmp_path, "0/P7-a.jpg", "1/P7-b.jpg", "1/P8-a.jpg")
    photos = read_photos(describe_site(tmp_path, patient_pattern=r"^P(\d+)")).data
    assert photos.patients.to_list() == ["7", "7", "8"]


def test_several_labels_keep_their_places_by_name(tmp_path):
    reader = PhotoReader()
    reader(site(tmp_path / "a", "image,dr,amd,age\na,1,0,50\nb,0,1,60\n"))
    assert reader.outcome == Outcome("labels", ("dr", "amd"))
    labels = reader(site(tmp_path / "b", "image,AMD,DR\na,1,0\nb,,1\n"))[0].data.labels
    np.testing.assert_array_equal(labels, [[0, 1], [1, np.nan]])


def test_every_unusable_image_is_named(tmp_path):
    site(tmp_path, "image,label\na,0\nb,1\nd,1\n" + "".join(f"gone{n},0\n" for n in range(30)))
    write(tmp_path / "images" / "a.jpg", b"\xff\xd8\xff")
    with pytest.raises(InputError) as error:
        read_photos(tmp_path)
    assert all(name in str(error.value) for name in ["a.jpg", *(f"gone{n}" for n in range(30))])
    assert len(read_photos(describe_site(tmp_path, skip_unusable=True)).data) == 2


@pytest.mark.parametrize(
    ("files", "table", "message"),
    [
        (["x/1.jpg", "y/1.jpg"], "1,0", "could be"),
        (["1.jpg", "1.png"], "1,0", "could be"),
        (["1.jpg"], "1,0\n1.jpg,1", "listed again"),
        (["test/1.jpg"], "train/1.jpg,0", "Missing"),
    ],
)
def test_a_name_never_matches_the_wrong_image(tmp_path, files, table, message):
    write_images(tmp_path / "images", *files)
    write(tmp_path / "labels.csv", f"image,label\n{table}\n")
    with pytest.raises(InputError, match=message):
        read_photos(tmp_path)


def test_a_frame_with_sites_and_a_filter(tmp_path):
    frame = pl.DataFrame(
        {"image": NAMES, "label": [0, 1, 1, 0], "site": list("nnss"), "age": [9, 50, 60, 70]}
    )
    described = describe_site(
        frame, images=write_images(tmp_path, *NAMES), filter={"age": {"min": 18}}
    )
    found = {site.name: site.data.ids.to_list() for site in PhotoReader()(described)}
    assert found == {"n": ["b.PNG"], "s": ["c.1.tif", "d.jpg"]}


def published(folder, name, *images):
    write(folder / "site.toml", f'published = "{name}"')
    return read_photos(write_images(folder, *images))


def test_ddr(tmp_path):
    write(tmp_path / "train.txt", "007-0004-000.jpg 0\n007-0005-000.jpg 5\n007-0006-000.jpg 4\n")
    write(tmp_path / "test.txt", "007-0007-000.jpg 2")
    names = "train/007-0004-000.jpg", "train/007-0006-000.jpg", "test/007-0007-000.jpg"
    found = published(tmp_path, "ddr", *names)
    assert found.data.labels.argmax(1).tolist() == [0, 4, 2]
    assert found.given_split.tolist() == [0, 0, 2]


def test_retina(tmp_path):
    folders = "1_normal", "2_cataract", "2_glaucoma", "3_retina_disease"
    found = published(tmp_path, "retina", *(f"dataset/{name}/1.png" for name in folders))
    assert (found.data.labels == np.eye(4)).all()


def test_odir(tmp_path):
    row = '4,4_left.jpg,4_right.jpg,mild nonproliferative retinopathy,"laser spot\uff0cmoderate non'
    row += ' proliferative retinopathy",0,1,0,0,0,0,0,1,4_{}.jpg\n'
    header = "ID,Left-Fundus,Right-Fundus,Left-Diagnostic Keywords,Right-Diagnostic Keywords,"
    write(
        tmp_path / "full_df.csv",
        f"{header}N,D,G,C,A,H,M,O,filename\n{row.format('left')}{row.format('right')}",
    )
    eyes = published(tmp_path, "odir-retinopathy", "images/4_left.jpg", "images/4_right.jpg").data
    assert (eyes.labels.tolist(), eyes.patients.to_list()) == ([[0], [1]], ["4", "4"])
    assert published(tmp_path, "odir").data.labels.tolist() == [[0, 1, 0, 0, 0, 0, 0, 1]] * 2


def test_odirs_retinopathy_with_no_grade_is_left_out(tmp_path):
    header = "ID,Left-Fundus,Right-Fundus,Left-Diagnostic Keywords,Right-Diagnostic Keywords\n"
    rows = "1,a,b,drusen\uff0cdiabetic retinopathy,proliferative diabetic retinopathy\n"
    rows += "2,c,d,suspected diabetic retinopathy,hypertensive retinopathy\n"
    write(tmp_path / "full_df.csv", header + rows)
    eyes = published(tmp_path, "odir-retinopathy", "a.jpg", "b.jpg", "c.jpg", "d.jpg").data
    assert (eyes.ids.to_list(), eyes.labels.tolist()) == (["b.jpg", "d.jpg"], [[1], [0]])


@pytest.fixture
def label_files(real_data, tmp_path):
    def copied(name):
        shutil.copytree(real_data / "label-files" / name, tmp_path / "labels")
        return sorted((tmp_path / "labels").iterdir())

    return copied


def test_idrid_as_published(label_files, tmp_path):
    label_files("idrid")
    counts = {"a. Training Set": 413, "b. Testing Set": 103}
    names = [f"{part}/IDRiD_{n + 1:03}.jpg" for part, count in counts.items() for n in range(count)]
    found = published(tmp_path, "idrid", *names)
    assert found.data.ids.n_unique() == found.data.paths.n_unique() == 516
    assert np.bincount(found.given_split).tolist() == [413, 0, 103]
    assert found.data.labels.argmax(1)[[0, 413]].tolist() == [3, 4]


def test_papila_as_published(label_files, tmp_path):
    ids = pl.read_excel(label_files("papila")[0], has_header=False)[3:, 0]
    names = [f"FundusImages/RET{one[1:]}{eye}.jpg" for one in ids for eye in ("OD", "OS")]
    photos = published(tmp_path, "papila", *names).data
    assert photos.labels[photos.ids.str.contains("OD").to_numpy()].sum(0).tolist() == [170, 40, 34]
    assert photos.patients.n_unique() == len(photos) / 2 == 244


def test_messidor_as_published(label_files, tmp_path):
    names = pl.read_csv(label_files("messidor2")[0])["image_id"].str.replace(".jpg", ".JPG")
    assert len(published(tmp_path, "messidor2", *(f"IMAGES/{name}" for name in names)).data) == 1744


def test_rfmid_as_published(label_files, tmp_path):
    table = pl.read_csv(label_files("rfmid")[0])
    found = published(tmp_path, "rfmid", *(f"Training/{one}.png" for one in table[:, 0]))
    assert (found.data.labels == table[:, 1:].to_numpy()).all()
    assert found.given_split is None


def test_two_definitions_of_the_event_give_an_error_or_a_notice(tmp_path, caplog):
    graded = labelled(tmp_path / "a", [0, 1, 2, 3], 'positive = ">=2"')
    with pytest.raises(InputError, match="has its own event"):
        read_photos(graded, ">=3")
    assert read_photos(graded, ">=3", outcome=Outcome()).data.labels.sum() == 2
    assert "Its own is used" in caplog.text
    reader = PhotoReader()
    reader(graded)
    assert reader(labelled(tmp_path / "b", [0, 2, 2, 3]))[0].data.labels.sum() == 3


def test_one_parts_labels_never_take_another_parts_images(tmp_path):
    write(tmp_path / "b. RFMiD_Validation_Labels.csv", "ID,DR,MH\n1,1,0\n")
    with pytest.raises(InputError, match="holds no folder"):
        published(tmp_path, "rfmid", "a. Training Set/1.png")
    found = published(tmp_path, "rfmid", "b. Validation Set/1.png")
    assert "Validation" in found.data.paths[0]


@pytest.mark.parametrize("form", ["{p}_set/{c}", "{c}/{p}", "{p}/images/{c}", "all/{p}/{c}"])
def test_the_folders_of_a_split_are_never_the_classes(tmp_path, form):
    folders = [form.format(p=p, c=c) for p in ("train", "test") for c in ("ill", "well")]
    found = read_photos(write_images(tmp_path, *(f"{f}/x.png" for f in folders)), "ill")
    paths = found.data.ids
    assert (found.data.labels[:, 0] == paths.str.contains("ill").to_numpy()).all()
    assert (found.given_split == 2 * paths.str.contains("test").to_numpy()).all()
    with pytest.raises(InputError, match=r"overview\.png"):
        read_photos(write_images(tmp_path, "overview.png"), "ill")


@pytest.mark.parametrize("positive", [">=2", "glaucoma"])
def test_folders_that_name_no_class_give_no_labels(tmp_path, positive):
    write_images(tmp_path, "monday/x.png", "tuesday/y.png")
    assert np.isnan(read_photos(tmp_path, positive, outcome=Outcome()).data.labels).all()


def test_keywords_are_read_phrase_by_phrase(tmp_path):
    texts = ["Glaucoma", '"no glaucoma, drusen"', '"dust, blurred"', '"no drusen, early glaucoma"']
    toml = 'ungradable = "blurred"\nkeywords = { g = "glaucoma" }'
    assert read_photos(labelled(tmp_path, texts, toml)).data.labels[:, 0].tolist() == [1, 0, 1]


def test_a_stray_value_does_not_hide_a_label(tmp_path):
    with pytest.raises(InputError, match="'-1'"):
        read_photos(site(tmp_path, "image,x,y,z\na,0,1,0\nb,1,0,1\nc.1,0,1,1\nd,1,1,-1\n"))


def test_a_filter_chooses_among_repeated_rows(tmp_path):
    table = "image,label,grader\na,0,A\na,0,B\nb,0,A\nb,1,B\n"
    photos = read_photos(site(tmp_path, table, 'filter = { grader = "B" }')).data
    assert photos.labels[:, 0].tolist() == [0, 1]


def test_a_mask_is_not_read_as_a_photograph(tmp_path):
    write(
        write_images(tmp_path, "masks/1.png", "photos/2.png") / "labels.csv",
        "image,label\n1,0\n2,1\n",
    )
    with pytest.raises(InputError, match="Missing: 1"):
        read_photos(tmp_path)


def test_repeated_shots_of_an_eye_have_one_patient(tmp_path):
    write_images(tmp_path, "17_left.jpg", "17_left2.jpg", "17_left (1).jpg", "17OD.jpg")
    assert set(read_photos(tmp_path).data.patients) == {"17"}


def test_ids_are_the_same_without_the_label_file(tmp_path):
    (labelled(tmp_path, [0, 1, 1, 0]) / "labels.csv").unlink()
    assert read_photos(tmp_path).data.ids.to_list() == list(NAMES)
