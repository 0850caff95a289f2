"""The options that are left out while a table has a better kind, and otherwise only warned of.

A table that has nothing but options that fail, or that change its training, is still planned: the
fault is then in the model, or it is the user's own choice.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ilp_planner.adapter import risks, runtime
from ilp_planner.adapter.read.model import Model, ModelTable
from ilp_planner.adapter.training import change_of_training, way_of_training
from ilp_planner.problem.data import Option
from ilp_planner.problem.diff import TableSharding


@dataclass(frozen=True)
class Avoided:
    """What one table avoids. It follows from the enumerator's options alone.

    Attributes:
        kernels: Those that would not run though another would, each with the reason.
        own_ways: The ways of training that are allowed, as the table has no other.
    """

    table: ModelTable
    kernels: dict[str, str]
    own_ways: frozenset[int | None]

    def change(self, option: Option, previous: TableSharding | None) -> str | None:
        """Says how the option changes training, unless the table must or did train that way."""
        way = way_of_training(option.kernel, option.runs[0].columns)
        if way in self.own_ways or not (change := change_of_training(self.table, option)):
            return None
        if runtime.is_placeholder(self.table, runtime.split_in(option)):
            return None
        if previous and self._was_trained(way, previous):
            return None
        return f"{change}: keep_training=False allows that"

    def _was_trained(self, way: int | None, previous: TableSharding) -> bool:
        """A table whose dim has changed is a new one. TorchRec lists no sizes for a replica."""
        if previous.shape is None:
            return way is None and previous.kernel == "dense"
        is_same = previous.shape[1] == self.table.facts.weight.shape[1]
        return is_same and way == way_of_training(previous.kernel, previous.sizes[0][1])


def avoided_among(model: Model, table: ModelTable, options: Sequence[Option]) -> Avoided:
    kernels = risks.failing_kernels(table, options, model.device)
    running = [option for option in options if option.kernel not in kernels]
    has_choice = not all(change_of_training(table, option) for option in running)
    ways = (way_of_training(option.kernel, option.runs[0].columns) for option in running)
    return Avoided(table, kernels, frozenset(() if has_choice else ways))
