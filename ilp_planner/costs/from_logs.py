"""Puts a cluster's own timings of collectives in place of a preset's."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from ilp_planner.costs.collectives import Shape, rate_on
from ilp_planner.costs.fitting import (
    Timing,
    collective_errors,
    fit_collective,
    mean_errors,
    rounded,
)
from ilp_planner.costs.profile import COLLECTIVES, Collective, CollectiveRate, MachineProfile
from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.wording import format_bytes, format_list

_LEAST_BYTES = 2**20
"""Smaller buffers show a fast link's latency, and not its rate."""


def with_collectives(
    base: MachineProfile, timings: Mapping[tuple[Collective, Shape], Sequence[Timing]]
) -> MachineProfile:
    """Returns the profile with the rates that these timings show.

    On a kind of link that was timed, none of the old figures stay. A collective that was not timed
    there keeps the old one's ratio to those that were.
    """
    for (name, _), some in timings.items():
        if (largest := max(size for size, _ in some)) < _LEAST_BYTES:
            raise InvalidInputError(
                f"The largest buffer of {name} is {format_bytes(largest)}, which does not show the "
                "link's rate. Run the test with -b 1K -e 1G -f 2."
            )
    # Machines of one pod are one host, since their ranks share its fast links.
    merged: dict[tuple[Collective, Shape], list[Timing]] = {}
    for (name, (hosts, ranks)), some in timings.items():
        size = max(ranks, min(hosts * ranks, base.pod_ranks))
        merged.setdefault((name, (-(-hosts * ranks // size), size)), []).extend(some)
    fits = {k: partial(fit_collective, *k, usual=rate_on(base.collectives, *k)) for k in merged}
    rates = [fit(merged[key]) for key, fit in fits.items()]
    errors = [error for key, fit in fits.items() for error in collective_errors(merged[key], fit)]
    timed = {(rate.collective, rate.hosts > 1) for rate in rates}
    scaled = [
        rate
        for shape in dict.fromkeys(shape for _, shape in merged)
        for name in COLLECTIVES
        if (name, shape[0] > 1) not in timed and (rate := _in_proportion(base, name, shape, rates))
    ]
    links = {across for _, across in timed}
    kept = [
        replace(rate, basis="assumed") for rate in base.collectives if (rate.hosts > 1) not in links
    ]
    notes = [f"The lookups and whole steps are those of the profile {base.name}."]
    if scaled:
        names = format_list(dict.fromkeys(f"{r.collective} {_where(r)}" for r in scaled), 8)
        notes.append(f"No log has {names}, so those keep that profile's ratio to the others.")
    if kept:
        notes.append(f"Links {_where(kept[0])} are that profile's too.")
    return replace(
        base,
        name=f"{base.name} with nccl-tests",
        measured_on={
            "collectives": f"nccl-tests of {format_list(sorted({name for name, _ in timed}))}",
            "the rest": f"the profile {base.name}",
        },
        collectives=(*rates, *scaled, *kept),
        held_out_errors={
            **{part: e for part, e in base.held_out_errors.items() if part == "lookups"},
            **mean_errors([("collectives", errors)]),
        },
        notes=(*notes, *(f"{base.name}: {note}" for note in base.notes)),
    )


def _where(rate: CollectiveRate) -> str:
    return "across hosts" if rate.hosts > 1 else "within a host"


def _in_proportion(
    base: MachineProfile, name: Collective, shape: Shape, measured: Sequence[CollectiveRate]
) -> CollectiveRate | None:
    """The ring collectives follow each other more closely than they follow an all-to-all."""
    here = [rate for rate in measured if (rate.hosts, rate.ranks_per_host) == shape]
    guide = min(here, key=lambda rate: rate.collective == "all_to_all")
    old, old_guide = (rate_on(base.collectives, one, shape) for one in (name, guide.collective))
    if old is None or old_guide is None:
        return None
    gb_per_s = rounded(old.gb_per_s * guide.gb_per_s / old_guide.gb_per_s)
    return replace(old, latency_us=rounded(old.latency_us), gb_per_s=gb_per_s, basis="scaled")
