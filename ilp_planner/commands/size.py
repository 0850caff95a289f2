"""`size`, which says what a model needs of one or several kinds of device, and what that buys."""

import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial

from ilp_planner.analysis.parameters import TUNING
from ilp_planner.analysis.probing import rank_counts
from ilp_planner.analysis.repricing import warn_of_doubts
from ilp_planner.analysis.sizes import Size, SizeRating, Sizing
from ilp_planner.analysis.sizing import Candidate, Sizer, without_and_with_offloading
from ilp_planner.analysis.trials import Notify
from ilp_planner.commands.earlier import earlier_problem, with_saved_settings
from ilp_planner.commands.hardware import read_profile
from ilp_planner.commands.settings import DEFAULT_GOALS, Goals, Setup, agreeing
from ilp_planner.commands.traced import Traced
from ilp_planner.commands.workload import Source, Workload, load_workload, reporting_any_failure
from ilp_planner.costs.devices import Device, device_named
from ilp_planner.files.numbers import parse_number
from ilp_planner.problem.assumptions import assumption_rows, side_by_side
from ilp_planner.problem.data import MAX_RANKS, Problem
from ilp_planner.problem.errors import (
    InvalidInputError,
    NoPlanError,
    OutOfTimeError,
    PlanningError,
    PlanningWarning,
)
from ilp_planner.problem.rules.resolve import resolve_rules
from ilp_planner.problem.validation import require_number
from ilp_planner.problem.variations import with_objective
from ilp_planner.problem.wording import format_list
from ilp_planner.solver.stopping import Deadline

_ANY_HBM = "1TiB"
MAX_BATCH_SIZE = 2**24
_ONE_PROFILE = "one profile prices every device, so their steps differ only by their memory"


def size_cluster(
    source: Source,
    setup: Setup,
    goals: Goals = DEFAULT_GOALS,
    *,
    on_trial: Callable[[str], None] = lambda _: None,
    prices: Mapping[str, float] | None = None,
    largest_batch: bool = False,
) -> Sizing:
    """Finds the fewest ranks or, if `ranks` is given, the least HBM or the `largest_batch`.

    `setup.device` may name several devices, between commas. Each gets the whole timeout, and with
    `ranks` they are compared at that size. `prices` has a device's price for an hour, by its name.
    """
    kept = with_saved_settings(setup, earlier := earlier_problem(setup))
    # Which of these are given says what is asked, so they are never the previous plan's.
    setup = replace(kept, ranks=setup.ranks, hbm=setup.hbm, device=setup.device)
    devices = _devices(setup)
    priced = _prices_by_name(prices or {}, devices)
    unit = _unit(setup, devices, largest_batch)
    sizes, conditions, goal, failures = list[Size](), {}, "", {}
    for device in devices:
        lead = f"{device.name}: " * (len(devices) > 1)
        notify = partial(lambda lead, words: on_trial(lead + words), lead)
        try:
            with reporting_any_failure():
                on_device = replace(setup, device=device.name)
                found = _size_device(source, on_device, goals, unit, notify, earlier)
        except NoPlanError as error:  # The reservation takes all of this device.
            failures[device.name] = error
            if len(failures) == len(devices):
                raise
            sizes += [Size(both, None, True, (), device=device.name) for both in (False, True)]
            continue
        goal = found.goal
        conditions[device.name], price = dict(found.conditions), priced.get(device.name)
        if priced:
            conditions[device.name]["price"] = (
                "none" if price is None else f"{price:g} a device and hour"
            )
        for size in found.sizes:
            costs = tuple(_with_price(cost, price) for cost in size.costs)
            sizes.append(replace(size, device=device.name, costs=costs))
    for name, failure in failures.items():
        warnings.warn(f"{name}: {failure}", PlanningWarning, stacklevel=2)
    rows = side_by_side(conditions)
    if len(devices) > 1 and setup.profile not in (None, "auto"):
        rows["profile"] += f": {_ONE_PROFILE}"
    return Sizing(unit, goal, tuple(sizes), rows)


def parse_prices(texts: Sequence[str]) -> dict[str, float]:
    """Reads `--price`. A price without a device's name is under the empty name."""
    prices = []
    for text in (one for item in texts for one in re.split(r",(?=[^,]*=)", item)):
        name, _, price = text.rpartition("=")
        try:
            amount = parse_number(price.strip().strip("$€£").removesuffix("/h"))
        except ValueError as error:
            raise InvalidInputError(
                f"--price {text!r}: {price!r} {error}. Write h100=2.50, for one device and hour."
            ) from None
        prices.append((name.strip(), float(amount)))
    return agreeing("--price", prices)


def _devices(setup: Setup) -> list[Device]:
    devices = list(dict.fromkeys(map(device_named, (setup.device or "cuda").split(","))))
    for device in devices:
        read_profile(setup, device)
    if len(devices) > 1 and setup.hbm is not None:
        raise InvalidInputError("--hbm would make all devices alike. Give it with one --device.")
    if len(devices) > 1 and setup.profile not in (None, "auto"):
        warnings.warn(
            f"{_ONE_PROFILE.capitalize()}. If all have a preset, --profile auto takes each one's "
            "own. Without a profile, each is priced by its own bandwidths.",
            PlanningWarning,
            stacklevel=3,
        )
    return devices


def _prices_by_name(prices: Mapping[str, float], devices: Sequence[Device]) -> dict[str, float]:
    names, found = [device.name for device in devices], []
    for name, price in prices.items():
        require_number("A price", price, below=10**9)
        known = device_named(name).name if name else names[0] if len(names) == 1 else None
        if known not in names:
            raise InvalidInputError(
                f"The price {price:g} is for {name or 'no device'}. Give it for one of "
                f"{format_list(names)}, as --price {names[0]}={price:g}."
            )
        found.append((str(known), price))
    return agreeing("--price", found)


def _unit(setup: Setup, devices: Sequence[Device], largest_batch: bool) -> str:
    if largest_batch and setup.ranks is None:
        raise InvalidInputError("--largest-batch needs --ranks. Without both, `size` finds those.")
    if setup.ranks is not None:
        return "batch_size" if largest_batch else "devices" if len(devices) > 1 else "hbm_bytes"
    if setup.hbm is None and not all(device.hbm_bytes for device in devices):
        raise InvalidInputError(
            "Give --hbm or --device to find the fewest ranks, or --ranks to find the least HBM."
        )
    return "ranks"


def _with_price(cost: SizeRating, price: float | None) -> SizeRating:
    if price is None or not cost.samples_per_second:
        return cost
    hourly = price * cost.ranks
    per_billion = hourly / (cost.samples_per_second * 3600) * 1e9
    return replace(cost, price_per_hour=hourly, price_per_billion=per_billion)


def _candidates(
    workload: Workload, traced: Traced, deadline: Deadline, ranks: int, batch: int
) -> list[Candidate]:
    from ilp_planner.planning.pricing import build_problem
    from ilp_planner.planning.what_if import with_batch_size

    request = replace(workload.request, topology=workload.hardware.topology(ranks))
    found = []
    for one in traced.extremes(with_batch_size(request, batch), deadline):
        # The reservation may take all, or a rule may need more ranks.
        with suppress(NoPlanError, InvalidInputError), reporting_any_failure():
            found.append(Candidate(build_problem(one.request), one.dense_ms, one.recomputed))
    return found


def _at_the_answers(
    sizes: Sequence[Size], build: Callable[[int, int], list[Candidate]]
) -> dict[str, str]:
    """Returns the conditions that change with the size, as they are at each size that was found."""
    rows: dict[str, dict[str, list[str]]] = {"reserved": {}, "bandwidths": {}, "recomputed": {}}
    for cost in (cost for size in sizes for cost in size.costs[:1]):
        candidates = build(cost.ranks, cost.batch_size or 1)
        chosen = next(one for one in candidates if one.recomputed == cost.recomputed)
        words = assumption_rows(chosen.problem) | {"recomputed": format_list(cost.recomputed, 8)}
        for label, names in rows.items():
            names.setdefault(words.get(label) or "none", []).append(cost.name)
    return {
        label: "; ".join(
            words + f" (at {names[0]})" * (len(found) > 1) for words, names in found.items()
        )
        for label, found in rows.items()
        if set(found) - {"none"}
    }


def _size_device(
    source: Source, setup: Setup, goals: Goals, unit: str, notify: Notify, earlier: Problem | None
) -> Sizing:
    host = setup.ranks_per_host or device_named(setup.device or "cuda").ranks_per_host
    ranks = setup.ranks
    if ranks is None:
        ranks = host * (max(setup.rank_reserves(), default=0) // max(1, host) + 1)
    hbm = _ANY_HBM if unit == "hbm_bytes" else setup.hbm
    workload = load_workload(source, replace(setup, ranks=ranks, hbm=hbm), goals, earlier=earlier)
    request, traced = workload.request, Traced(workload)
    from ilp_planner.adapter.read import ascend
    from ilp_planner.adapter.risks import warn_of_certain_risks
    from ilp_planner.planning.pricing import full_catalog, problem_of
    from ilp_planner.planning.request import search_for
    from ilp_planner.planning.what_if import with_batch_size

    first = traced.plain(with_batch_size(request, 1) if unit == "batch_size" else request).request
    catalog = full_catalog(first)
    problem = replace(problem_of(first, catalog), device=workload.hardware.device.kind)
    warn_of_certain_risks(catalog.model, problem)
    if unit == "ranks":
        _check_rules_at_any_size(problem)
    else:
        resolve_rules(problem)

    one = search_for(request).stop
    stop = one.step(one.work * TUNING.searches_per_sizing)
    build = cache(partial(_candidates, workload, traced, stop.deadline))

    def at_batch(count: int) -> list[Candidate]:
        return build(count, request.batch_size)

    counts = rank_counts(host, ascend.MAX_RANKS if request.ascend_range else MAX_RANKS)
    most_batch = ascend.MAX_BATCH_SIZE if request.ascend_range else MAX_BATCH_SIZE
    searches: dict[str, Callable[[Sizer], Size]] = {
        "ranks": lambda sizer: sizer.fewest_ranks(at_batch, counts, problem),
        "devices": lambda sizer: sizer.on_ranks(at_batch, ranks),
        "hbm_bytes": lambda sizer: sizer.least_hbm(at_batch(ranks)),
        "batch_size": lambda sizer: sizer.largest_batch(partial(build, ranks), most_batch),
    }
    sizes: tuple[Size, ...] = without_and_with_offloading(searches[unit], stop, notify)
    if traced.is_cut_short:
        sizes = tuple(replace(size, proved=False) for size in sizes)
    for count in {size.costs[0].ranks for size in sizes if size.costs}:
        sized = replace(problem, tables=(), ranks=problem.ranks[:1] * count, ranks_per_host=host)
        warn_of_doubts(request.profile, sized, ())
    counted = with_objective(problem, then=None, tolerance=0.0)  # Only the first goal is searched.
    conditions = assumption_rows(counted, unit) | _at_the_answers(sizes, build)
    conditions["dense model"] = traced.words or "not counted, in time or in samples a second"
    return Sizing(unit, request.objective.minimize, sizes, conditions)


def _check_rules_at_any_size(problem: Problem) -> None:
    """Refuses rules that are wrong even on the largest cluster, such as a misspelt name."""
    tables = tuple(replace(table, options=(), stay=None) for table in problem.tables)
    resolve_rules(replace(problem, tables=tables, ranks=problem.ranks[:1] * MAX_RANKS))


def nothing_fits(sizing: Sizing) -> PlanningError:
    where = "on any of these devices" if sizing.unit == "devices" else "at any size"
    if all(size.proved for size in sizing.sizes):
        return NoPlanError(f"No plan exists {where}. Run `plan` on one cluster to learn why.")
    return OutOfTimeError(
        f"The work or the time ran out before a plan was found {where}. Raise --work or --timeout, "
        "or run `plan` on one cluster to learn what stands in the way."
    )


def save_sizing(sizing: Sizing, report: str | None, notify: Notify) -> None:
    if report:
        from ilp_planner.report.html import save_report  # Matplotlib is slow to import.

        notify("writing the report")
        save_report(sizing, report)
