"""What a problem was priced for, beyond what its tables and ranks show."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.problem.validation import require_number, require_whole
from ilp_planner.wording import suggest

BANDWIDTHS = {
    "hbm": "HBM",
    "ddr": "DDR",
    "hbm_to_ddr": "to the host",
    "intra_host": "within a host",
    "inter_host": "between hosts",
}
"""Each bandwidth's name in files and flags, and in words."""


@dataclass(frozen=True)
class Conditions:
    """With these, a saved plan can say what it assumed, and other tables can be priced alike.

    Attributes:
        device_name: The preset that was asked for, if one was.
        bandwidths: Those of `BANDWIDTHS`, for one device, in bytes a second.
        reserved_for_ids: The bytes of each rank's reserve that grow with the ids in a batch.
        dtype: The type that was given to all tables, if one was.
        counts_peak: Memory is a step's peak. Before format 4, buffers were TorchRec's estimate.
        reserved_for_dense: The bytes of each rank's reserve that are for the dense model.
        traced_batch_bytes: The part of those that is the rank's own batch, by a trace.
        dense_optimizer: Its name, if one was given.
        recomputed: The submodules that must be recomputed, for the reserve to be enough.
        declares_sgd: The tables with SGD have it by declaration, and not for want of another.
        keep_training, cache_sizes, column_widths: The planner's settings of these names.
        cost_model: The name of the user's own, if the times are from one.
    """

    batch_size: int
    device_name: str = ""
    bandwidths: Mapping[str, float] = field(default_factory=dict)
    reserved_for_ids: int = 0
    dtype: str = ""
    counts_peak: bool = False
    reserved_for_dense: int = 0
    traced_batch_bytes: int = 0
    dense_optimizer: str = ""
    recomputed: tuple[str, ...] = ()
    declares_sgd: bool = False
    keep_training: bool = True
    cache_sizes: bool = False
    column_widths: bool = False
    cost_model: str = ""

    def __post_init__(self) -> None:
        require_whole("batch_size", self.batch_size, low=1)
        for name in ("reserved_for_ids", "reserved_for_dense", "traced_batch_bytes"):
            require_whole(name, getattr(self, name))
        for name, rate in self.bandwidths.items():
            if name not in BANDWIDTHS:
                raise InvalidInputError(
                    f"There is no bandwidth {name!r}. {suggest(name, BANDWIDTHS)}"
                )
            require_number(f"The bandwidth {name}", rate)
