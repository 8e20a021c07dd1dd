"""One fit, from the host."""

from jaxlogreg.objective.params import Params
from jaxlogreg.solvers.driver import Run, minimise
from jaxlogreg.solvers.options import Options
from jaxlogreg.solvers.start import Lead, find_start, initial_theta, start_at
from jaxlogreg.solvers.task import Task
from jaxlogreg.solvers.working_set import minimise_in_working_sets, suits_working_sets


def run_task(task: Task, options: Options, init: Params | None = None) -> Run:
    if suits_working_sets(task):
        return minimise_in_working_sets(task, options, Lead(initial_theta(task, init)[0]), start_at)
    return minimise(task, find_start(task, init))
