"""Files as people save them give the clean file's table, or a message that names the cause."""

import numpy as np
import pandas as pd
import pytest

from jaxlogreg.cli.reading import Selection, load

CLEAN = "age,town,dose,sick\n41,Besançon,0.5,1\n37,Orléans,12.25,0\n1200,Besançon,-3,0\n"
TABLE = {"age": [41, 37, 1200], "town": ["Besançon", "Orléans", "Besançon"], "dose": [0.5, 12.25, -3]}
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")


def read(tmp_path, content, name="in.csv", **options):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return load(Selection(tmp_path / name, **{"target": "sick"} | options))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        SEMICOLONS,
        "sep=;\n" + SEMICOLONS,
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r"),
        CLEAN.encode("cp1252"),
        "Who got sick, by town\n\n" + CLEAN,
        CLEAN.replace("\n", "\n\n") + ",,,\n,\n",
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("12.25", "+1.225E1").replace("-3", "−3").rstrip(),
        pd.DataFrame(TABLE | {"sick": [1, 0, 0]}).to_csv(quoting=1),
    ],
)
def test_as_people_save_it(content, tmp_path):
    arguments = read(tmp_path, content).arguments
    assert arguments["X"].to_pydict() == TABLE
    assert arguments["y"].tolist() == [1, 0, 0]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        ("age,sick\n", "no rows"),
        (CLEAN.replace("sick", "sicks"), "did you mean 'sicks'"),
        (CLEAN.replace("dose", "age"), "more than one column named 'age'"),
        ("Title\n" + CLEAN.replace("\n37", "\n\n3y"), "line 5, column 'age': '3y' is text among numbers"),
        (CLEAN.replace("0.5", "NA"), "line 2, column 'dose': the value is missing"),
        (CLEAN.replace("0.5", "inf"), "line 2, column 'dose': the value is infinite"),
        (CLEAN.replace("37,", ""), "line 3 .* has 3 cells"),
        (CLEAN.replace(",0\n1200", ',"0\n1200'), "line 3, column 'sick'.*quote"),
        (CLEAN.replace("1200", '"1,200"'), "'1,200' may be a decimal or"),
        (SEMICOLONS.replace("1200", "1.200"), "'1.200' may be a decimal or"),
        (SEMICOLONS.replace("41", "41.5"), "'age' has decimal points and 'dose' has decimal commas"),
        ("rate,sick\n5%,1\n7%,0\n", "'5%' is not a plain number"),
    ],
)
def test_what_is_broken_or_ambiguous_is_named(content, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        read(tmp_path, content)


def test_a_stated_decimal_mark_settles_thousands(tmp_path):
    assert read(tmp_path, SEMICOLONS.replace("1200", "1.200"), decimal=",").arguments["X"].to_pydict() == TABLE


@pytest.mark.parametrize("spelling", ["", "NA", "n/a", "NaN", "NULL", "#N/A", "?", "None"])
def test_rows_are_dropped_when_asked_and_counted(spelling, tmp_path, capsys):
    loaded = read(tmp_path, CLEAN.replace("37", spelling), missing="drop")
    assert loaded.arguments["X"]["age"].to_pylist() == [41, 1200]
    assert "Dropped 1 of 3" in capsys.readouterr().err


def test_codes_keep_their_zeros_and_look_alikes_are_pointed_out(tmp_path):
    with pytest.warns(UserWarning, match="'A1', 'a 1'"):
        X = read(tmp_path, "zip,kind,sick\n007,A1,1\n7,a 1,0\n", categorical={"zip": None}).arguments["X"]
    assert X["zip"].to_pylist() == ["007", "7"]


def test_other_formats(tmp_path):
    matrix = np.array([[1.0, 0, 1], [0, 2.5, 0]])
    np.save(tmp_path / "a.npy", matrix)
    np.savez(tmp_path / "a.npz", X=matrix[:, :2], y=matrix[:, 2])
    (tmp_path / "a.libsvm").write_text("1 1:1\n0 2:2.5\n")
    for name, target in (("a.npy", "-1"), ("a.npz", None), ("a.libsvm", None)):
        arguments = load(Selection(tmp_path / name, target)).arguments
        assert (arguments["X"] @ np.eye(2)).tolist() == matrix[:, :2].tolist()
        assert arguments["y"].tolist() == [1, 0]


def test_whole_thousands_beside_decimal_commas_are_not_read_as_units(tmp_path):
    content = "pay\tdose\tsick\n500\t0,5\t1\n1.000\t1,5\t0\n2.000\t2,5\t1\n"
    with pytest.raises(ValueError, match=r"'1\.000' may be a decimal or"):
        read(tmp_path, content)
    assert read(tmp_path, content, decimal=",").arguments["X"]["pay"].to_pylist() == [500, 1000, 2000]


def test_codes_that_are_equal_as_numbers_stay_apart(tmp_path):
    X = read(tmp_path, "code,sick\n250.1,1\n250.10,0\n401,1\n", categorical={"code": None}).arguments["X"]
    assert X["code"].to_pylist() == ["250.1", "250.10", "401"]


def test_the_spellings_of_missing_can_be_replaced(tmp_path):
    loaded = read(tmp_path, "region,age,sick\nNA,40,+\nEU,50,-\nEU,-99,-\n", na=["-99"], missing="drop")
    assert loaded.arguments["X"].to_pydict() == {"region": ["NA", "EU"], "age": [40, 50]}
    assert loaded.arguments["y"].tolist() == ["+", "-"]


def test_true_and_false_are_booleans_but_as_labels_keep_their_spelling(tmp_path):
    arguments = read(tmp_path, "smokes,sick\nTRUE,TRUE\nfalse,FALSE\n").arguments
    assert (arguments["X"]["smokes"].to_pylist(), arguments["y"].tolist()) == ([True, False], ["TRUE", "FALSE"])
