"""docs/reference.md lists every public name with its true signature, and nothing else."""

import dataclasses
import inspect
import re
from pathlib import Path

import pytest

import jaxlogreg as jlr
from docs import keywords
from jaxlogreg import plots, sklearn

PAGE = (Path(__file__).parent.parent / "docs" / "reference.md").read_text()
RESULTS = {
    "model": jlr.Model,
    "result": jlr.SweepResult,
    "posterior": jlr.Posterior,
    "fits": jlr.Resamples,
    "found": jlr.Sweeps,
}
KEYWORDS = dict(list(inspect.signature(jlr.sweep).parameters.items())[3:])  # it takes them all, after X, y and grid


def call(name, function):
    """Without types, and with `fit`'s keywords gathered as the source gathers them."""
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    if inspect.isfunction(function) and hasattr(function, "__signature__"):
        while hasattr(function, "__wrapped__"):
            function = function.__wrapped__
        own = function.__code__.co_argcount + function.__code__.co_kwonlyargcount
        parameters = [*parameters[:own], inspect.Parameter("keywords", inspect.Parameter.VAR_KEYWORD)]
    text = str(inspect.Signature([each for each in parameters if each.name != "self"]))
    return name + re.sub(r"<function (\w+) at \w+>", r"\1", text)


def public_names():
    for name in jlr.__all__:
        made_by_users = name in ("GradientDescent", "GroupLasso", "Params") or name.islower()
        yield call(name, getattr(jlr, name)) if made_by_users else name
    for module, prefix in ((plots, "plots."), (sklearn, "sklearn.")):
        yield from (call(prefix + name, getattr(module, name)) for name in module.__all__)
    for instance, kind in RESULTS.items():
        for name in {*dir(kind), *(field.name for field in dataclasses.fields(kind))}:
            member = getattr(kind, name, None)
            if not name.startswith("_"):
                owner = kind.__name__ if inspect.ismethod(member) else instance
                yield call(f"{owner}.{name}", member) if callable(member) else f"{instance}.{name}"
    yield from (f"{name}={each.default!r}" for name, each in KEYWORDS.items())


def rows():
    return [line.strip("| ").split(" | ") for line in PAGE.splitlines() if line.startswith("| `")]


def test_the_first_column_holds_the_public_names():
    assert sorted(name for row in rows() for name in re.findall(r"`(.*?)`", row[0])) == sorted(public_names())


def test_the_tables_of_keywords_are_current():
    assert keywords.updated(PAGE) == PAGE, "run python docs/keywords.py"


@pytest.mark.parametrize("function", [jlr.fit, jlr.sweep, jlr.sweep_many])
def test_help_shows_each_keyword_as_the_page_does(function):
    shown, on_the_page = " ".join(function.__doc__.split()), {row[0]: row[1:3] for row in rows()}
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.default is not parameter.empty:
            kind, meaning = on_the_page[f"`{name}={parameter.default!r}`"]
            assert f"{name}={parameter.default!r}: {kind} {meaning}" in shown
