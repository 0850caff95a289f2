"""What `shard_model` saves beside a plan: how the job runs it, and how it was chosen."""

from dataclasses import dataclass

from ilp_planner.problem.matching import Key


@dataclass(frozen=True)
class Inherited:
    """What a job keeps from one that `shard_model` did not shard, so that it goes on alike.

    Attributes:
        output_order: The tables in the order of their outputs. Those that it lacks come after
            them, in their collection's own order.
        dense_trained: The replicated tables that have a declared optimizer, and are left to the
            dense optimizer all the same.
    """

    output_order: tuple[Key, ...] = ()
    dense_trained: tuple[Key, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.output_order or self.dense_trained)


@dataclass(frozen=True)
class RacedPlan:
    """One plan of a race.

    Attributes:
        sharding: How many tables have each sharding type, in words.
        measured_ms: The lower quartile of its steps. If it has none, `remark` says why.
    """

    name: str
    sharding: str = ""
    predicted_ms: float | None = None
    measured_ms: float | None = None
    steps: int = 0
    remark: str = ""


@dataclass(frozen=True)
class JobRecord:
    """The `job` of a plan that `shard_model` made.

    Attributes:
        dense_memory, costs: Where those came from, in words.
        outcome: A sentence on which plan was taken, and why.
        measured_ms: The step of that plan, if it was timed.
    """

    inherited: Inherited = Inherited()
    dense_memory: str = ""
    costs: str = ""
    race: tuple[RacedPlan, ...] = ()
    outcome: str = ""
    measured_ms: float | None = None
