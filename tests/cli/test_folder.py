"""A run's results arrive whole or not at all, and replace nothing but an earlier run's."""

import json
from pathlib import Path

import pytest

import jaxlogreg as jlr
from jaxlogreg.cli import writing
from tests.cases import command

DATA = '[data]\ngenerator = "logistic"\nrows = 60\ncolumns = 2\n'
SWEEP = "[sweep]\ngrid = { l2 = [1.0, 2.0] }\ncv = 2\n"


@pytest.fixture(autouse=True)
def quick(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(writing, "save_plot", lambda path, draw: path.write_text("a plot"))


def run(text, *flags):
    Path("study.toml").write_text(text)
    command("run", "study.toml", "--out", "out", *flags)


def contents():
    return {path.name: path.read_bytes() for path in Path("out").iterdir() if path.is_file()}


def test_only_overwrite_replaces_another_configs_results_and_it_spares_other_files():
    for _ in range(2):
        run(DATA + SWEEP + "[fits.a]")
    with pytest.raises(ValueError, match="another config"):
        run(DATA + "[fits.b]")
    Path("out/notes.txt").write_text("mine")
    with pytest.raises(ValueError, match=r"'notes\.txt', which no run wrote"):
        run(DATA + SWEEP + "[fits.a]")
    run(DATA + "[fits.b]", "--overwrite")
    stems = {Path(name).stem for name in contents()}
    assert stems == {"notes", "b", "1-b", "loss_curves", "config", "environment", "results"}


@pytest.mark.parametrize("failing", ["fit", "write"])
def test_a_failed_run_changes_nothing(failing, monkeypatch):
    run(DATA + "[fits.b]\nl2 = 50.0")
    before = contents()
    monkeypatch.setattr(writing, "save_csv", lambda table, path: path.with_name("absent").read_text())
    with pytest.raises(ValueError if failing == "fit" else OSError):
        run(DATA + "[fits.b]\nl2 = 7.0\n" + "[fits.c]\nl2 = -1.0" * (failing == "fit"), "--overwrite")
    assert contents() == before


def test_a_fit_that_fails_does_not_cost_the_finished_ones():
    with pytest.raises(ValueError, match="covariance"):
        run(DATA + "[fits.b]\nl2 = 7.0\n[fits.c]\nl1 = 1.0\ncovariance = 'laplace'")
    (kept,) = Path("out").glob(".jaxlogreg-unpublished-*/*")
    assert jlr.load(kept).statistics.estimate.endswith("l2 = 7")


def test_the_input_is_never_overwritten():
    Path("out").mkdir()
    Path("out/sweep.csv").write_text("x,y\n" + "1,0\n2,1\n3,0\n4,1\n" * 3)
    with pytest.raises(ValueError, match="no run's result"):
        run('[data]\nfile = "out/sweep.csv"\ntarget = "y"\n' + SWEEP, "--overwrite")
    Path("out/sweep.csv").unlink()
    run(DATA + SWEEP)
    with pytest.raises(ValueError, match="is the input"):
        run('[data]\nfile = "out/sweep.csv"\ntarget = "fold"', "--overwrite")


def test_a_checkpoint_stays_for_a_longer_run():
    text = DATA + '[fit]\nsolver = "gradient_descent"\ntol = 0\ncheckpoint = "state"\nmax_steps = 2'
    run(text)
    for name in contents().keys() - {"1-state"}:  # as if it had been interrupted
        Path("out", name).unlink()
    run(text, "--set", "fit.max_steps=4")
    with pytest.raises(ValueError, match="is at step 4"):
        run(text, "--overwrite")


def as_of_release(version):
    """Make the folder one that a release wrote before runs listed their files."""
    Path("out/environment.json").write_text(json.dumps({"versions": {"jaxlogreg": version}}))


@pytest.mark.parametrize("release", [None, "0.2.0"])
def test_files_that_other_configs_write_are_the_users(release):
    text = DATA + SWEEP + "refit = false\n[fits.a]\nhistory = false"
    run(text)
    if release:
        as_of_release(release)
    own = dict.fromkeys(["sweep-best.safetensors", "learning_curves.png", "loss_curves.png"], b"mine")
    for name, content in own.items():
        Path("out", name).write_bytes(content)
    with pytest.raises(ValueError, match="which no run wrote"):
        run(text)
    run(text, "--overwrite")
    with pytest.raises(ValueError, match=r"sweep-best\.safetensors is no run's result"):
        run(DATA + SWEEP, "--overwrite")
    assert own.items() <= contents().items()
    assert json.loads(contents()["environment.json"])["files"].keys() == contents().keys() - {
        *own,
        "environment.json",
        "config.json",
    }


def test_a_result_that_the_user_has_changed_is_kept():
    run(DATA + "[fits.a]")
    Path("out/1-a.csv").write_text("with my remarks")
    with pytest.raises(ValueError, match=r"1-a\.csv .* has been changed"):
        run(DATA + "[fits.a]", "--overwrite")
    run(DATA + "[fits.b]", "--overwrite")
    assert contents()["1-a.csv"] == b"with my remarks" and "a.safetensors" not in contents()


def test_a_file_that_arrives_during_the_run_costs_no_results(monkeypatch):
    def arriving(name):
        monkeypatch.setattr(
            writing, "save_csv", lambda table, path: (path.touch(), Path("out", name).write_text("mine"))
        )

    arriving("notes.txt")
    run(DATA + "[fits.a]")
    assert {"notes.txt", "a.safetensors"} <= contents().keys()
    before = contents()
    arriving("b.safetensors")
    with pytest.raises(ValueError, match=r"b\.safetensors is no run's result"):
        run(DATA + "[fits.b]", "--overwrite")
    assert contents() == before | {"b.safetensors": b"mine"}
    [kept] = Path("out").glob(".jaxlogreg-unpublished-*")
    run(DATA + "[fits.c]", "--overwrite")
    assert jlr.load(kept / "b.safetensors").converged


def test_a_plot_that_fails_costs_no_model(monkeypatch):
    monkeypatch.setattr(writing, "save_plot", lambda path, draw: path.with_name("absent").read_text())
    with pytest.raises(OSError):
        run(DATA + SWEEP + "[fits.a]")
    [kept] = Path("out").glob(".jaxlogreg-unpublished-*")
    assert {"a.safetensors", "sweep-best.safetensors", "results.json"} <= {path.name for path in kept.iterdir()}


def test_the_files_of_a_release_that_listed_none_are_set_aside():
    run(DATA + "[fits.b]")
    jlr.load("out/b.safetensors").save("out/1-b.safetensors")
    Path("out/1-b.csv").write_text("with my remarks")
    as_of_release("0.1.0")
    before = contents()
    for _ in range(2):
        run(DATA + "[fits.b]")
    assert contents().keys() == before.keys() - {"1-b.safetensors"}
    [aside] = Path("out").glob(".jaxlogreg-replaced-*")
    assert {path.name: path.read_bytes() for path in aside.iterdir()} == before
