"""Writes a problem as a plain integer program in MPS, for a second opinion from another solver.

It uses none of our solver's code, and simplifies nothing: there is a binary for each option, and
one for each shard on each rank.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import singledispatch
from itertools import pairwise, product

import numpy as np

from ilp_planner.files.text import PathLike, write_atomically
from ilp_planner.problem.arrays import Floats
from ilp_planner.problem.data import Problem
from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.problem.goals import Goal, Term, goal_named
from ilp_planner.problem.layouts import needs_distinct_ranks
from ilp_planner.problem.rules import placement
from ilp_planner.problem.rules.base import RanksRule, Rule
from ilp_planner.problem.rules.resolve import bind_rules, cluster_of
from ilp_planner.problem.runs import RunColumns
from ilp_planner.problem.settings import limits_of
from ilp_planner.wording import GIB

MAX_BINARIES = 2_000_000
Terms = list[tuple[str, float]]


class Program:
    """The rows of the program, and the names of its variables.

    y_t_o is 1 if table t takes option o. x_t_o_s_r is 1 if shard s of that option is on rank r, and
    b_t_o_s_h is the same for a block of row shards and a host. p_t_r is 1 if table t has any shard
    on rank r.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem, self.ranks = problem, range(len(problem.ranks))
        self.runs = RunColumns(problem, [(t, o) for t in problem.tables for o in t.options])
        self.rows: list[tuple[Terms, str, float]] = []
        self.continuous: list[str] = []
        self.on_rank: dict[int, list[tuple[int, str]]] = defaultdict(list)
        """For each shard that could be on a rank: its run, and the binary that says that it is."""
        self.shard_on: dict[tuple[int, int, int, int], str] = {}
        self._of_table: dict[tuple[int, int], list[str]] = defaultdict(list)

    def add(self, terms: Iterable[tuple[str, float]], sense: str, limit: float = 0) -> None:
        """Adds a row. `sense` is `L` for at most, `E` for equal to, or `G` for at least."""
        self.rows.append((list(terms), sense, limit))

    def present(self, table: int, rank: int) -> str:
        """Returns the binary p_t_r. Its rows are added when it is first asked for."""
        for name in self._of_table.pop((table, rank), ()):
            self.add([(name, 1), (f"p_{table}_{rank}", -1)], "L")
        return f"p_{table}_{rank}"

    def choose_and_place(self) -> None:
        host, firsts = self.problem.ranks_per_host, iter(self.runs.firsts.tolist())
        for t, table in enumerate(self.problem.tables):
            self.add(((f"y_{t}_{o}", 1) for o in range(len(table.options))), "E", 1)
            for o, option in enumerate(table.options):
                runs = enumerate(option.runs, next(firsts))
                run_of = [number for number, run in runs for _ in range(run.count)]
                names = [self._place(t, o, s, run) for s, run in enumerate(run_of)]
                if option.layout == "one_host":
                    for h, shard in product(self.ranks[::host], names[1:]):
                        pairs = ((shard, 1), (names[0], -1))
                        self.add(
                            ((x[r], w) for x, w in pairs for r in self.ranks[h : h + host]), "E"
                        )
                if needs_distinct_ranks(self.problem, option):
                    for rank in self.ranks:
                        self.add(((shard[rank], 1) for shard in names), "L", 1)

    def _place(self, t: int, o: int, s: int, run: int) -> dict[int, str]:
        option, host = self.problem.tables[t].options[o], self.problem.ranks_per_host
        names = {rank: f"x_{t}_{o}_{s}_{rank}" for rank in self.ranks}
        if option.layout == "every_rank":
            names = {s: f"y_{t}_{o}"}
        elif option.layout == "whole_hosts":
            names = {r: f"b_{t}_{o}_{s // host}_{r // host}" for r in self.ranks[s % host :: host]}
        self.add([*((name, 1) for name in names.values()), (f"y_{t}_{o}", -1)], "E")
        for rank, name in names.items():
            self.on_rank[rank].append((run, name))
            self._of_table[t, rank].append(name)
            self.shard_on[t, o, s, rank] = name
        return names

    def load(self, ranks: Iterable[int], per_shard: Floats) -> Terms:
        return [(name, per_shard[run]) for rank in ranks for run, name in self.on_rank[rank]]

    def fit(self) -> None:
        """Each row is divided by its capacity, so that solvers' tolerances mean the same in all."""
        problem, host = self.problem, self.problem.ranks_per_host
        for tier, sizes in enumerate(self.runs.storage):
            span = host if tier == 1 and problem.rules.pool_ddr else 1
            for ranks in (self.ranks[first : first + span] for first in self.ranks[::span]):
                room = sum(problem.ranks[rank].storage[tier] for rank in ranks)
                terms = self.load(ranks, sizes)
                self.add(((name, size / max(room, 1)) for name, size in terms), "L", min(room, 1))
        for budget, loads in zip(problem.budgets, self.runs.budget_loads, strict=True):
            for some in ([rank] for rank in self.ranks) if budget.per_rank else [list(self.ranks)]:
                self.add(self.load(some, loads), "L", budget.most)

    def ties(self) -> None:
        options = [
            (f"y_{t}_{o}", option)
            for t, table in enumerate(self.problem.tables)
            for o, option in enumerate(table.options)
        ]
        values: dict[str, dict[str, str]] = defaultdict(dict)
        for name, option in options:
            for topic, value in option.agrees:
                number = list(values).index(topic) if topic in values else len(values)
                taken = values[topic].setdefault(value, f"v_{number}_{len(values[topic])}")
                self.add([(name, 1), (taken, -1)], "L")
            if option.needs is not None:
                providers = ((other, -1) for other, o in options if o.provides == option.needs)
                self.add([(name, 1), *providers], "L")
        for names in values.values():
            self.add(((name, 1) for name in names.values()), "L", 1)

    def goal(self, goal: Goal) -> Terms:
        """Returns the goal, in milliseconds or in GiB, with a continuous variable for each term."""
        terms: Terms = list(self._moves()) if goal.counts_moves else []
        for term in goal.terms(self.runs):
            if term.adds in ("plan", "once"):
                everywhere = self.load(self.ranks, term.per_shard / _unit(goal))
                terms += everywhere if term.adds == "plan" else self._charges(term, _unit(goal))
                continue
            parts = np.zeros(len(term.per_shard)) if term.collectives is None else term.collectives
            for number, part in enumerate(np.unique(parts)):
                per_shard = term.per_shard * (parts == part) / _unit(goal)
                if term.adds == "rank" or not number:
                    terms.append((peak := f"m_{len(self.continuous)}", 1))
                    self.continuous.append(peak)
                everywhere = term.everywhere * (parts == part) / _unit(goal)
                shared = self.load(self.ranks, everywhere) if everywhere.any() else []
                for rank in self.ranks:
                    self.add([*self.load([rank], per_shard), *shared, (peak, -1)], "L")
        return terms

    def _charges(self, term: Term, unit: float) -> Terms:
        """Returns the fixed charges, each with a binary that is 1 if any chosen option has it."""
        charges, first, names = term.charges(), len(self.rows), dict[tuple[int, float], str]()
        options = (
            (t, o) for t, table in enumerate(self.problem.tables) for o in range(len(table.options))
        )
        for (t, o), run, length in zip(options, self.runs.firsts, self.runs.lengths, strict=True):
            for charge in charges[run : run + length]:
                name = names.setdefault(charge, f"c_{first}_{len(names)}")
                self.add([(f"y_{t}_{o}", 1), (name, -1)], "L")
        return [(name, amount / unit) for (_, amount), name in names.items()]

    def _moves(self) -> Iterator[tuple[str, float]]:
        for t, table in enumerate(self.problem.tables):
            yield f"moved_{t}", table.move_bytes / GIB
            staying = table.staying_options()
            for shard, rank in enumerate(table.stay.ranks if table.stay else [-1]):
                names = (self.shard_on.get((t, option, shard, rank)) for option in staying)
                self.add([(f"moved_{t}", 1), *((name, 1) for name in names if name)], "G", 1)

    def lines(self, objective: Terms) -> Iterator[str]:
        columns: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        for row, terms in (
            ("cost", objective),
            *((f"r{n}", row[0]) for n, row in enumerate(self.rows)),
        ):
            for name, weight in terms:
                columns[name][row] += weight
        yield from ("NAME ilp_planner_textbook_v1", "ROWS", " N cost")
        yield from (f" {sense} r{number}" for number, (_, sense, _) in enumerate(self.rows))
        yield "COLUMNS"
        for name, entries in columns.items():
            kept = {row: weight for row, weight in entries.items() if weight} or {"cost": 0.0}
            yield from (f"    {name} {row} {float(weight)!r}" for row, weight in kept.items())
        yield "RHS"
        yield from (f"    rhs r{n} {float(row[2])!r}" for n, row in enumerate(self.rows) if row[2])
        yield "BOUNDS"
        continuous = set(self.continuous)
        yield from (f" BV bounds {name}" for name in columns if name not in continuous)
        yield "ENDATA\n"


def _unit(goal: Goal) -> int:
    return 1 if goal.is_time else GIB


@singledispatch
def encode_rule(rule: Rule, tables: Sequence[int], program: Program) -> None:
    """Adds the rows of one placement rule. Each kind of rule registers a function below."""
    raise InvalidInputError(f"The rule {rule.name} cannot be written as MPS. Export without it.")


@encode_rule.register
def _keep_to_ranks(rule: RanksRule, tables: Sequence[int], program: Program) -> None:
    barred = np.flatnonzero(~rule.open_ranks(0, [()], cluster_of(program.problem))).tolist()
    program.add(((program.present(tables[0], rank), 1) for rank in barred), "L")


@encode_rule.register(placement.Together)
@encode_rule.register(placement.SameHost)
def _keep_in_one_block(rule: Rule, tables: Sequence[int], program: Program) -> None:
    size, name = rule.most_ranks(cluster_of(program.problem)), f"g_{len(program.rows)}"
    program.add(((f"{name}_{rank // size}", 1) for rank in program.ranks[::size]), "L", 1)
    for table, rank in product(tables, program.ranks):
        program.add([(program.present(table, rank), 1), (f"{name}_{rank // size}", -1)], "L")


@encode_rule.register
def _keep_apart(rule: placement.Apart, tables: Sequence[int], program: Program) -> None:
    for rank in program.ranks:
        program.add(((program.present(table, rank), 1) for table in tables), "L", 1)


@encode_rule.register
def _keep_in_order(rule: placement.HostOrder, tables: Sequence[int], program: Program) -> None:
    host = program.problem.ranks_per_host
    for table in tables:
        _keep_in_one_block(rule, [table], program)
    for (first, second), late in product(pairwise(tables), program.ranks):
        for early in range(min(late - late % host + rule.rise * host, len(program.ranks))):
            both = program.present(first, late), program.present(second, early)
            program.add(((name, 1) for name in both), "L", 1)


@encode_rule.register
def _count_tables(
    rule: placement.MaxTablesPerRank, tables: Sequence[int], program: Program
) -> None:
    for rank in program.ranks:
        program.add(((program.present(table, rank), 1) for table in tables), "L", rule.value)


@encode_rule.register
def _placed_already(
    rule: placement.DistinctColumnRanks, tables: Sequence[int], program: Program
) -> None:
    """`choose_and_place` has added these rows, as part of each option's layout."""


def export_mps(problem: Problem, path: PathLike) -> None:
    """Writes free-format MPS. Its optimum is the first goal's, in milliseconds or in GiB."""
    movable = (o for table in problem.tables for o in table.options if o.layout != "every_rank")
    size = sum(option.shard_count for option in movable) * len(problem.ranks)
    if size > MAX_BINARIES:
        raise InvalidInputError(
            f"The textbook model would have about {size:,} binaries, and the limit is "
            f"{MAX_BINARIES:,}. Export a smaller problem."
        )
    program = Program(problem)
    for step in (program.choose_and_place, program.fit, program.ties):
        step()
    for rule, tables in bind_rules(problem):
        encode_rule(rule, tables, program)
    for goal, limit in limits_of(problem.objective).items():
        program.add(program.goal(goal), "L", limit / _unit(goal))
    objective = program.goal(goal_named(problem.objective.minimize))
    write_atomically(path, "\n".join(program.lines(objective)).encode())
