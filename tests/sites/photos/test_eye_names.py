import pytest
from pictures import read_photos, write_images

from secondsite import InputError
from secondsite.sites.photos.eye_names import patients_in_names


@pytest.mark.parametrize(
    ("left", "right", "patient"),
    [
        ("35_l1", "35_r2", "35"),
        ("Image_08L", "Image_08R", "image_08"),
        ("RET035OS", "RET035OD", "ret035"),
        ("35_OS_2021-04-01_macula", "35_OD_3", "35"),
        ("35_left_disc", "35_right (copy 2)", "35"),
        ("35 - Left Eye", "35 (RIGHT)", "35"),
        ("35_lefteye", "35_rightEye", "35"),
        ("35_eyeLeft", "35_eyeRight", "35_eye"),
        ("35ABOS", "35ABOD", "35ab"),
        ("35_OSdisc", "35_ODmacula", "35"),
        ("35 LE F2", "35 RE F1", "35"),
        ("35_OI_f_1", "35_OD_f_2", "35"),
        ("35_ojo_izquierdo", "35_ojo_derecho", "35_ojo"),
        ("35-OE", "35-direito", "35"),
        ("35_OG", "35_droit", "35"),
        ("35_links", "35_rechts", "35"),
        ("35左眼", "35_右眼_黄斑", "35"),
        ("2021_r1_35_left", "2021_r1_35_right", "2021_r1_35"),
    ],
)
def test_the_patient_stands_before_the_mark_for_the_eye(left, right, patient):
    assert patients_in_names([f"{left}.jpg", f"{right}.jpg"]) == [patient] * 2


@pytest.mark.parametrize(
    "stems",
    [
        ["7_lesion", "7_retina", "7_large", "7_raw", "7_normal", "7_color", "7_léger"],
        ["7_good", "7_photos", "7_odd", "7_osteo", "7_blood_2", "7_GOOD"],
        ["7_bright", "8_bright"],
        ["20210401_r001", "20210401_r002"],
        ["left_7", "right_7", "l1", "r1"],
        ["7_g", "7_dr", "7_h", "7_A", "7_D", "20051020_43808_0100_PP", "000c1434d8d7"],
    ],
)
def test_an_ordinary_name_marks_no_eye(stems):
    assert not any(patients_in_names([f"{stem}.jpg" for stem in stems]))


def test_eyes_with_short_marks_cannot_cross_a_split(tmp_path):
    write_images(tmp_path, "train/0/5_l2.jpg", "train/1/6_r1.jpg", "test/0/5_r1.jpg")
    with pytest.raises(InputError, match=r"1 patient\(s\) are in more than one part"):
        read_photos(tmp_path)
