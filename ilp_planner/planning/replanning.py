"""Planning from a previous plan: what moving a table costs, and what its checkpoint allows."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

from ilp_planner.adapter import compat, runtime
from ilp_planner.adapter.price.catalog import Catalog, Entry
from ilp_planner.adapter.price.variants import Variant
from ilp_planner.adapter.price.widening import new_variants
from ilp_planner.adapter.read.model import Model
from ilp_planner.adapter.read.tables import TableKey
from ilp_planner.analysis.probing import shrink
from ilp_planner.analysis.what_if import probe
from ilp_planner.planning.request import Request
from ilp_planner.problem.data import Option, Placement, Problem, Table
from ilp_planner.problem.diff import Shardings, TableSharding
from ilp_planner.problem.matching import full_name, match_tables
from ilp_planner.problem.variations import with_options
from ilp_planner.solver.stopping import StoppingRule
from ilp_planner.wording import format_list, plural


def in_model(shardings: Shardings, model: Model) -> Shardings:
    """Returns a plan's tables under the model's paths. Those that it lacks keep their own."""
    dims = {key: facts.weight.shape[1] for key, facts in model.facts.items()}
    keys = match_tables({key: one.shape and one.shape[1] for key, one in shardings.items()}, dims)
    return {keys.get(key, key): one for key, one in shardings.items()}


def lost_checkpoints(previous: Shardings, model: Model) -> Iterator[str]:
    """Finds the previous plan's checkpoints that no plan can load."""
    previous, world = in_model(previous, model), model.topology.world_size
    if previous and model.facts and previous.keys().isdisjoint(model.facts):
        yield (
            "None of the previous plan's tables is in this model, so it is planned afresh. That "
            f"plan has {format_list(map(full_name, previous))}."
        )
    for key, table in model.facts.items():
        is_remapped = table.name in compat.collision_modules(table.module)
        if is_remapped and key in previous and (old := len(previous[key].ranks)) % world:
            yield (
                f"The checkpoint of table {table.full_name} will not load. Its managed collision "
                f"module was saved on {plural(old, 'rank')}, and loads only on a number that "
                f"divides that, which {world} does not. Keep to such a number, or leave that "
                "module and its table out of the state that you load."
            )


def _previous_of(previous: Shardings, key: TableKey, dim: int) -> TableSharding | None:
    """A table whose dim has changed counts as a new one."""
    old = previous.get(key)
    return old if old and (old.shape is None or old.shape[1] == dim) else None


def previous_variants(request: Request, catalog: Catalog) -> Callable[[Entry], list[Variant]]:
    """Returns what lists a table's options at the previous plan's widths and cache factors."""
    dims = {table.facts.key: table.facts.weight.shape[1] for table in catalog.model.tables}
    previous = in_model(request.previous or {}, catalog.model)
    kept = {
        k: old for k, old in previous.items() if k in dims and _previous_of(previous, k, dims[k])
    }
    factors = {key: [old.cache_factor] for key, old in kept.items() if old.cache_factor}

    def variants(entry: Entry) -> list[Variant]:
        facts, widths = entry.table.facts, []
        if (old := kept.get(facts.key)) and old.sharding_type in runtime.COLUMN_TYPES:
            least = min(facts.constraint.min_partition or 0, dims[facts.key])
            widths = [width for _, width in old.sizes[:1] if width >= least]
        return new_variants(catalog.model, entry, widths, factors, request.objective)

    return variants


def with_moves(problem: Problem, previous: Shardings) -> Problem:
    """Gives each table its previous placement, and the bytes that move if it leaves that."""
    tables = (_with_move(table, previous, len(problem.ranks)) for table in problem.tables)
    return replace(problem, tables=tuple(tables))


def _with_move(table: Table, previous: Shardings, world: int) -> Table:
    old = _previous_of(previous, (table.module, table.name), table.dim)
    if old is None:
        return table
    ranks = tuple(range(world)) if old.sharding_type == "data_parallel" else old.ranks
    same = [
        (option.cache_factor != old.cache_factor, index)
        for index, option in enumerate(table.options)
        if (option.sharding_type, option.kernel) == (old.sharding_type, old.kernel)
        and option.shard_count == len(ranks)
        and max(ranks) < world
        and old.stays_as(replace(old, sizes=tuple((r.rows, r.columns) for r in option.shards())))
    ]
    rows = min(table.rows, old.shape[0]) if old.shape else table.rows
    stay = Placement(min(same)[1], ranks) if same else None
    return replace(table, stay=stay, move_bytes=table.weight_bytes * rows // table.rows)


def loading_checkpoints(
    problem: Problem, previous: Shardings, model: Model, but: Collection[str] = ()
) -> Problem:
    """Keeps only the options that can load their table's checkpoint, `but` for the tables named.

    Dense and fused tables save different state, unless the replica has the kernel's optimizer.
    Row-wise state is kept for each column shard.
    """
    has_row_state = {table.facts.key for table in model.tables if table.optimizer.bytes_per_row}
    alike = {table.facts.key for table in model.tables if table.trains_alike_as_replica}

    def can_load(table: Table, option: Option) -> bool:
        key = table.module, table.name
        old = _previous_of(previous, key, table.dim)
        if old is None or option.kernel.startswith("quant") or table.full_name in but:
            return True
        if "dense" in (old.kernel, option.kernel) and key not in alike:
            return old.kernel == option.kernel
        width = old.sizes[0][1] if old.sizes else table.dim
        return key not in has_row_state or width == option.runs[0].columns

    words = f"{problem.search_space}, where optimizer checkpoints still load"
    return replace(with_options(problem, can_load), search_space=words)


def must_lose_checkpoints(
    problem: Problem, previous: Shardings, model: Model, stop: StoppingRule
) -> list[str]:
    """Names a few tables that, by giving up their checkpoints, allow a plan. There may be none.

    `problem` has all options, whether or not they load the checkpoints.
    """
    if probe(problem, stop) != "plan":
        return []
    previous = in_model(previous, model)
    pairs = zip(problem.tables, loading_checkpoints(problem, previous, model).tables, strict=True)
    limited = sorted((t for t, kept in pairs if kept is not t), key=lambda t: t.weight_bytes)

    def is_enough(names: list[str]) -> bool:
        return probe(loading_checkpoints(problem, previous, model, set(names)), stop) == "plan"

    return shrink([table.full_name for table in limited], is_enough, stop)[0]
