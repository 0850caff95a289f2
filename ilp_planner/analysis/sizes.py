"""What `size` finds, as data."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from ilp_planner.describe.answer import NOTABLE_GAIN
from ilp_planner.problem.rating import Rating


@dataclass(frozen=True)
class SizeRating(Rating):
    """The best plan found on one cluster.

    Attributes:
        dense_ms: The time of the dense model, if it was given or traced.
        recomputed: Its submodules that are recomputed, to make room.
        samples_per_second: Of all ranks together.
        price_per_hour: Of all ranks together, if a device's is given.
        price_per_billion: That of a billion samples.
        offloads: The plan keeps some tables in the hosts' memory.
        copies: In serving, the copies of so many `ranks` that the samples and prices are of.
    """

    ranks: int = 0
    batch_size: int | None = None
    dense_ms: float = 0.0
    samples_per_second: float | None = None
    price_per_hour: float | None = None
    price_per_billion: float | None = None
    recomputed: tuple[str, ...] = ()
    device: str = ""
    offloads: bool = False
    copies: int = 1

    def meets(self, target: float | None) -> bool:
        return self.valid and (self.samples_per_second or 0) >= (target or 0)


@dataclass(frozen=True)
class Size:
    """What was found to fit on one kind of device, with or without offloading.

    Attributes:
        least: A number of ranks, or the bytes of HBM on each device. It is None if nothing fitted.
        most: The largest batch, if that was asked for. `least` is then None.
        proved: Every smaller size, or the next larger batch, is proved to have no plan. If nothing
            fitted, every size is.
        costs: The best plan found at that size, and at a few easier ones.
        shortfall: Why no more ranks were tried, if none of these meets the target.
    """

    offloading: bool
    least: int | None
    proved: bool
    costs: tuple[SizeRating, ...]
    most: int | None = None
    device: str = ""
    shortfall: str = ""

    @property
    def fits(self) -> bool:
        return (self.least or self.most) is not None


@dataclass(frozen=True)
class Sizing:
    """The sizes of each device in turn, first without offloading and then with it.

    Attributes:
        unit: What was looked for: `ranks`, `hbm_bytes` or `batch_size`. It is `devices` if several
            were compared on a given number of ranks, which is then `least`.
        conditions: All that the figures rest on, in words, under labels.
        target: The samples a second that were asked for.
        assumed: The defaults that were used, written as flags.
    """

    unit: str
    goal: str
    sizes: tuple[Size, ...]
    conditions: Mapping[str, str] = field(default_factory=dict)
    target: float | None = None
    assumed: tuple[str, ...] = ()

    @property
    def clusters(self) -> list[SizeRating]:
        """Each cluster that fits, once, with its fastest plan. The cheapest comes first."""
        fastest: dict[tuple[str, str], SizeRating] = {}
        for cost in (cost for size in self.sizes for cost in size.costs if cost.valid):
            known = fastest.setdefault((cost.device, cost.name), cost)
            needed = 1 + NOTABLE_GAIN * (cost.offloads and known.meets(self.target))
            new, old = ((one.samples_per_second or 0) / one.copies for one in (cost, known))
            if new > needed * old:
                fastest[cost.device, cost.name] = cost
        return sorted(fastest.values(), key=self._expense)

    def _expense(self, cost: SizeRating) -> tuple[float, ...]:
        """Without a price it is the devices, and then their memory if that was looked for."""
        fullest = cost.fullest_rank if self.unit == "hbm_bytes" else None
        price = math.inf if cost.price_per_hour is None else cost.price_per_hour
        hbm, speed = fullest.device_bytes if fullest else 0, cost.samples_per_second or 0
        offloads = cost.offloads and self.unit in ("hbm_bytes", "batch_size")  # It saves no device.
        return price, cost.ranks * cost.copies, offloads, hbm, -(cost.batch_size or 0), -speed

    @property
    def recommended(self) -> list[SizeRating]:
        """The cheapest cluster that fits and meets the target, and the next best.

        That is of another device if any will do, since more of the same is no alternative.
        """
        meeting = [one for one in self.clusters if one.meets(self.target)]
        return meeting[:1] + sorted(meeting[1:], key=lambda o: o.device == meeting[0].device)[:1]
