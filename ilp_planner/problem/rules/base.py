"""What every placement rule can be asked, and the three forms in which users state rules."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, ClassVar

import numpy as np

from ilp_planner.problem.arrays import Mask
from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.wording import format_list, format_ranks

Held = Sequence[tuple[int, ...]]
"""For each table of a rule, the ranks of its shards. A table that is not placed yet has none."""


@dataclass(frozen=True)
class Cluster:
    """The number of ranks, and how many of them in a row make a host."""

    world: int
    ranks_per_host: int


@dataclass(frozen=True)
class Rule(ABC):
    """A condition on where tables lie. The checker, packing and local search all ask this class.

    Attributes:
        name: The field of `PlacementRules` that states such rules.
        tables: The names of the tables that the rule is about, as the user wrote them.
    """

    name: ClassVar[str]
    tables: tuple[str, ...]

    @abstractmethod
    def faults(self, held: Held, cluster: Cluster) -> Iterator[str]:
        """Says how the placed tables break the rule. Placing more must never mend a fault."""

    def is_kept(self, held: Held, cluster: Cluster) -> bool:
        return not any(self.faults(held, cluster))

    def open_ranks(self, position: int, held: Held, cluster: Cluster) -> Mask:
        """Marks the ranks where the table at this position may have one more shard.

        This tries every rank. A rule can override it with a quicker way to the same answer.
        """
        before, own, after = held[:position], held[position], held[position + 1 :]
        trials = ([*before, (*own, rank), *after] for rank in range(cluster.world))
        return np.array([self.is_kept(trial, cluster) for trial in trials])

    def most_ranks(self, cluster: Cluster) -> int:
        """Returns the size of the block of ranks that each of its tables must lie within."""
        return cluster.world

    def among(self, is_present: Callable[[str], bool]) -> "Rule | None":
        """Returns the rule for those of its tables that are present, or None if none is."""
        tables = tuple(filter(is_present, self.tables))
        return dataclasses.replace(self, tables=tables) if tables else None

    @classmethod
    @abstractmethod
    def read(cls, value: Any) -> list["Rule"]:
        """Returns the rules that a value of the field states, or refuses the value."""

    @classmethod
    @abstractmethod
    def write(cls, rules: Sequence[Any]) -> Any:
        """Returns the value of the field that states these rules."""


@dataclass(frozen=True)
class RanksRule(Rule):
    """Allows one table some ranks and not others. Its field maps tables to ranks.

    The solver gives the table no variables for the other ranks, so this needs no CP-SAT encoding.
    """

    ranks: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.name} {self.tables[0]}: ranks {format_ranks(self.ranks)}"

    @classmethod
    def read(cls, value: Any) -> list[Rule]:
        if value and not isinstance(value, Mapping):
            raise InvalidInputError(
                f"{cls.name} maps tables to ranks, as in {{'a': [0]}}, not {value!r}."
            )
        rules: list[Rule] = []
        for table, given in (value or {}).items():
            ranks = list(given) if isinstance(given, Iterable) else [given]
            if wrong := [rank for rank in ranks if not isinstance(rank, Integral)]:
                raise InvalidInputError(
                    f"{cls.name}[{table!r}] has {wrong[0]!r}. Ranks are whole numbers."
                )
            rules.append(cls((table,), tuple(sorted(set(map(int, ranks))))))
        return rules

    @classmethod
    def write(cls, rules: Sequence[Any]) -> dict[str, tuple[int, ...]]:
        return {rule.tables[0]: rule.ranks for rule in rules}


class GroupRule(Rule):
    """Ties the places of some tables to each other. Its field is a list of such groups."""

    def __str__(self) -> str:
        return f"{self.name} [{format_list(self.tables)}]"

    @classmethod
    def read(cls, value: Any) -> list[Rule]:
        groups = list(value or ())
        if any(isinstance(group, str) or not isinstance(group, Iterable) for group in groups):
            raise InvalidInputError(
                f"{cls.name} is a list of groups, as in [['a', 'b']], not {value!r}."
            )
        return [cls(tuple(sorted(g) if isinstance(g, set | frozenset) else g)) for g in groups]

    @classmethod
    def write(cls, rules: Sequence[Any]) -> tuple[tuple[str, ...], ...]:
        return tuple(rule.tables for rule in rules)


@dataclass(frozen=True)
class PlanRule(Rule):
    """Concerns the whole plan, so it names no table and is shown all. Its field is one value.

    Attributes:
        unset: The value of the field that turns the rule off.
        is_built_in: The solver steers by a load or a layout that stands for the rule, and asks the
            class only about whole plans. Otherwise the rule ties every table to every other, so
            the class is asked at each move, and equal tables are not merged.
    """

    unset: ClassVar[Any] = None
    is_built_in: ClassVar[bool] = False
    value: Any

    def __str__(self) -> str:
        return f"{self.name}={self.value}"

    def among(self, is_present: Callable[[str], bool]) -> Rule:
        return self

    @classmethod
    def read(cls, value: Any) -> list[Rule]:
        return [cls((), value)] if value else []

    @classmethod
    def write(cls, rules: Sequence[Any]) -> Any:
        return rules[0].value if rules else cls.unset
