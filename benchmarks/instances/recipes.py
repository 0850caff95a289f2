"""What each instance is made of. Making one needs TorchRec, which prices its options."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product

from benchmarks.workloads import Case, generate, load_cases
from ilp_planner import Objective, PlacementRules, Problem
from ilp_planner.planning.pricing import build_problem
from ilp_planner.planning.request import Request

GOALS = "max_rank", "critical_path", "step_time"
FACTORS = {"pressure": (0.5, 0.9, 1.5), "skew": (0.5, 1.5, 2.5), "ranks": (4, 8, 16)}
_SMALL = 10, 20, 40
_LARGE = (100, 16, 0.9), (250, 32, 1.5), (1000, 64, 0.5), (2500, 256, 0.9)
_MOST_SHAPES = 250
"""Larger instances repeat these, as real models do. That also keeps their files small."""

_RULES: dict[str, Callable[[list[str], int], PlacementRules]] = {
    "pin": lambda some, ranks: PlacementRules(
        pin={name: [0] for name in some[:3]}, avoid={name: [0, 1] for name in some[3:8]}
    ),
    "together": lambda some, _: PlacementRules(together=[some[:3], some[3:6]]),
    "apart": lambda some, _: PlacementRules(apart=[some[:4], some[3:7]]),
    "same_host": lambda some, _: PlacementRules(same_host=[some[:4], some[4:8]]),
    "most_tables": lambda some, ranks: PlacementRules(max_tables_per_rank=len(some) // 2),
    "mixed": lambda some, ranks: PlacementRules(
        together=[some[:2]], apart=[some[1:5]], distinct_column_ranks=True, pool_ddr=True
    ),
}
"""Each takes the tables' names, the smaller half first, and the number of ranks."""


@dataclass(frozen=True)
class Recipe:
    """`factors` has a level of each of `FACTORS`, if the instance is in the study's design."""

    name: str
    case: Case
    goal: str
    rules: PlacementRules | None = None
    factors: dict[str, float] = field(default_factory=dict)

    def request(self) -> Request:
        """Every instance has TorchRec's estimates and the `h100` preset's, for any of the goals."""
        objective = Objective(self.goal, then=())
        return self.case.request(objective=objective, rules=self.rules, profile="h100")

    def problem(self) -> Problem:
        return build_problem(self.request())


def _name(tables: int, ranks: int, pressure: float, skew: float) -> str:
    return f"gen{tables}_{ranks}x40_p{pressure}_s{skew}"


def _designed() -> Iterator[Recipe]:
    """All levels of the factors are crossed. Sizes and goals follow two Latin cubes."""
    for seed, steps in enumerate(product(range(3), repeat=3)):
        factors = {name: FACTORS[name][step] for name, step in zip(FACTORS, steps, strict=True)}
        tables, goal = _SMALL[sum(steps) % 3], GOALS[(sum(steps) + steps[1]) % 3]
        case = generate(seed, tables, **factors)
        yield Recipe(_name(tables, **factors), case, goal, factors=factors)


def _large() -> Iterator[Recipe]:
    for seed, (tables, ranks, pressure) in enumerate(_LARGE, 100):
        copies = max(1, tables // _MOST_SHAPES)
        case = generate(seed, tables // copies, ranks, pressure / copies, 1.5)
        specs = (replace(one, name=f"t{n}") for n, one in enumerate(case.tables * copies))
        name = _name(tables, ranks, pressure, 1.5)
        yield Recipe(name, replace(case, tables=tuple(specs)), GOALS[seed % 3])


def _smaller_half_first(case: Case, seed: int) -> list[str]:
    ranked = [table.name for table in sorted(case.tables, key=lambda t: t.rows * t.dim)]
    half = len(ranked) // 2
    return random.Random(seed).sample(ranked[:half], half) + ranked[half:]


def _ruled(sizes: Sequence[tuple[int, int]] = ((20, 8), (40, 16))) -> Iterator[Recipe]:
    for seed, (kind, rules) in enumerate(_RULES.items(), 200):
        tables, ranks = sizes[seed // 3 % 2]
        case = generate(seed, tables, ranks, 0.7, 1.5)
        given = rules(_smaller_half_first(case, seed), ranks)
        yield Recipe(f"rules{tables}_{ranks}x40_{kind}", case, GOALS[seed % 3], given)


def recipes() -> dict[str, Recipe]:
    published = (
        Recipe(name, case, GOALS[number % 3])
        for number, (name, case) in enumerate(load_cases().items())
    )
    return {one.name: one for one in (*_designed(), *_large(), *_ruled(), *published)}
