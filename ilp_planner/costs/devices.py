"""Nominal figures of common accelerators. docs/reference/devices.md gives the source of each."""

import re
from dataclasses import dataclass, replace

from ilp_planner.problem.data import USUAL_RANKS_PER_HOST
from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.wording import GIB, format_list

GB = 10**9


@dataclass(frozen=True)
class Device:
    """A kind of device. Bandwidths are in bytes a second, and None leaves TorchRec's default.

    Attributes:
        inter_host_bandwidth: One device's part of the network that it is usually sold with.
        pod_ranks: Up to so many devices, on several hosts, share the links within a host.
        profile: The preset that prices its steps, if there is one.
    """

    kind: str
    hbm_bytes: int | None = None
    hbm_bandwidth: float | None = None
    intra_host_bandwidth: float | None = None
    inter_host_bandwidth: float | None = None
    hbm_to_ddr_bandwidth: float | None = None
    profile: str | None = None
    ranks_per_host: int = USUAL_RANKS_PER_HOST
    pod_ranks: int = 0
    name: str = ""

    def among(self, ranks: int) -> "Device":
        """TorchRec's estimates take every link between hosts for the network, even in a pod."""
        is_one_pod = ranks <= self.pod_ranks
        return replace(self, inter_host_bandwidth=self.intra_host_bandwidth) if is_one_pod else self


DEVICES = {
    "a100-40gb": Device("cuda", 40 * GIB, 1555 * GB, 600 * GB, 25 * GB, 32 * GB, "a100"),
    "a100-80gb": Device("cuda", 80 * GIB, 2039 * GB, 600 * GB, 25 * GB, 32 * GB, "a100"),
    "h100": Device("cuda", 80 * GIB, 3350 * GB, 900 * GB, 50 * GB, 64 * GB, "h100"),
    "h200": Device("cuda", int(139.8 * GIB), 4800 * GB, 900 * GB, 50 * GB, 64 * GB, "h200"),
    "b200": Device("cuda", 179 * GIB, 8000 * GB, 1800 * GB, 50 * GB, 64 * GB, "b200"),
    "gb200": Device("cuda", 185 * GIB, 8000 * GB, 1800 * GB, 50 * GB, 225 * GB, "gb200", 4, 72),
    "mi300x": Device("cuda", 192 * GIB, 5300 * GB, 896 * GB, 50 * GB, 64 * GB),
    "l4": Device("cuda", 24 * GB, 300 * GB, 32 * GB, 100 * GB / 64, 32 * GB),
    "ascend-910b": Device("npu", 64 * GIB, 1600 * GB, 392 * GB, 25 * GB),
    "cuda": Device("cuda"),
    "npu": Device("npu"),
    "cpu": Device("cpu"),
}


def device_called(product_name: str) -> Device | None:
    """Finds a device by the name that its driver gives, such as `NVIDIA A100-SXM4-40GB`."""
    words = set(re.split(r"[^a-z0-9]+", product_name.lower()))
    return next((device_named(key) for key in DEVICES if words >= set(key.split("-"))), None)


def device_named(name: str) -> Device:
    key = name.strip().lower().replace("_", "-").replace(" ", "-")
    found = next((one for one in (key, f"{key}gb") if one in DEVICES), None)
    if found is None:
        # A name that is spelt much like another, as h800 is like h200, is still another device.
        sizes = [one for one in DEVICES if one.startswith(f"{key}-")]
        advice = f"Give one of {format_list(sizes or DEVICES, 20)}"
        raise InvalidInputError(
            f"There is no device {name!r}. {advice}, or its memory as --hbm or hbm_cap."
        )
    return replace(DEVICES[found], name=found)
