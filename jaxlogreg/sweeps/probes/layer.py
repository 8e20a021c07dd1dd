"""The sweeps of all the targets on one set of features, which is read, placed and factorised once."""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from jaxlogreg.checkpoints.digests import digest
from jaxlogreg.checkpoints.store import SweepCheckpoint
from jaxlogreg.data.rows import Rows
from jaxlogreg.fitting.prepare import open_checkpoint_for
from jaxlogreg.inputs.numbers import some_of
from jaxlogreg.interface.progress_bar import ProgressBar
from jaxlogreg.interface.text import about
from jaxlogreg.interface.warning import holding_warnings
from jaxlogreg.runtime.processes import processes_of
from jaxlogreg.runtime.threads import stop_if_abandoned
from jaxlogreg.scores.curves import Entry
from jaxlogreg.sweeps.conclusion import conclude, fit_study, warn_of_an_edge
from jaxlogreg.sweeps.preparer import Preparer, Question
from jaxlogreg.sweeps.probes.same_rows import OnTheSameRows
from jaxlogreg.sweeps.probes.together import groups_to_join, joined, of_each_study
from jaxlogreg.sweeps.result import SweepResult
from jaxlogreg.sweeps.study import Study


class Target(NamedTuple):
    name: Hashable
    labels: Any
    held_labels: Any  # None without `validation`
    gaps: bytes  # targets with the same gaps, in their labels and their held-out labels, are fitted to the same rows
    scores: Any  # those that were asked for, less any that its number of classes rules out


class Layer(NamedTuple):
    """One set of features."""

    name: Hashable
    X: Any
    held_X: Any  # None without `validation`


@dataclass
class Pair:
    """What has become of one target on one set of features."""

    outcome: SweepResult | str = "it has not been tried"  # the sweep, or the reason that there is none
    warnings: list[str] = field(default_factory=list)


def sweep_layer(
    layer: Layer, targets: Sequence[Target], question: Question, refit: bool, bar: ProgressBar
) -> list[Pair]:
    """Return the sweep of each target. If none can be fitted, the first one's `ValueError` is raised."""
    pairs, by_gaps = [Pair() for _ in targets], defaultdict(list)
    for target, pair in zip(targets, pairs, strict=True):
        by_gaps[target.gaps].append((target, pair))
    for on_the_same_rows in by_gaps.values():
        while on_the_same_rows:
            with ExitStack() as stack:
                ready = _studies_that_share_rows(layer, on_the_same_rows, question, stack)
                for group in groups_to_join([each.study for each in ready]):
                    _fit_together(layer, [ready[index] for index in group], question, refit, bar)
    if not any(isinstance(pair.outcome, SweepResult) for pair in pairs):
        raise ValueError(f"in the features {layer.name!r} and the target {targets[0].name!r}, {pairs[0].outcome}")
    return pairs


class _Ready(NamedTuple):
    name: Hashable  # of the target
    study: Study
    pair: Pair


def _studies_that_share_rows(
    layer: Layer, waiting: list[tuple[Target, Pair]], question: Question, stack: ExitStack
) -> list[_Ready]:
    """Take targets off the `waiting` list, and return their studies, which share the first one's rows."""
    ready: list[_Ready] = []
    preparer = Preparer(n_targets=len(waiting))
    while waiting:
        target, pair = waiting.pop(0)
        try:
            # A target that one process refuses is left out in all of them.
            with processes_of(question.request.mesh).failing_together(), holding_warnings(pair.warnings):
                study = Study.of(layer.X, target.labels, _question_about(layer, target, question), stack, preparer)
        except ValueError as error:
            pair.outcome = str(error)
            continue
        ready.append(_Ready(target.name, study, pair))
        if not isinstance(study.shared_data.data, Rows):  # rows that are sharded over a mesh serve only one target
            break
        preparer = OnTheSameRows(first=ready[0].study)
    return ready


def _question_about(layer: Layer, target: Target, question: Question) -> Question:
    """Return the question for one pair. It has no checkpoint, since that belongs to the targets that are joined."""
    request = replace(question.request, checkpoint=None, scores=target.scores)
    if request.validation is not None:
        request = replace(request, validation=(layer.held_X, target.held_labels, *request.validation[2:]))
    if request.callback is not None:
        names = {"features": layer.name, "target": target.name}
        request = replace(request, callback=functools.partial(_call_back, request.callback, names))
    return question._replace(request=request)


def _call_back(callback: Callable[[Entry], Any], names: dict[str, Hashable], entry: Entry) -> Any:
    return callback(entry._replace(setting=names | (entry.setting or {})))


def _fit_together(layer: Layer, group: list[_Ready], question: Question, refit: bool, bar: ProgressBar) -> None:
    """Fit some targets as one sweep, and then score and conclude each by itself."""
    stop_if_abandoned()
    studies = [each.study for each in group]
    with ExitStack() as stack, bar.section(len(group)):
        joint = joined(studies)
        if folder := question.request.checkpoint:
            names = [each.name for each in group]
            request = replace(joint.shared_data.request, checkpoint=Path(folder) / digest(repr([layer.name, *names])))
            with about(f"the features {layer.name!r} and the targets {some_of(names)}, whose labels are part of cv"):
                joint = joint.with_checkpoint(open_checkpoint_for(stack, joint.inputs, request, SweepCheckpoint))
            if len(group) == 1:  # only then does the checkpoint keep the refit too
                studies = [joint]
        for each, study, results in zip(group, studies, of_each_study(fit_study(joint), len(group)), strict=True):
            with holding_warnings(each.pair.warnings):
                each.pair.outcome = result = conclude(study, results, question.rule, refit)
                warn_of_an_edge(study, result)
