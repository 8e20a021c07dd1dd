import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxlogreg as jlr
from jaxlogreg.cli import main
from jaxlogreg.cli.writing import write_csv
from tests.cases import ROOT, command, logistic, trial

CONFIGS = sorted((ROOT / "configs").glob("*.toml"))
X, Y = logistic()
FRAME = pd.DataFrame(X, columns=list("abcd")).assign(outcome=np.array(["=1+1", "well"])[Y])
pytestmark = pytest.mark.filterwarnings("ignore::jaxlogreg.FitWarning")
NUMBERS = pd.DataFrame(X, columns=list("abcd"))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    FRAME.to_csv("data.csv", index=False)
    FRAME.to_parquet("data.parquet", row_group_size=70)
    return tmp_path


def test_fit_then_predict(folder):
    expected = jlr.fit(X, Y, l2=2.0, covariance="laplace")
    found = json.loads(
        command("fit", "data.csv", "--target", "outcome", "--l2", 2, "--json", "--out", "m", "--plot", "m.png")
    )
    assert (found["status"], found["rows"], found["classes"]) == ("CONVERGED", 300, ["=1+1", "well"])
    assert_allclose(list(found["stderr"].values()), expected.posterior.stderr.coef)
    assert (folder / "m.png").read_bytes().startswith(b"\x89PNG")
    FRAME[list("dcba")].to_csv("new.csv", index=False, sep=";", decimal=",")
    printed = pd.read_csv(io.StringIO(command("predict", "m", "new.csv")))
    assert_allclose(printed["p(well)"], expected.predict_proba(X)[:, 1])
    assert set(printed["prediction"]) == {"'=1+1", "well"}


def test_a_streamed_file(folder):
    found = json.loads(command("fit", "data.parquet", "--target", "outcome", "--stream", "--json"))
    assert_allclose(list(found["coef"].values()), jlr.fit(X, Y).coef, atol=1e-6)


def test_sweep(folder):
    found = json.loads(
        command(
            "sweep",
            "data.csv",
            "--target",
            "outcome",
            "--l2",
            "0.1,3,300",
            "--cv",
            3,
            "--json",
            "--table",
            "t.csv",
            "--plot",
            "s.svg",
        )
    )
    assert found["best_setting"] == {"l2": pd.read_csv("t.csv").groupby("l2")["log_loss"].mean().idxmin()}


def test_a_fit_that_does_not_converge_is_printed_and_exits_with_3(folder):
    assert "MAX_STEPS" in command("fit", "data.csv", "--target", "outcome", "--max-steps", 1, code=3)


def test_mistakes_give_no_traceback(folder):
    def run(*args):
        return subprocess.run([sys.executable, "-m", "jaxlogreg", *args], capture_output=True, text=True)

    mistake, helped = run("fit", "data.csv", "--target", "outcom"), run("fit", "--help")
    assert mistake.returncode == 1
    assert "did you mean 'outcome'" in mistake.stderr
    assert "Traceback" not in mistake.stderr
    assert "--target" in helped.stdout


@pytest.mark.parametrize("config", CONFIGS, ids=lambda path: path.stem)
def test_the_shipped_configs_show_what_they_say(config, folder):
    brief = ["--set", "sweep.grid.batch_size=[16, 256]", "--set", "sweep.max_steps=200", "--set", "sweep.history=20"]
    command("run", config, *brief * (config.stem == "large_batch"))
    out = folder / "results" / config.stem
    results = json.loads((out / "results.json").read_text())
    assert list(out.glob("*.png"))
    assert json.loads((out / "environment.json").read_text())["versions"]["jaxlogreg"] == jlr.__version__
    fits = list(results.get("fits", {}).values())
    if config.stem == "mle_vs_map":
        assert [fit["status"] for fit in fits] == ["SEPARATED", "CONVERGED"]
        command("run", out / "config.json", "--out", "again")
        assert json.loads((folder / "again/results.json").read_text())["fits"]["MAP"]["coef"] == fits[1]["coef"]
    elif config.stem == "large_batch":
        steps = pd.read_csv(out / "sweep.csv").groupby("batch_size").steps_to_goal.min()
        assert steps[256] <= 60 < steps[16]
    elif config.stem == "optimisers":
        assert_allclose([fit["objective"] for fit in fits], fits[-1]["objective"], rtol=0.03)
    elif fits:
        assert_allclose([fit["objective"] for fit in fits], fits[-1]["objective"], rtol=1e-8)
    else:
        assert results["sweep"]["best_setting"]["l2"] == 10


STUDY = """
[data]
file = "data.csv"
validation = "held.csv"
target = "outcome"
[fit]
tol = 0
max_steps = 3
reduction = "mean"
[fits.stepped.solver]
name = "sgd"
learning_rate = { name = "piecewise_constant_schedule", init_value = 0.5, boundaries_and_scales = { 2 = 0.1 } }
[fits."../grouped"]
tol = 1e-12
max_steps = 50
penalty = { name = "group_lasso", strength = 0.1, groups = [0, 0, 1, 1] }
[sweep]
grid = { solver = ["gradient_descent", { name = "sgd", momentum = 0.9 }], learning_rate = [0.1, 0.5] }
"""


def test_a_config_with_validation_schedules_solvers_and_overrides(folder):
    FRAME[:50][["outcome", *"dcba"]].to_csv("held.csv", index=False)
    Path("study.toml").write_text(STUDY)
    command("run", "study.toml", "--set", "fit.max_steps=6", "--set", "sweep.select=accuracy", "--out", "out")
    run = {"reduction": "mean", "tol": 0, "max_steps": 6, "validation": (X[:50], Y[:50])}
    expected = jlr.fit(X, Y, solver=optax.sgd(lambda step: 0.5 - 0.45 * (step >= 2)), **run)
    found = jlr.load("out/stepped.safetensors").validation_history["log_loss"]
    assert_allclose(found, expected.validation_history["log_loss"], rtol=1e-6)
    grouped = jlr.fit(X, Y, penalty=jlr.GroupLasso(30.0, [0, 0, 1, 1]))
    assert_allclose(jlr.load("out/2--grouped.safetensors").coef, grouped.coef, atol=1e-5)
    result = jlr.load("out/sweep.safetensors")
    assert (result.select, result.best_setting) == (
        "accuracy",
        json.loads(Path("out/results.json").read_text())["sweep"]["best_setting"],
    )
    assert_allclose(result.coef[3, 0], jlr.fit(X, Y, solver=optax.sgd(0.5, 0.9), **run).coef)
    assert not list(folder.glob("*.safetensors")) and Path("out/learning_curves.png").exists()
    for override, cause in [("fit.tol=1", "would change nothing"), ("data.file.x=1", "not a table"), ("tol", "form")]:
        with pytest.raises(ValueError, match=cause):
            command("run", "out/config.json", "--set", override)


def test_formulas_counts_and_the_event(folder):
    frame = trial().assign(n=3).eval("s = y * ward")
    frame.assign(note=None).to_csv("trial.csv", index=False)
    formula = "s ~ bs(age, df=4) + site"
    expected = jlr.fit_formula(formula, frame, trials="n", alpha=2.0, l1_ratio=0.5, standardize=True)
    flags = "--trials", "n", "--alpha", 2, "--l1-ratio", 0.5, "--standardize", "--validation", "trial.csv"
    command("fit", "trial.csv", "--formula", formula, *flags, "--out", "m")
    with pytest.raises(ValueError, match="--trusted"):
        command("predict", "m", "trial.csv")
    printed = pd.read_csv(io.StringIO(command("predict", "m", "trial.csv", "--trusted")))
    assert_allclose(printed["p(1)"], expected.predict_proba(frame)[:, 1])
    found = json.loads(command("sweep", "trial.csv", "--formula", "y ~ age", "--event", 0, "--l2", 0, "--json"))
    assert_allclose(found["best"]["coef"]["age"], -jlr.fit(frame[["age"]], frame.y).coef)

    Path("study.toml").write_text(
        f'check_gradient = true\n[data]\nfile = "trial.csv"\nformula = "{formula}"\ntrials = "n"\n'
        "[fit]\nalpha = 2\nl1_ratio = 0.5\nstandardize = true"
    )
    with pytest.raises(ValueError, match="--trusted"):
        command("run", "study.toml")
    command("run", "study.toml", "--trusted")
    assert_allclose(jlr.load("results/study/fit.safetensors", trusted=True).coef, expected.coef)


def test_flags_for_research(folder):
    shared = "data.csv", "--target", "outcome", "--validation", "data.parquet", "--reduction", "mean", "--json"
    flags = "--solver", "gradient_descent", "--label-smoothing", 0.1, "--scores", "brier", "--patience", 2
    found = json.loads(command("fit", *shared, *flags, "--learning-rate", 10))
    keywords = {"label_smoothing": 0.1, "reduction": "mean", "validation": (X, Y), "patience": 2, "scores": "brier"}
    expected = jlr.fit(X, Y, solver=jlr.GradientDescent(10), **keywords)
    assert (found["status"], found["best_step"]) == ("STOPPED_EARLY", expected.best_step)
    assert_allclose(found["validation_history"]["brier"], expected.validation_history["brier"])
    found = json.loads(command("fit", *shared, "--solver", "gradient_descent", "--history", "1,2", "--history", 4))
    assert found["history_steps"] == [1, 2, 4]
    found = json.loads(command("sweep", *shared, "--group-lasso", "0.01,0.1"))
    assert_allclose(list(found["best"]["coef"].values()), jlr.fit(X, Y, l1=3.0).coef, atol=1e-6)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[data]\ngenerator = 'logistic'\n[fit]\nmax_step = 3", "did you mean 'max_steps'"),
        ("[data]\ngenerator = 'logistic'\nrows = 'many'", "rows must be of type int"),
        ("[data]\ngenerator = 'logistic'\n[fit]\nsolver = 'adm'", "did you mean 'adam'"),
        ("[data", "cannot be read"),
    ],
)
def test_bad_configs(text, cause, folder):
    (folder / "bad.toml").write_text(text)
    with pytest.raises(ValueError, match=cause):
        command("run", "bad.toml")


def test_a_repeated_option_adds_to_its_list(folder):
    found = command("fit", "data.csv", "--target", "outcome", "--features", "a,c", "--features", "b", "--json")
    assert list(json.loads(found)["coef"]) == ["a", "c", "b"]


def test_an_error_names_the_line_of_the_file(folder):
    Path("weights.csv").write_text("x,w,y\n1,1,0\n,1,1\n2,1,1\n3,-1,0\n")
    with pytest.raises(ValueError, match="is -1 at line 5"):
        command("fit", "weights.csv", "--target", "y", "--weight", "w", "--missing", "drop")


def test_a_terminal_is_sent_no_escape_codes():
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda _: True})()
    write_csv({"prediction": ["\x1b[2Jyes"]}, terminal)
    assert terminal.getvalue() == "prediction\n\\x1b[2Jyes\n"


def test_files(tmp_path):
    def fitted(name, *flags):
        return json.loads(command("fit", tmp_path / name, "--json", *flags))

    NUMBERS.assign(y=Y).to_csv(tmp_path / "bare.csv", header=False, index=False)
    with pytest.raises(ValueError, match="--no-header"):
        fitted("bare.csv", "--target", 1)
    assert_allclose(list(fitted("bare.csv", "--no-header", "--target", 4)["coef"].values()), jlr.fit(X, Y).coef)
    pd.DataFrame(np.c_[X, Y]).to_csv(tmp_path / "numbered.csv", index=False)
    assert fitted("numbered.csv", "--target", 4)["rows"] == 300
    frame = pd.DataFrame({"k": np.where(X[:, 0] > 0, "A×B", "A"), "y": Y})
    frame.set_axis(pd.Index(np.arange(300) ** 2, name="id")).to_parquet(tmp_path / "indexed.parquet")
    frame.to_csv(tmp_path / "signs.csv", index=False)
    for name in ("indexed.parquet", "signs.csv"):
        assert list(fitted(name, "--target", "y")["coef"]) == ["k[A×B]"]
    (tmp_path / "totals.csv").write_text(frame.to_csv(index=False) + f"Total,{Y.sum()}\n", encoding="utf-8")
    with pytest.raises(ValueError, match="line 302 is a row of totals"):
        fitted("totals.csv", "--target", "y")


@pytest.mark.parametrize("suffix", ["csv", "parquet", "npz"])
def test_a_name_in_another_case_matches_if_only_one_does(suffix, tmp_path):
    def saved(name, **columns):
        path, frame = tmp_path / f"{name}.{suffix}", pd.DataFrame(columns)
        savers = {
            "csv": frame.to_csv,
            "parquet": frame.to_parquet,
            "npz": lambda path, index: np.savez(path, **columns),
        }
        savers[suffix](path, index=False)
        return path

    lower, upper = saved("lower", dose=X[:, 0], dead=Y), saved("upper", DEAD=Y, DOSE=X[:, 0])
    found = json.loads(command("fit", upper, "--target", "dead", "--json", "--out", tmp_path / "model"))
    assert found["coef"] == pytest.approx({"DOSE": jlr.fit(X[:, :1], Y).coef[0]})
    assert command("predict", tmp_path / "model", lower) == command("predict", tmp_path / "model", upper)
    with pytest.raises(ValueError, match="unknown column 'dead'"):
        command("fit", saved("both", DEAD=Y, Dead=1 - Y, dose=X[:, 0]), "--target", "dead")


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ('"x" "k" "y"', '"{i}" {x} "{k}" {y}'),
        ("x, k, y", '{x}, "{k}", {y}'),
        ("  x    k  y ", ' {x:9.2f}  "{k}"   {y} '),
        ("x,k,y", '"{x:,.2f}","{k}",{y}'),
        ("x;k;y", "{german};{k};{y}"),
    ],
)
def test_text_as_people_save_it(header, row, tmp_path):
    frame = pd.DataFrame({"x": (900 * X[:, 0]).round(2), "k": np.where(X[:, 1] > 0, "a, b", "c"), "y": Y})
    swapped = str.maketrans(",.", ".,")
    lines = [
        row.format(i=i + 1, x=x, k=k, y=y, german=f"{x:,.2f}".translate(swapped)) for i, x, k, y in frame.itertuples()
    ]
    (tmp_path / "data.txt").write_text("\n".join([header, *lines]))
    found = json.loads(command("fit", tmp_path / "data.txt", "--target", "y", "--json"))["coef"]
    assert found == pytest.approx(dict(zip(["x", "k[c]"], jlr.fit(frame[["x", "k"]], Y).coef, strict=True)))


@pytest.mark.filterwarnings("ignore::jaxlogreg.FitWarning")
def test_only_a_first_order_run_may_end_unconverged_with_exit_code_0(tmp_path):
    NUMBERS.assign(y=Y).to_csv(tmp_path / "data.csv", index=False)
    run = "fit", tmp_path / "data.csv", "--target=y", "--tol=0", "--max-steps=1"
    command(*run, code=3)
    command(*run, "--solver=sgd", "--learning-rate=0.001", code=0)


def test_untidy_rows_a_threshold_and_kept_columns(folder):
    frame = trial()[["dose", "site", "age", "y"]]
    frame.assign(dose=frame.dose.mask(frame.index % 4 == 0)).to_csv("gaps.csv", index=False)
    command("fit", "gaps.csv", "--target", "y", "--missing", "indicator", "--out", "m")
    new = "id,change,dose,site,age\n007,-1.50,,east,30\n=2,,2,south,30\n3,4,2,east,\n"
    (folder / "new.csv").write_text(new)
    with pytest.raises(ValueError, match=r"'south' at line 3.*--unseen reference"):
        command("predict", "m", "new.csv", "--missing", "nan")
    options = "--unseen", "reference", "--missing", "nan", "--threshold", 0.01, "--keep", "id,change"
    rows = [line.split(",") for line in command("predict", "m", "new.csv", *options).splitlines()]
    assert [row[:3] for row in rows] == [
        ["id", "change", "prediction"],
        ["007", "-1.50", "1"],
        ["'=2", "", "1"],
        ["3", "4", ""],
    ]
    expected = jlr.load("m").predict_proba({"dose": [None, 2], "site": ["east"] * 2, "age": [30] * 2})
    assert_allclose(np.array([row[3:] for row in rows[1:3]], float), expected)
    assert expected[:, 1].max() < 0.5


def test_leave_one_out_and_scores_without_class_weights(folder):
    options = "--l2", "1,100", "--cv", "loo", "--class-weight", "balanced", "--json"
    found = json.loads(command("sweep", "data.csv", "--target", "outcome", *options))["members"]["log_loss"]
    expected = jlr.sweep(X, Y, {"l2": [1, 100]}, cv="loo", class_weight="balanced", score_class_weights=False)
    assert_allclose(found, expected.scores["log_loss"][:, 0])


def test_the_offsets_column_is_remembered(folder):
    command("fit", "data.csv", "--target", "outcome", "--offset", "d", "--out", "m")
    expected = jlr.fit(X[:, :3], Y, offset=X[:, 3])
    for flags, offset in [((), X[:, 3]), (("--offset", 0), 0), (("--offset", "a"), X[:, 0])]:
        printed = pd.read_csv(io.StringIO(command("predict", "m", "data.csv", *flags)))
        assert_allclose(printed["p(well)"], expected.predict_proba(X[:, :3], offset)[:, 1], atol=1e-7)


def test_a_sweep_with_no_held_out_rows_has_no_best(folder):
    path = "sweep", "data.csv", "--target", "outcome", "--l2", "1,10", "--cv", 0
    assert json.loads(command(*path, "--json"))["best"] is None
    with pytest.raises(ValueError, match="give --cv"):
        command(*path, "--out", "m")


def test_the_cache_has_a_limit_unless_its_folder_is_the_users(folder, monkeypatch):
    settings = {}
    monkeypatch.setattr(main.jax.config, "update", settings.__setitem__)
    main._commands()
    assert "jax_compilation_cache_max_size" not in settings
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    main._commands()
    assert 0 < settings["jax_compilation_cache_max_size"] < 1e9
