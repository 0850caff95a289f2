"""The options under which a table learns something else than its declared optimizer would teach."""

from ilp_planner.adapter import compat
from ilp_planner.adapter.read.model import ModelTable
from ilp_planner.problem.data import Option


def change_of_training(table: ModelTable, option: Option) -> str | None:
    """Says how the option changes the table's training, if it does."""
    optimizer = table.optimizer
    if not optimizer.declared or option.kernel.startswith("quant"):
        return None
    if option.kernel == "dense" and table.replica_optimizer:
        words = f"the optimizer {optimizer.name} updates a replica otherwise than a fused table"
        return None if table.trains_alike_as_replica else words
    if option.kernel == "dense":
        place = "" if compat.declared_optimizers(table.facts.weight)[0] else " in fused_params"
        return (
            f"the optimizer {optimizer.name}{place} will not train a replicated (data_parallel) "
            "table"
        )
    if optimizer.reads_whole_rows and option.runs[0].columns < table.facts.weight.shape[1]:
        return f"the optimizer {optimizer.name} reads whole rows, so a split by columns changes it"
    return None


def way_of_training(kernel: str, columns: int | None) -> int | None:
    """Returns a value that two options share if they train a table alike."""
    return None if kernel == "dense" else columns
