"""One fit, by the loop that suits it."""

from jaxlogreg.objective.params import Params
from jaxlogreg.progress import showing
from jaxlogreg.solvers.driver import minimise
from jaxlogreg.solvers.first_order.loop import follow
from jaxlogreg.solvers.options import Options
from jaxlogreg.solvers.start import Lead, find_start, initial_theta, start_at
from jaxlogreg.solvers.state import Run, Start
from jaxlogreg.solvers.task import Task
from jaxlogreg.solvers.working_set import minimise_in_working_sets, suits_working_sets


def run_task(task: Task, options: Options, init: Params | None = None) -> Run:
    if suits_working_sets(task):
        return minimise_in_working_sets(task, options, Lead(initial_theta(task, init)[0]), start_at)
    if not task.solver.first_order:
        return minimise(task, find_start(task, init))
    with showing(f"{task.stopping.max_steps:,} steps", 1) as progress, progress.part(1):
        return follow(task, find_start(task, init))


def run_from(task: Task, start: Start) -> Run:
    return follow(task, start) if task.solver.first_order else minimise(task, start)
