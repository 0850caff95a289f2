"""`size`, which says what a model needs of one or several kinds of device, and what that buys."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from ilp_planner.analysis.sizes import Size, SizeRating, Sizing
from ilp_planner.analysis.what_if import Notify
from ilp_planner.commands.parsing import agreeing, read_flags
from ilp_planner.commands.settings import DEFAULT_GOALS, Goals, Setup
from ilp_planner.commands.workload import Source, load_workload, reporting_any_failure
from ilp_planner.costs.devices import Device, device_named
from ilp_planner.describe.assumptions import side_by_side
from ilp_planner.files.numbers import parse_number
from ilp_planner.files.running import RunningJob, read_running_job
from ilp_planner.problem.conditions import BANDWIDTHS
from ilp_planner.problem.errors import (
    InvalidInputError,
    NoPlanError,
    OutOfTimeError,
    PlanningError,
    warn,
)
from ilp_planner.problem.validation import require_number
from ilp_planner.spec.job import JobSpec, profile_of
from ilp_planner.wording import GIB, format_list

_ONE_PROFILE = "one profile prices every device, so their steps differ only by their memory"


def size_cluster(
    source: Source,
    setup: Setup,
    goals: Goals = DEFAULT_GOALS,
    *,
    on_trial: Callable[[str], None] = lambda _: None,
    prices: Mapping[str, float] | None = None,
    largest_batch: bool = False,
    dense_ms: float | None = None,
    samples_per_second: float | None = None,
) -> Sizing:
    """Finds the fewest ranks or, if `ranks` is given, the least HBM or the `largest_batch`.

    `setup.device` may name several devices, between commas. Each gets the whole timeout, and with
    `ranks` they are compared at that size. `prices` has a device's price for an hour, by its name.
    `dense_ms` is the dense model's time in a step, and `samples_per_second` the target.
    """
    for flag, value in (("--dense-ms", dense_ms), ("--samples-per-second", samples_per_second)):
        if value is not None:
            require_number(flag, value)
    running = read_running_job(source)
    specs = [_spec_for(name, setup, goals, running) for name in (setup.device or "").split(",")]
    specs = list({spec.preset: spec for spec in specs}.values())
    devices, has_one_profile = [spec.preset for spec in specs], _has_one_profile(specs)
    priced, unit = _prices_by_name(prices or {}, devices), _unit(specs, largest_batch)
    sizes, conditions, goal, failures = list[Size](), {}, "", {}
    assumed: dict[str, None] = {}
    for device, spec in zip(devices, specs, strict=True):
        lead = f"{device.name}: " if len(devices) > 1 else ""
        notify = partial(lambda lead, words: on_trial(lead + words), lead)
        try:
            with reporting_any_failure():
                found = _size_device(source, spec, unit, notify, dense_ms, samples_per_second)
        except NoPlanError as error:  # The reservation takes all of this device.
            failures[device.name] = error
            if len(failures) == len(devices):
                raise
            sizes += [Size(both, None, True, (), device=device.name) for both in (False, True)]
            continue
        goal, assumed = found.goal, {**assumed, **dict.fromkeys(found.assumed)}
        conditions[device.name], price = dict(found.conditions), priced.get(device.name)
        if priced:
            conditions[device.name]["price"] = (
                "none" if price is None else f"{price:g} a device and hour"
            )
        for size in found.sizes:
            costs = tuple(
                _with_price(replace(cost, device=device.name), price) for cost in size.costs
            )
            sizes.append(replace(size, device=device.name, costs=costs))
    for name, failure in failures.items():
        warn(f"{name}: {failure}")
    rows = side_by_side(conditions)
    if has_one_profile:
        warn(f"{_ONE_PROFILE.capitalize()}. Without --profile, each is priced by its own preset.")
        rows["profile"] += f": {_ONE_PROFILE}"
    if len({spec.profile == "auto" for spec in specs}) > 1:
        names = format_list(spec.preset.name for spec in specs if spec.profile != "auto")
        warn(
            f"There is no preset for {names}, and TorchRec's estimates are not like a preset's "
            "steps. To price all devices alike, give --profile none."
        )
    return Sizing(unit, goal, tuple(sizes), rows, samples_per_second or None, tuple(assumed))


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


def parse_target(text: str | None) -> float | None:
    try:
        return None if text is None else float(parse_number(text.strip(), whole=True))
    except ValueError as error:
        raise InvalidInputError(f"--samples-per-second {text!r} {error}. Write 2000000.") from None


def _spec_for(device: str, setup: Setup, goals: Goals, running: RunningJob | None) -> JobSpec:
    """The device, ranks and HBM say what is asked, so they are never the previous plan's.

    If none of them is given, a running job is sized on its own kind of device.
    """
    spec = read_flags(replace(setup, device=device or None), goals, running)
    spec = replace(spec, device=spec.device if device or running else None, ranks=setup.ranks)
    if not (setup.hbm or (running and setup.ranks is None)):
        spec = replace(spec, hbm_bytes=())
    if running and (device or running.ranks_per_host == running.ranks):
        spec = replace(spec, ranks_per_host=setup.ranks_per_host)
    has_own_rates = any(getattr(setup, f"{name}_bandwidth") for name in BANDWIDTHS)
    # The presets have no quantized lookups.
    if setup.profile is None and spec.preset.profile and not (has_own_rates or spec.inference):
        spec = replace(spec, profile="auto")
    profile_of(spec)  # A device without a preset is refused before any other is sized.
    return spec


def _has_one_profile(specs: Sequence[JobSpec]) -> bool:
    profiles = {spec.profile for spec in specs}
    return len(specs) > 1 and len(profiles) == 1 and profiles.isdisjoint((None, "auto", "none"))


def _size_device(
    source: Source,
    spec: JobSpec,
    unit: str,
    notify: Notify,
    dense_ms: float | None,
    target: float | None,
) -> Sizing:
    """What is looked for is first given any value that the other flags allow."""
    host = spec.ranks_per_host or spec.preset.ranks_per_host
    ranks = spec.ranks or host * (max(spec.rank_reserves, default=0) // host + 1)
    hbm = (1024 * GIB,) if unit == "hbm_bytes" else spec.hbm_bytes
    workload = load_workload(source, replace(spec, ranks=ranks, hbm_bytes=hbm))
    from ilp_planner.planning.sizing import size_workload

    sizing, findings = size_workload(workload, unit, notify, dense_ms, target)
    warn(*findings)
    return sizing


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


def _unit(specs: Sequence[JobSpec], largest_batch: bool) -> str:
    ranks, is_one = specs[0].ranks, len(specs) == 1
    if specs[0].hbm_bytes and not is_one:
        raise InvalidInputError("--hbm would make all devices alike. Give it with one --device.")
    if largest_batch and ranks is None:
        raise InvalidInputError("--largest-batch needs --ranks. Without both, `size` finds those.")
    if ranks is not None:
        return "batch_size" if largest_batch else "hbm_bytes" if is_one else "devices"
    if not all(spec.hbm_bytes or spec.preset.hbm_bytes for spec in specs):
        raise InvalidInputError(
            "Give --hbm or --device to find the fewest ranks, or --ranks to find the least HBM."
        )
    return "ranks"


def _with_price(cost: SizeRating, price: float | None) -> SizeRating:
    if price is None or not cost.samples_per_second:
        return cost
    hourly = price * cost.ranks * cost.copies
    per_billion = hourly / (cost.samples_per_second * 3600) * 1e9
    return replace(cost, price_per_hour=hourly, price_per_billion=per_billion)


def nothing_fits(sizing: Sizing) -> PlanningError:
    where = "on any of these devices" if sizing.unit == "devices" else "at any size"
    if all(size.proved for size in sizing.sizes):
        return NoPlanError(f"No plan exists {where}. Run `plan` on one cluster to learn why.")
    return OutOfTimeError(
        f"The work or the time ran out before a plan was found {where}. Raise --work or --timeout, "
        "or run `plan` on one cluster to learn what stands in the way."
    )
