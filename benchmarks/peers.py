"""Time to the same accuracy beside the fastest peer: a fresh process's first call, and a repeat."""

import math
import sys
import warnings
from typing import Any, NamedTuple

from benchmarks import contests, real_data, workloads
from benchmarks.harness import GAP, apart, best_time, chosen_sections, clocked, compared, markdown

OURS = "jaxlogreg"
_LONG = 15  # seconds; a call this long gains little from a warm process, and is made once


class Times(NamedTuple):
    first: float
    repeat: float


def contest_of(kind: str, data: str | dict[str, Any], **settings: Any) -> contests.Contest:
    """`data` names a real data set, or describes a synthetic one."""
    make = getattr(real_data, data) if isinstance(data, str) else lambda: workloads.synthetic(**data)
    return getattr(contests, kind)(*make(), **settings)


def contend(settings: dict[str, Any], name: str, tol: float | None) -> Times:
    """For a fresh process. Imports and the loading of data are not timed."""
    warnings.simplefilter("ignore")
    contest = contest_of(**settings)
    run = contest.ours if name == OURS else contest.peers[name]
    first = clocked(lambda: run(tol))[0]
    return Times(first, first if first > _LONG else best_time(lambda: run(tol)))


def times_of(settings: dict[str, Any], contest: contests.Contest, name: str, loosest: float) -> Times:
    """At the loosest tolerance that reaches the gap."""
    run = contest.ours if name == OURS else contest.peers[name]
    for tol in (loosest / 10**power for power in range(8)):
        seconds, found = clocked(lambda: run(tol))  # noqa: B023
        print(f"  {name}: gap {(gap := contest.gap(found)):.1e} at tol {tol:g}, {seconds:.3g} s", file=sys.stderr)
        if not gap <= GAP:
            continue
        if name != OURS and seconds > _LONG:
            return Times(seconds, seconds)
        tries = [apart(contend, settings, name, tol) for _ in range(3 if seconds < 0.2 else 1)]  # short times are noisy
        return Times(*map(min, zip(*tries, strict=True)))
    return Times(math.inf, math.inf)


def race(name: str, loosest: float = 1e-2, **settings: Any) -> dict[str, Any]:
    contest = contest_of(**settings)
    peers = {peer: times_of(settings, contest, peer, loosest) for peer in contest.peers}
    ours, theirs = times_of(settings, contest, OURS, 1e-6), Times(*map(min, zip(*peers.values(), strict=True)))
    row = {
        "race": name,
        "fastest peer": min(peers, key=peers.__getitem__),
        **compared((theirs.first, theirs.repeat), (ours.first, ours.repeat)),
        "at the default tol": best_time(lambda: contest.ours(None)),
    }
    print(row, file=sys.stderr)
    return row


if __name__ == "__main__":
    races = chosen_sections(__doc__)
    print(
        markdown("Seconds to a gap of 1e-6", [race(name, **settings) for name, settings in races.items()]), flush=True
    )
