"""A problem as the search sees it: one goal, arrays of loads, and equal tables counted once."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ilp_planner.problem.arrays import Floats, Ints, Mask
from ilp_planner.problem.data import Placement, Plan, Problem
from ilp_planner.problem.goals import GOALS, Goal
from ilp_planner.problem.layouts import needs_distinct_ranks
from ilp_planner.problem.rules.resolve import ResolvedRules
from ilp_planner.problem.runs import RunColumns
from ilp_planner.solver.charges import Charges
from ilp_planner.solver.loads import Load, Scope, list_loads
from ilp_planner.solver.options import Choice, GroupOption
from ilp_planner.solver.presolve import presolve
from ilp_planner.solver.presolve.groups import TableGroup, Task

LEAST_GAP = 1e-7
"""The models round loads to whole steps, so they cannot prove a narrower gap."""
ROUNDING = 1e-9
"""A cutoff is widened by this share, so that floating-point rounding cannot hide a plan."""


def task_of(
    problem: Problem, rules: ResolvedRules, goal: Goal, limits: Mapping[Goal, float]
) -> Task:
    return Task(problem, rules, [one for one in GOALS.values() if one is goal or one in limits])


class Instance:
    """Asks for the least of one goal, while the capacities, the rules and `limits` hold.

    Options are numbered `o` across all groups, and loads are numbered `d`.

    Attributes:
        rows, counts: For each run, the loads [d] of one shard on top of `base`, and its shards.
        firsts: For each option, the position of its first run.
        in_blocks: [o] Its pieces each take a whole host, and there are several to choose from.
        base: [o, d] What the option puts on every rank.
        largest: [o, d] The most that one of its shards adds to that.
        total: [o, d] What it puts on all ranks together, without its `charges`.
        least_cost: [o] No plan that has the option costs less.
        room: [d, rank] The capacity, which is infinite where there is none.
        terms: For each goal, 1 at each load whose largest value is a term of it, and 0 elsewhere.
        rivals: For each goal, those of its loads of which only the largest counts.
        term_numbers: For each goal, its loads and the number of each one's term. Rivals share one.
        table_load: The number of the load that counts tables, if there is one.
        host_load: The number of the load that a host's ranks share, if there is one. Its `room` is
            the whole host's, repeated on each of its ranks.
    """

    def __init__(
        self,
        problem: Problem,
        rules: ResolvedRules,
        goal: Goal,
        limits: Mapping[Goal, float],
        keep: Sequence[Plan] = (),
        check_time: Callable[[], None] = lambda: None,
    ) -> None:
        """Presolve keeps every option that the plans in `keep` use. `check_time` may raise."""
        self.problem, self.rules, self.goal, self.limits = problem, rules, goal, dict(limits)
        self.world, self.host = len(problem.ranks), problem.ranks_per_host
        self.hosts = np.arange(self.world) // self.host
        self.every_rank = tuple(range(self.world))
        task = task_of(problem, rules, goal, limits)
        self.groups = presolve(task, keep, check_time)
        check_time()
        self.group_sizes = np.array([len(group.tables) for group in self.groups], dtype=int)
        self.group_of = [0] * len(problem.tables)
        for number, group in enumerate(self.groups):
            for table in group.tables:
                self.group_of[table] = number
        self._build_options(task)

    def _build_options(self, task: Task) -> None:
        listed = [
            (number, task.table_of(group), index, ranks)
            for number, group in enumerate(self.groups)
            for index, ranks in self._layouts(task, group)
        ]
        priced = [(table, table.options[index]) for _, table, index, _ in listed]
        runs = RunColumns(self.problem, priced)
        self.firsts, self.counts = runs.firsts, runs.counts
        self.option_groups = np.array([number for number, *_ in listed], dtype=int)
        self.group_firsts = np.searchsorted(self.option_groups, np.arange(len(self.groups) + 1))
        on_every_rank = runs.per_run(option.layout == "every_rank" for _, option in priced)
        loads = list_loads(self.problem, runs, on_every_rank, task.goals)
        nothing = Load("nothing", np.zeros(len(self.counts)), goal=self.goal)
        self._set_loads([load for load in loads if self._can_matter(load)] or [nothing], task)

        everywhere = np.array([ranks is self.every_rank for *_, ranks in listed], dtype=bool)
        self.rows = np.stack([load.per_shard for load in self.loads], axis=1)
        plan_totals = self.sum_by_option(self.rows) * self._has_scope("plan")
        self.rows[:, self._has_scope("plan")] = 0
        self.base = np.minimum.reduceat(self.rows, self.firsts) * everywhere[:, None]
        self.rows -= np.repeat(self.base, runs.lengths, axis=0)
        self.base += plan_totals  # Every rank bears what the whole plan adds up to.
        shared = [np.broadcast_to(load.everywhere, len(self.counts)) for load in self.loads]
        self.base += self.sum_by_option(np.stack(shared, axis=1))
        self.charges = Charges(self.loads, self.firsts, len(self.counts))
        if task.counts_moves:
            self.base[:, self._has_scope("moves")] = [
                [0 if ranks and table.stays_at(Placement(index, ranks)) else table.move_bytes]
                for _, table, index, ranks in listed
            ]
        self.options = []
        for o, (number, table, index, ranks) in enumerate(listed):
            option = table.options[index]
            self.options.append(
                GroupOption(
                    number,
                    index,
                    option,
                    self.base[o],
                    self.rows[self.firsts[o] : self.firsts[o] + runs.lengths[o]],
                    ranks,
                    span=self.host if option.layout == "whole_hosts" else 1,
                    distinct=needs_distinct_ranks(self.problem, option),
                    table_load=self.table_load,
                )
            )
        self.in_blocks = np.array([o.span > 1 and o.ranks is None for o in self.options])
        self.largest = np.maximum.reduceat(self.rows, self.firsts)
        alone = self.largest + self.base + self.charges.by_option
        self.least_cost = self._summed(alone, self.goal)
        self.total = self.sum_by_option(self.rows) + self.base * self.world
        if self.table_load is not None:  # The shards of a table count once if they share a rank.
            for o, one in enumerate(self.options):
                if not everywhere[o] and not one.distinct:
                    self.total[o, self.table_load] = len(set(one.ranks or range(one.span)))

    def _layouts(self, task: Task, group: TableGroup) -> list[tuple[int, tuple[int, ...] | None]]:
        """Lists each option's index and its fixed ranks. Staying put is one more fixed layout."""
        table = task.table_of(group)
        stay = table.stay if task.counts_moves and group.can_stay else None
        found: list[tuple[int, tuple[int, ...] | None]] = []
        for index in group.options:
            option = table.options[index]
            one_block = option.layout == "whole_hosts" and option.shard_count == self.host
            fixed = option.layout == "every_rank" or (one_block and self.host == self.world)
            found.append((index, self.every_rank if fixed else None))
            if stay and table.stays_at(Placement(index, stay.ranks)) and not fixed:
                found.append((index, stay.ranks))
        return found

    def _can_matter(self, load: Load) -> bool:
        """A capacity that would hold every table's largest option at once needs no constraint."""
        if load.goal or load.room is None:
            return True
        totals = np.add.reduceat(load.per_shard * self.counts, self.firsts)
        return bool((self.most_by_group(totals) * self.group_sizes).sum() > load.room.min())

    def _set_loads(self, loads: list[Load], task: Task) -> None:
        self.loads = loads
        self.terms = {g: np.array([load.goal is g for load in loads], float) for g in task.goals}
        is_rival = np.array([load.is_rival for load in loads])
        self.rivals = {g: np.flatnonzero(is_rival * terms) for g, terms in self.terms.items()}
        self.term_numbers = {goal: self._number_terms(goal) for goal in task.goals}
        unlimited = np.full(self.world, np.inf)
        self.room = np.array([unlimited if load.room is None else load.room for load in loads])
        positions = {load.scope: d for d, load in enumerate(loads)}
        self.table_load, self.host_load = positions.get("tables"), positions.get("host")
        self.total_room = self.room.sum(axis=1)
        if self.host_load is not None:
            self.room[self.host_load] = self.host_sums(self.room[self.host_load])

    def _number_terms(self, goal: Goal) -> tuple[Ints, Ints]:
        loads = np.flatnonzero(self.terms[goal])
        rivals = self.rivals[goal]
        keys = np.where(np.isin(loads, rivals), -1, loads)
        return loads, np.unique(keys, return_inverse=True)[1]

    def _has_scope(self, scope: Scope) -> list[bool]:
        return [load.scope == scope for load in self.loads]

    @property
    def is_a_sum(self) -> bool:
        """Whether the goal has several terms or charges, so that the collectives in use matter."""
        return bool(self.terms[self.goal].sum() > 1 or len(self.charges))

    def limited_room(self, margin: float) -> Floats:
        """Returns `room`, with no term of a limited goal above its limit times the margin."""
        room = self.room.copy()
        for goal, most in self.limits.items():
            is_term = self.terms[goal] > 0
            room[is_term] = np.minimum(room[is_term], most * margin)
        return room

    def host_sums(self, per_rank: Floats) -> Floats:
        """Returns, for each rank, the sum over its host."""
        return np.bincount(self.hosts, per_rank)[self.hosts].astype(float)

    def sum_by_option(self, per_run: Floats | Ints) -> Floats:
        """Sums the loads [run, d] of one shard over all shards of each option."""
        return np.add.reduceat(per_run * self.counts[:, None], self.firsts)

    def least_by_group(self, per_option: Floats) -> Floats:
        return np.minimum.reduceat(per_option, self.group_firsts[:-1])

    def most_by_group(self, per_option: Floats) -> Floats:
        return np.maximum.reduceat(per_option, self.group_firsts[:-1])

    def covers_all(self, usable: Mask) -> bool:
        """Whether every table is left an option."""
        return bool(np.logical_or.reduceat(usable, self.group_firsts[:-1]).all())

    def options_of(self, group: int) -> range:
        return range(self.group_firsts[group], self.group_firsts[group + 1])

    def piece_sizes(self, cost: float) -> Floats:
        """Returns the share of a rank that each option's largest piece takes, at this plan cost."""
        whole = self.room.max(axis=1)
        for goal, most in {**self.limits, self.goal: cost}.items():
            whole = np.where(self.terms[goal] > 0, np.minimum(whole, most), whole)
        return (self.largest / np.maximum(whole, 1e-100)).max(axis=1)

    def value(self, peaks: Floats, goal: Goal | None = None) -> float:
        """Returns a goal's value, given the largest value of each load on any rank."""
        return float(self._summed(peaks, goal or self.goal))

    def _summed(self, peaks: Floats, goal: Goal) -> Floats:
        """Does the same for peaks [..., d]."""
        counted, rivals = self.terms[goal] * peaks, self.rivals[goal]
        if len(rivals):
            counted[..., rivals[0]] = counted[..., rivals].max(axis=-1)
            counted[..., rivals[1:]] = 0
        return counted.sum(axis=-1)

    def linear_terms(self, goal: Goal) -> Floats:
        """Returns weights that sum the loads to at most the goal. Rivals give their mean."""
        weights = self.terms[goal].copy()
        weights[self.rivals[goal]] /= max(1, len(self.rivals[goal]))
        return weights

    def to_plan(self, choices: Sequence[Choice]) -> Plan:
        chosen = ((self.options[o], slots) for o, slots in choices)
        return tuple(Placement(option.index, option.ranks_in(slots)) for option, slots in chosen)

    def to_choices(self, plan: Plan) -> list[Choice]:
        choices: list[Choice] = []
        for group, placement in zip(self.group_of, plan, strict=True):
            o = max(  # Staying put is listed after the same option without fixed ranks.
                o
                for o in self.options_of(group)
                if self.options[o].index == placement.option
                and self.options[o].ranks in (None, placement.ranks)
            )
            span, fixed = self.options[o].span, self.options[o].ranks is not None
            choices.append((o, () if fixed else tuple(r // span for r in placement.ranks[::span])))
        return choices
