"""Names that several files share, and names whose accents are stored apart."""

import unicodedata
from pathlib import Path

import polars as pl
import pytest
from builders import write
from pictures import encoded, picture, read_photos, write_images

from secondsite import InputError, describe_site, inspect
from secondsite.sites.photos.description import ImageDescription
from secondsite.sites.photos.lesions import find_masks


def decomposed(name):
    return unicodedata.normalize("NFD", name)


def files_read(folder, published):
    paths = read_photos(describe_site(folder, published=published)).data.paths
    return [Path(path).relative_to(folder).as_posix() for path in paths]


@pytest.mark.parametrize("published", ["odir", "odir-retinopathy"])
@pytest.mark.parametrize(
    "folders", [["preprocessed_images", "ODIR-5K/ODIR-5K/Training Images"], ["repacked"]]
)
def test_odir_as_downloaded(tmp_path, published, folders):
    header = "ID,Left-Fundus,Right-Fundus,Left-Diagnostic Keywords,Right-Diagnostic Keywords,"
    row = "3,3_left.jpg,3_right.jpg,normal fundus,drusen,0,0,0,0,0,0,0,1,3_{}.jpg\n"
    rows = row.format("left") + row.format("right")
    write(tmp_path / "full_df.csv", f"{header}N,D,G,C,A,H,M,O,filename\n{rows}")
    names = [f"{folder}/3_{eye}.jpg" for folder in folders for eye in ("left", "right")]
    assert files_read(write_images(tmp_path, *names), published) == names[:2]


def test_ddr_as_downloaded(tmp_path):
    graded = []
    for number, part in enumerate(("train", "valid", "test")):
        write(tmp_path / f"DR_grading/{part}.txt", f"007-{number}.jpg {number}\n")
        graded.append(f"DR_grading/{part}/007-{number}.jpg")
        others = f"image/007-{number}.jpg", f"label/EX/007-{number}.tif"
        write_images(tmp_path / "lesion_segmentation" / part, *others)
    assert files_read(write_images(tmp_path, *graded), "ddr") == graded


def test_idrid_as_downloaded(tmp_path):
    names = []
    for task in ("B. Disease Grading", "A. Segmentation", "C. Localization"):
        parts = "a. Training Set", "b. Testing Set"
        names += [f"{task}/1. Original Images/{part}/IDRiD_001.jpg" for part in parts]
    for letter, part in (("a", "Training"), ("b", "Testing")):
        name = f"2. Groundtruths/{letter}. IDRiD_Disease Grading_{part} Labels.csv"
        write(tmp_path / "B. Disease Grading" / name, "Image name,Retinopathy grade\nIDRiD_001,2\n")
    assert files_read(write_images(tmp_path, *names), "idrid") == names[:2]


def test_a_folder_inside_one_of_the_same_name_is_searched_once(tmp_path):
    write(tmp_path / "RFMiD_Training_Labels.csv", "ID,DR,MH\n1,1,0\n")
    name = "Training Set/Training/1.png"
    assert files_read(write_images(tmp_path, name), "rfmid") == [name]


@pytest.mark.parametrize("start", ["", "a long name " * 8])
def test_the_files_that_a_name_could_be_are_told_apart(tmp_path, start):
    write_images(tmp_path, f"{start}x/set/1.jpg", f"{start}y/set/1.jpg")
    write(tmp_path / "list.csv", "image,label\n1,0\n")
    with pytest.raises(InputError, match=f"be {start}x/set/1.jpg, {start}y/set/1.jpg"):
        read_photos(describe_site(tmp_path, parts=[{"data": "list.csv", "images": "set"}]))


def test_decomposed_folders_give_composed_classes_ids_and_patients(tmp_path):
    names = ["légère/zoë1_left.jpg", "sévère/zoë1_right.jpg"]
    photos = read_photos(write_images(tmp_path, *map(decomposed, names)), "sévère").data
    assert photos.labels[:, 0].tolist() == [0, 1]
    assert (photos.ids.to_list(), set(photos.patients)) == (names, {"zoë1"})


def test_composed_cells_and_settings_find_decomposed_files(tmp_path):
    path = write_images(tmp_path, decomposed("Zürich/é.jpg")) / "Zürich/é.jpg"
    write(tmp_path / decomposed("clé.csv"), "image,label\né,1\n")
    sources = [
        pl.DataFrame({"image": [str(path)], "label": [1]}),
        describe_site(pl.DataFrame({"image": ["é.jpg"], "label": [1]}), images=path.parent),
        describe_site(tmp_path, parts=[{"data": "clé.csv", "images": "Zürich"}]),
    ]
    for source in sources:
        assert read_photos(source).data.ids[0].endswith("é.jpg")


def test_a_mask_fits_either_spelling(tmp_path):
    mask, photo = decomposed("masks/é_EX.png"), tmp_path / "é.jpg"
    description = ImageDescription(data=write_images(tmp_path, mask))
    assert find_masks(description, [photo]) == {photo: {tmp_path / mask: "ex"}}


def test_two_spellings_of_one_name_are_refused(tmp_path):
    if len(list(write_images(tmp_path, "é.jpg", decomposed("é.jpg")).iterdir())) == 1:
        pytest.skip("This file system takes them as one name.")
    with pytest.raises(InputError, match=r"'e\\u0301.jpg', '\\xe9.jpg' are two spellings"):
        read_photos(tmp_path)


def test_a_label_file_has_an_encoding_and_no_rounded_ids(tmp_path):
    write(tmp_path / "images" / "Łucja.png", encoded(picture()))
    write(tmp_path / "labels.csv", "image,label\nŁucja.png,1\n".encode("cp1250"))
    (photos,) = inspect(
        describe_site(tmp_path, encoding="cp1250"), out=tmp_path / "a"
    ).sites.values()
    assert photos.ids.to_list() == ["Łucja.png"]
    write(tmp_path / "labels.csv", "image,label,patient\nŁucja.png,1,3.10042E+14\n")
    with pytest.raises(InputError, match="ids were rounded"):
        inspect(tmp_path, out=tmp_path / "b")
