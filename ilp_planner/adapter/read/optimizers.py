"""Reads which optimizer a table has, and how much state fbgemm keeps for it."""

from dataclasses import dataclass
from typing import Any

from torchrec.distributed.utils import optimizer_type_to_emb_opt_type

from ilp_planner.adapter import compat
from ilp_planner.adapter.read.kernels import kernel_arguments
from ilp_planner.adapter.read.tables import TableFacts

_ELEMENT, _ROW = "element", "row"
_MOMENTS = {
    "ADAM": (_ELEMENT, _ELEMENT),
    "LAMB": (_ELEMENT, _ELEMENT),
    "PARTIAL_ROWWISE_ADAM": (_ELEMENT, _ROW),
    "PARTIAL_ROWWISE_LAMB": (_ELEMENT, _ROW),
    "ENSEMBLE_ROWWISE_ADAGRAD": (_ROW, _ELEMENT),
    "EXACT_ADAGRAD": (_ELEMENT,),
    "LARS_SGD": (_ELEMENT,),
    "EXACT_ROWWISE_ADAGRAD": (_ROW,),
    "EMAINPLACE_ROWWISE_ADAGRAD": (_ROW,),
    "EXACT_SGD": (),
    "NONE": (),
}
"""For each optimizer that fbgemm accepts: whether each moment is kept by element or by row."""
_ON_CPU = ("EXACT_SGD", "EXACT_ADAGRAD", "EXACT_ROWWISE_ADAGRAD", "EMAINPLACE_ROWWISE_ADAGRAD")
_FIXED_BATCHES_ONLY = (
    "EXACT_ADAGRAD",
    "LAMB",
    "LARS_SGD",
    "PARTIAL_ROWWISE_ADAM",
    "PARTIAL_ROWWISE_LAMB",
)
_ROW_COUNTERS = {"COUNTER": 2, "COWCLIP": 2, "DECOUPLE_GLOBAL": 1}


@dataclass(frozen=True)
class OptimizerState:
    """The state that a fused kernel keeps for a table.

    Attributes:
        first_bytes_per_element: The part of `bytes_per_element` that is the first moment.
        is_named: The weights or the sharder name an optimizer, so it is not just the default.
        declared: They name one, or give the default one a rate.
        supported: Fused kernels have this optimizer, on an accelerator at least.
        always_offloaded: Its per-element state is in host memory, even beside weights in HBM.
        enforce_hbm: The weights and the first moment are in HBM, even under an offloading kernel.
    """

    name: str
    bytes_per_element: int
    first_bytes_per_element: int
    bytes_per_row: int
    is_named: bool
    declared: bool
    supported: bool
    always_offloaded: bool
    enforce_hbm: bool
    has_row_counters: bool

    def runs_on(self, device: str) -> bool:
        """Whether the device's fused kernel has this optimizer."""
        return self.supported and (device != "cpu" or self.name in _ON_CPU)

    @property
    def reads_whole_rows(self) -> bool:
        """Whether an element's update depends on its whole row, by a mean square or a norm."""
        return _ROW in _MOMENTS.get(self.name, ()) or self.name in ("LAMB", "LARS_SGD")

    @property
    def takes_variable_batches(self) -> bool:
        return self.name not in _FIXED_BATCHES_ONLY


def optimizer_state(table: TableFacts) -> OptimizerState:
    """Reads the optimizer as the sharded module does: the weight's own wins over the sharder's."""
    classes, own = compat.declared_optimizers(table.weight)
    declared = classes[0] if classes else None
    params = kernel_arguments(table)
    if (
        declared is not None
        and "optimizer" not in own
        and not hasattr(table.module, "optimizer_type")
    ):
        try:
            params["optimizer"] = optimizer_type_to_emb_opt_type(declared)
        except ValueError:
            params["optimizer"] = declared.__name__
    default = "EXACT_ROWWISE_ADAGRAD" if table.is_virtual else "EXACT_SGD"
    optimizer = params.get("optimizer", default)
    name = getattr(optimizer, "name", str(optimizer))
    dtypes = params.get("optimizer_state_dtypes") or {}
    moments = []
    for number, unit in enumerate(_MOMENTS.get(name, ()), start=1):
        dtype = None if (number, unit) == (1, _ROW) else dtypes.get(f"momentum{number}")
        moments.append((unit, dtype.bit_rate() // 8 if dtype else 4))
    enforce = table.constraint.enforce_hbm
    return OptimizerState(
        name=name,
        bytes_per_element=sum(size for unit, size in moments if unit == _ELEMENT),
        first_bytes_per_element=sum(size for unit, size in moments[:1] if unit == _ELEMENT),
        bytes_per_row=sum(size for unit, size in moments if unit == _ROW)
        + 4 * _row_counters(name, params),
        supported=(name in _MOMENTS and hasattr(optimizer, "name")) or "optimizer" not in params,
        is_named="optimizer" in params,
        declared="optimizer" in params or "learning_rate" in params,
        always_offloaded=bool(params.get("uvm_non_rowwise_momentum")),
        enforce_hbm=bool(params.get("enforce_hbm") if enforce is None else enforce),
        has_row_counters=bool(_row_counters(name, params)),
    )


def state_bytes_of(name: str) -> tuple[int, int]:
    """Returns an optimizer's state for each element and for each row, at its default settings."""
    return 4 * _MOMENTS[name].count(_ELEMENT), 4 * _MOMENTS[name].count(_ROW)


def needs_fp32_weights(name: str, has_row_counters: bool = False) -> bool:
    """Whether FBGEMM's backward pass fails on other weights.

    Adam's kernel takes row counters in fp32. If there are none, it is passed an empty tensor of the
    weights' type.
    """
    return name == "ADAM" and not has_row_counters


def _row_counters(name: str, params: dict[str, Any]) -> int:
    if name == "EXACT_ROWWISE_ADAGRAD":
        return _ROW_COUNTERS.get(getattr(params.get("weight_decay_mode"), "name", ""), 0)
    extra = params.get("extra_optimizer_config")
    return int(name == "ADAM" and getattr(extra, "use_rowwise_bias_correction", False))
