"""Files as people save them give the clean file's table, or a message that names the cause."""

import json

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

from jaxlogreg.cli.reading import Selection, load, load_validation
from tests.cases import command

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
        CLEAN.encode("utf-16-le"),
        "Who got sick, by town\n\n" + CLEAN,
        CLEAN.replace("\n", "\n\n") + ",,,\n,\n",
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("sick", "sick,,"),
        CLEAN.replace("\n", ",\n").replace("sick,", "sick"),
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
        ("% A study\n@RELATION study\n@attribute sick {0,1}\n@data\n1\n", "ARFF"),
        (b"PK\x03\x04" + bytes(range(256)), "save a workbook as CSV"),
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


def test_codes_keep_their_zeros(tmp_path):
    X = read(tmp_path, "zip,sick\n007,1\n7,0\n", categorical={"zip": None}).arguments["X"]
    assert X["zip"].to_pylist() == ["007", "7"]


@pytest.mark.parametrize("column", ["kind", "sick"])
@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_look_alikes_are_refused_unless_they_are_meant(column, suffix, tmp_path):
    frame = pd.DataFrame({"kind": list("aba"), "sick": list("nyn")} | {column: ["well", "ill", "WELL"]})
    content = getattr(frame, f"to_{suffix}")(index=False)
    with pytest.raises(ValueError, match=f"'{column}' has both 'well' and 'WELL'.*--exact-levels"):
        read(tmp_path, content, f"in.{suffix}")
    assert read(tmp_path, content, f"in.{suffix}", exact_levels=True).kept.all()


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


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_one_accent_at_the_end_of_a_long_file_is_read(encoding, tmp_path):
    content = ("town,sick\n" + "Paris,1\n" * 40_000 + "Orléans,0\n").encode(encoding)
    assert read(tmp_path, content).arguments["X"]["town"][-1].as_py() == "Orléans"


def test_a_control_character_may_be_the_separator(tmp_path):
    assert read(tmp_path, CLEAN.replace(",", "\x01"), separator="\x01").arguments["X"].to_pydict() == TABLE


@pytest.mark.parametrize(
    ("content", "first"), [("1,5;2,5;0\n3,5;4,5;1\n", [1.5, 3.5]), ("a;b,2,0\nc;d,4,1\n", ["a;b", "c;d"])]
)
def test_with_no_header_the_cells_show_the_separator(content, first, tmp_path):
    assert read(tmp_path, content, target="2", header=False).arguments["X"]["0"].to_pylist() == first


@pytest.mark.parametrize("delimiter", [" ", ",", "\t"])
@pytest.mark.parametrize("names", [["a", "sick"], ["sick", "a"]])
def test_the_header_that_savetxt_writes(delimiter, names, tmp_path):
    frame = pd.DataFrame({"a": [0.5, -2], "sick": [1, 0]})[names]
    np.savetxt(tmp_path / "in.txt", frame, delimiter=delimiter, header="A title\n" + delimiter.join(names))
    arguments = load(Selection(tmp_path / "in.txt", "sick")).arguments
    assert (arguments["X"].to_pydict(), arguments["y"].tolist()) == ({"a": [0.5, -2]}, [1, 0])


@pytest.mark.parametrize("name", ["#", "# of visits", "#rooms"])
def test_a_name_may_begin_with_a_number_sign(name, tmp_path):
    assert read(tmp_path, f"{name},sick\n3,1\n4,0\n").arguments["X"].to_pydict() == {name: [3, 4]}


@pytest.mark.parametrize(
    ("encoding", "labels"),
    [
        ("cp1250", ["zemřel", "přežil"]),
        ("cp1251", ["да", "нет"]),
        ("cp1253", ["ναι", "όχι"]),
        ("cp1254", ["evet", "hayır"]),
        ("cp932", ["男性", "女性"]),
        ("gb18030", ["是", "否"]),
    ],
)
def test_another_code_page_must_be_named(encoding, labels, tmp_path):
    content = ("age,sick\n" + "".join(f"{age},{labels[age % 2]}\n" for age in range(40))).encode(encoding)
    with pytest.raises(ValueError, match=r"not Unicode.*--encoding"):
        read(tmp_path, content)
    assert read(tmp_path, content, encoding=encoding).arguments["y"].tolist() == labels * 20


WORDS = "town,sick\n" + "Bath,yes\nYork,no\nBath,no\n" * 4


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN * 2, "line 5 repeats the header"),
        (WORDS * 3, "line 14 repeats the header"),
        (WORDS + '\ufeff"Sick","Town"\nyes,Bath\n', "line 14 repeats the header"),
        (CLEAN + CLEAN.replace("age", "years"), "line 5 repeats the header"),
        (WORDS.replace("\n", "\nWhere do you live?,Were you sick?\n", 1), "line 2 .* second header"),
        (WORDS.replace("\n", "\nResponse,Response\n", 1), "line 2 .* second header"),
    ],
)
def test_a_header_among_the_rows_is_refused(content, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        read(tmp_path, content)


@pytest.mark.parametrize(
    "content",
    [
        "smoker,sick\n" + "smoker,sick\nsmoker,well\nnever,sick\nnever,well\n" * 2,
        "0,1,sick\n0,1,1\n1,1,0\n0,0,1\n1,0,0\n",
        WORDS.replace("\n", "\nHull,yes\n", 1),
    ],
)
def test_rows_that_resemble_a_header_are_data(content, tmp_path):
    assert len(read(tmp_path, content).arguments["y"]) == content.count("\n") - 1


def test_a_line_of_numbers_is_the_header_if_it_names_what_is_asked_for(tmp_path):
    rows = "0.5,1.5,2.5,no\n0.1,0.7,0.2,yes\n0.3,0.4,0.9,no\n"
    assert read(tmp_path, "900,850,700,sick\n" + rows).arguments["X"].column_names == ["900", "850", "700"]
    assert len(read(tmp_path, "900,850,700,4\n" + rows, target="4", features=["900", "700"]).kept) == 3
    with pytest.raises(ValueError, match="--no-header"):
        read(tmp_path, "0.9,0.2,0.4,no\n" + rows, target="no")


def test_a_dash_is_negative_beside_a_plus_and_otherwise_missing(tmp_path):
    loaded = read(tmp_path, "test,town,sick\n++,Bath,+\n-,York,-\n-,-,+\n?,York,-\n", missing="drop")
    assert (loaded.arguments["X"]["test"].to_pylist(), loaded.arguments["y"].tolist()) == (["++", "-"], ["+", "-"])


@pytest.mark.parametrize("labels", [["07", "7", "70"], ["-", "+"], ["12345678901234567", "12345678901234568"]])
def test_labels_stay_as_written_in_the_validation_file_too(labels, tmp_path):
    content = "age,sick\n" + "".join(f"30,{label}\n" for label in [*labels, "NA"])
    training, held = read(tmp_path, content, missing="drop"), tmp_path / "held.csv"
    assert training.arguments["y"].tolist() == labels
    for label in labels:
        held.write_text(f"age,sick\n30,{label}\n")
        assert load_validation(held, Selection(held, "sick"), training)[1].tolist() == [label]


def test_padded_numbers_are_numbers_unless_two_codes_would_merge(tmp_path):
    arguments = read(tmp_path, "month,n,sick\n01,09,03\n12,10,10\n", trials="n").arguments
    assert (arguments["X"]["month"].to_pylist(), arguments["y"].tolist()) == ([1, 12], [3, 10])
    with pytest.raises(ValueError, match=r"line 3, column 'ward': '7' and '07' are one number.*--categorical"):
        read(tmp_path, "ward,sick\n07,1\n7,0\n")


@pytest.mark.parametrize("labels", [["1", "2", "3+"], ["0.25", "0.5", "0.75"]])
def test_the_target_may_be_named_as_a_category(labels, tmp_path):
    (path := tmp_path / "in.csv").write_text("age,sick\n" + "".join(f"{n},{labels[n % 3]}\n" for n in range(30)))
    assert json.loads(command("fit", path, "--target", "sick", "--categorical", "sick", "--json"))["classes"] == labels
    with pytest.raises(ValueError, match="--event"):
        command("fit", path, "--target", "sick", "--categorical", f"sick={labels[0]}")


@pytest.mark.parametrize(("left", "labels"), [("C(sick)", ["1", "2", "3+"]), ("sick", ["07", "7", "70"])])
def test_a_formulas_labels_stay_as_written(left, labels, tmp_path):
    (path := tmp_path / "in.csv").write_text("age,sick\n" + "".join(f"{n},{labels[n % 3]}\n" for n in range(30)))
    assert json.loads(command("fit", path, "--formula", f"{left} ~ age", "--json"))["classes"] == labels


def test_a_libsvm_index_that_training_never_used_is_left_out(tmp_path):
    training = read(tmp_path, "1 1:1\n0 2:2\n", "train.svm", target=None)
    selection, held = Selection(tmp_path / "train.svm"), tmp_path / "held.svm"
    held.write_text("1 1:3 9:1\n0 2:4\n")
    assert load_validation(held, selection, training)[0].toarray().tolist() == [[3, 0], [0, 4]]
    held.write_text("1 0:3\n0 1:4\n")
    with pytest.raises(ValueError, match="number them alike"):
        load_validation(held, selection, training)


def test_a_saved_bfloat16_is_named(tmp_path):
    np.savez(tmp_path / "in.npz", a=np.ones(2, jnp.bfloat16), sick=[0, 1])
    with pytest.raises(ValueError, match=r"'a' holds raw bytes.*bfloat16"):
        load(Selection(tmp_path / "in.npz", "sick"))


def test_two_ways_to_write_an_accent_are_no_two_classes(tmp_path):
    content = "drink,sick\ncaf\u00e9,1\ncafe\u0301,0\n"
    assert read(tmp_path, content, target="drink").arguments["y"].tolist() == ["caf\u00e9"] * 2
