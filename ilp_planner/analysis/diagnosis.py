"""Says why no plan exists, and what would change that."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from ilp_planner.analysis.conflict import Conflict, exceeds_cluster, find_conflict, least_bytes
from ilp_planner.analysis.fixes import Fix, MoreFixes, find_fixes
from ilp_planner.analysis.parameters import TUNING
from ilp_planner.describe.summary import what_shrinks_buffers
from ilp_planner.problem.data import TIERS, Option, Problem, Table, device_tier
from ilp_planner.problem.errors import NoPlanError
from ilp_planner.problem.own_batch import batch_overflows, own_batch_bytes
from ilp_planner.solver.stopping import StoppingRule
from ilp_planner.wording import format_apart, format_bytes, format_list, join_lines, plural


@dataclass(frozen=True)
class Diagnosis:
    """Tables, rules and memory tiers that conflict, and fixes that were each confirmed.

    Attributes:
        minimal: Without any one of them, the rest have a plan. False if the work ran out first.
        exceeds_cluster: The tables need more memory than all ranks have together.
    """

    tables: tuple[str, ...]
    rules: tuple[str, ...]
    capacities: tuple[str, ...]
    minimal: bool
    fixes: tuple[Fix, ...]
    message: str
    exceeds_cluster: bool = False

    def __str__(self) -> str:
        return self.message


def diagnose(problem: Problem, stop: StoppingRule, more: MoreFixes | None = None) -> Diagnosis:
    """Diagnoses a problem that is proved to have no plan."""
    conflict = find_conflict(problem, stop.share_with_time())
    fixes = [*find_fixes(problem, conflict, stop), *(more(conflict, stop) if more else ())]
    lines = _describe(conflict)
    if fixes:
        lines += ["A plan was found with each of these changes:"]
        lines += [f"  - {fix.description}" for fix in fixes]
    names = tuple(table.full_name for table in conflict.core.tables)
    about = names, conflict.rules, conflict.tiers, conflict.minimal
    return Diagnosis(*about, tuple(fixes), join_lines(lines), exceeds_cluster(problem))


def diagnosed(error: NoPlanError, problem: Problem, more: MoreFixes | None = None) -> NoPlanError:
    """Returns the error with a diagnosis, which takes a few seconds beyond any timeout."""
    diagnosis = diagnose(problem, StoppingRule(TUNING.diagnosis_work), more)
    lines = [diagnosis.message, *filter(None, [error.detail])]
    return NoPlanError("\n".join(lines), diagnosis=diagnosis)


_VIRTUAL = (
    "A virtual table's HBM follows its max_l1_cache_size. Its DDR follows its l2_cache_size and "
    "its live rows, which the ssd_virtual_table kernel keeps on an SSD."
)


def _describe(conflict: Conflict) -> list[str]:
    core = conflict.core
    tables = sorted(core.tables, key=lambda table: -table.weight_bytes)
    names = format_list(table.full_name for table in tables)
    if overflow := next(batch_overflows(core), None):
        words = f"No plan exists: {overflow}, before any table's weights."
        return [words, *_reservation(core, conflict.tiers), _how_to_shrink(core)]
    if not all(table.options for table in tables):
        lines = [f"No plan exists: the runtime can take no option of table {names}."]
    elif len(tables) == 1:
        lines = [f"No plan exists: table {names} cannot be placed."]
    else:
        lines = [f"No plan exists: {len(tables)} tables cannot all be placed: {names}."]
    lines += [_shortage(core, conflict.tiers)] if conflict.tiers else []
    lines += _buffers(core) if device_tier(core.device) in conflict.tiers else ()
    lines += _reservation(core, conflict.tiers)
    if conflict.rules:
        lines.append(f"The rules involved: {format_list(conflict.rules)}.")
    ties = {topic for t in tables for o in t.options for topic, _ in o.agrees if len(tables) > 1}
    lines += [f"They must agree on {topic}." for topic in sorted(ties)[:3]]
    needs = {o.needs for table in tables for o in table.options if o.needs}
    lines += [f"An option with empty shards needs {need}." for need in sorted(needs)[:2]]
    by_options: dict[str, list[str]] = defaultdict(list)
    for table in tables:
        by_options[_options(table)] += [table.full_name] * bool(table.options)
    lines += [
        f"{format_list(some, 4)} may be {words}." for words, some in by_options.items() if some
    ][:3]
    notes = [f"For {table.full_name}, {note}." for table in tables for note in table.notes]
    if any(table.demand and table.demand.live_row_bytes for table in tables):
        notes.append(_VIRTUAL)
    if not conflict.minimal:
        notes.insert(0, "Fewer tables may conflict too: the search for them ran out of work.")
    return lines + notes[:5]


def _shortage(core: Problem, tiers: tuple[str, ...]) -> str:
    rooms = {tier: [rank.storage[TIERS.index(tier)] for rank in core.ranks] for tier in tiers}
    ranks = plural(len(core.ranks), "rank")
    if len(tiers) > 1:
        weights = sum(table.weight_bytes for table in core.tables)
        supply = " and ".join(
            f"{format_bytes(sum(room))} of {tier.upper()} (at most {format_bytes(max(room))} each)"
            for tier, room in rooms.items()
        )
        size = f"The weights alone are {format_bytes(weights)}. " if weights else ""
        return f"{size}For tables, there is {supply} on {ranks}."
    ((tier, room),) = rooms.items()
    position = TIERS.index(tier)
    needed = sum(least_bytes(table, position) for table in core.tables)
    piece = max(
        min((max(run.storage[position] for run in o.runs) for o in table.options), default=0)
        for table in core.tables
    )
    if piece > max(room) and not (tier == "ddr" and core.rules.pool_ddr):
        needs, has = format_apart(piece, max(room))
        return (
            f"One shard needs at least {needs} of {tier.upper()}, and the largest rank has {has}."
        )
    needs, has = format_apart(needed, sum(room))
    sizes = " to ".join(dict.fromkeys(map(format_bytes, (min(room), max(room)))))
    supply = f"{has} on {ranks}, {sizes} each"
    packing = "" if needed > sum(room) else ", but the shards cannot be arranged in it"
    return f"That takes at least {needs} of {tier.upper()}. There is {supply}{packing}."


def _buffers(core: Problem) -> Iterator[str]:
    """Shows a step's buffers apart from the weights, where they are over a tenth of those."""

    def total(option: Option, field: str) -> int:
        return sum(run.count * getattr(run, field) for run in option.runs)

    size = partial(total, field=f"{device_tier(core.device)}_bytes")
    smallest = (min(table.options, key=size) for table in core.tables if table.options)
    buffers, own = sum(total(one, "buffer_bytes") for one in smallest), own_batch_bytes(core)
    weights = sum(table.weight_bytes for table in core.tables)
    if buffers + sum(own) > weights / 10:
        yield (
            f"Beside {format_bytes(weights)} of weights, the smallest options hold "
            f"{format_bytes(buffers)} of a step's buffers, and each rank has set aside "
            f"{format_bytes(max(own))} for its own batch."
        )
        yield _how_to_shrink(core)


def _how_to_shrink(core: Problem) -> str:
    return f"A step's {what_shrinks_buffers(core)}."


def _reservation(core: Problem, tiers: tuple[str, ...]) -> Iterator[str]:
    """Names the storage reservation where it takes more of a rank than it leaves."""
    for tier in (tier for tier in tiers if tier != "ssd"):
        left, reserved = min(
            (
                (getattr(r, f"{tier}_bytes"), getattr(r, f"reserved_{tier}_bytes"))
                for r in core.ranks
            ),
            key=lambda sizes: sizes[0] - sizes[1],
        )
        if reserved > left:
            yield (
                f"The storage reservation takes {format_bytes(reserved)} of a rank's "
                f"{format_bytes(reserved + left)} of {tier.upper()}, and leaves "
                f"{format_bytes(left) if left else 'no room'} for tables."
            )


def _options(table: Table) -> str:
    types = format_list(dict.fromkeys(option.sharding_type for option in table.options))
    kernels = format_list(dict.fromkeys(option.kernel for option in table.options))
    return f"{types}, with the kernel {kernels}"
