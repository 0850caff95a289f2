"""Says how much of an instance goes into one model, and how exactly."""

from dataclasses import dataclass

from ilp_planner.problem.arrays import Floats, Mask

COARSE, FINE, EXACT = 2**23, 2**28, 2**36
"""The number of integer steps in a goal or a capacity. EXACT counts single bytes.

With coefficients above 2^32, CP-SAT 9.15's presolve can call a feasible model infeasible. So EXACT
models are the last resort, and are solved without presolve.
"""


@dataclass(frozen=True)
class ModelScope:
    """What a model holds.

    Attributes:
        usable: Marks the options that it may choose.
        placed: Marks the options whose pieces it puts in slots.
        most_cost: The most that the goal may be.
        even_rows: The nearly equal row shards of an option are all placed as the smallest one, and
            the difference is left unplaced. The model is then not exact, but it is much smaller.
        room: If given, capacities to use in place of the true ones.
    """

    usable: Mask
    placed: Mask
    most_cost: float
    resolution: int = COARSE
    even_rows: bool = False
    room: Floats | None = None
