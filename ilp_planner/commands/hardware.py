"""Reads the flags that describe the hardware. This needs no torch."""

from dataclasses import dataclass, replace
from typing import Any

from ilp_planner.commands.settings import Setup
from ilp_planner.costs.devices import DEVICES, Device, device_named
from ilp_planner.costs.profile import MachineProfile
from ilp_planner.files.numbers import parse_rate, parse_size, parse_sizes
from ilp_planner.files.profiles import as_profile
from ilp_planner.problem.data import check_size
from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.problem.validation import require_whole
from ilp_planner.problem.wording import format_list

_RATES = ("hbm_bandwidth", "intra_host_bandwidth", "inter_host_bandwidth", "hbm_to_ddr_bandwidth")


@dataclass(frozen=True)
class Hardware:
    """A preset device, and what the flags change of it.

    Attributes:
        hbm: One size for all ranks, or one for each.
        rates: The bandwidths that take the place of the device's.
        others: Further arguments of `Topology`.
    """

    device: Device
    ranks_per_host: int
    hbm: list[int]
    rates: dict[str, Any]
    others: dict[str, float | None]

    def topology(self, ranks: int) -> Any:
        """At another size than the sizes were given for, each rank has the least of them."""
        from ilp_planner.adapter.read.building import build_topology

        device = replace(self.device.among(ranks), **self.rates)
        hbm = self.hbm if len(self.hbm) in (0, ranks) else [min(self.hbm)]
        return build_topology(device, ranks, min(self.ranks_per_host, ranks), hbm, **self.others)


def read_hardware(setup: Setup) -> Hardware:
    device = device_named(setup.device or "cuda")
    rates = {
        name: parse_rate(getattr(setup, name), f"--{name.replace('_', '-')}")
        for name in (*_RATES, "ddr_bandwidth")
        if getattr(setup, name)
    }
    ddr_rate = rates.pop("ddr_bandwidth", None)
    if setup.ranks is None:
        raise InvalidInputError(
            "Give --ranks, the number of devices. `size` finds how many are needed."
        )
    check_size(0, setup.ranks)
    for name in ("ranks_per_host", "batch_size"):
        if getattr(setup, name) is not None:
            require_whole(f"--{name.replace('_', '-')}", getattr(setup, name), 1, 2**31)
    hbm = [device.hbm_bytes] if device.hbm_bytes else []
    hbm = hbm if setup.hbm is None else parse_sizes(setup.hbm, "--hbm")
    if not hbm and device.kind != "cpu":
        raise InvalidInputError(
            "Give each device's memory, as --hbm 40GiB or --device a100-40gb, or --device cpu."
        )
    if len(hbm) not in (0, 1, setup.ranks):
        raise InvalidInputError(f"--hbm has {len(hbm)} sizes for {setup.ranks} ranks.")
    if (last := max(setup.rank_reserves(), default=0)) >= setup.ranks:
        raise InvalidInputError(
            f"--reserve-rank names rank {last}, and the ranks are 0 to {setup.ranks - 1}."
        )
    others = {
        "ddr_cap": None if setup.ddr is None else parse_size(setup.ddr, "--ddr"),
        "ssd_cap": None if setup.ssd is None else parse_size(setup.ssd, "--ssd"),
        "ddr_mem_bw": None if ddr_rate is None else ddr_rate / 1000,
    }
    return Hardware(device, setup.ranks_per_host or device.ranks_per_host, hbm, rates, others)


def read_profile(setup: Setup, device: Device) -> MachineProfile | None:
    if setup.profile != "auto":
        return as_profile(setup.profile)
    if device.profile is None:
        known = format_list(name for name, one in DEVICES.items() if one.profile)
        raise InvalidInputError(
            f"--profile auto takes the device's preset, and {device.name} has none. Give --device "
            f"as one of {known}, or a profile from `ilp-planner calibrate`."
        )
    return as_profile(device.profile)
