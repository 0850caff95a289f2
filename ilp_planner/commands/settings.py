"""The planner's settings in the form that a command line gives them. Each field is a flag."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from ilp_planner.costs.devices import DEVICES
from ilp_planner.files.numbers import parse_number, parse_share, parse_size
from ilp_planner.files.profiles import PRESETS
from ilp_planner.problem.data import MAX_RANKS
from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.problem.goals import GOALS, goal_named
from ilp_planner.problem.rules.base import GroupRule, RanksRule, Rule
from ilp_planner.problem.rules.placement import RULES, PlacementRules
from ilp_planner.problem.settings import Objective, SolverOptions
from ilp_planner.problem.traffic import TableTraffic


@dataclass(frozen=True)
class Flag:
    """How a field shows on the command line. Without `names`, it is named after the field."""

    panel: str
    help: str
    names: tuple[str, ...] = ()


def _panel(title: str) -> Callable[..., Flag]:
    return lambda words, *names: Flag(title, words, names)


_cluster, _rule, _search, _goal = map(
    _panel, ("Cluster", "Placement rules", "Search", "Goals and budget")
)
PROFILE_HELP = f"Price real steps: a file from `calibrate`, or one of {', '.join(PRESETS)}."
_Text = str | None
_Texts = list[str] | None


@dataclass(frozen=True)
class Setup:
    """The cluster, the rules and the search space. Sizes are text, such as `40GiB`."""

    ranks: Annotated[int | None, _cluster("Number of devices.")] = None
    hbm: Annotated[
        _Text, _cluster("Each device's memory, as 40GiB or 40GB; or one per rank, joined by +.")
    ] = None
    device: Annotated[_Text, _cluster(f"One of {', '.join(DEVICES)}. Flags override a preset.")] = (
        None
    )
    batch_size: Annotated[int | None, _cluster("Samples per rank. Default: 512.")] = None
    optimizer: Annotated[
        _Text,
        _cluster("For tables that name none: sgd (default), adagrad, rowwise_adagrad, adam, ..."),
    ] = None
    dense_optimizer: Annotated[
        _Text,
        _cluster(
            "Trains a model's dense part (default: sgd) and replicated tables (default: adam)."
        ),
    ] = None
    ranks_per_host: Annotated[int | None, _cluster("Default: min(8, ranks).")] = None
    reserve: Annotated[_Text, _cluster("Share of HBM kept from the tables. Default: 15%.")] = None
    ddr: Annotated[_Text, _cluster("Host memory per rank. Default: 128GiB.")] = None
    ssd: Annotated[_Text, _cluster("SSD per rank. Default: 2TiB.")] = None
    hbm_bandwidth: Annotated[_Text, _cluster("As 2039GB/s.")] = None
    ddr_bandwidth: Annotated[_Text, _cluster("Of host memory.")] = None
    hbm_to_ddr_bandwidth: Annotated[_Text, _cluster("Between a device and its host.")] = None
    intra_host_bandwidth: Annotated[_Text, _cluster("Between the devices of a host.")] = None
    inter_host_bandwidth: Annotated[_Text, _cluster("Between hosts, per device, as 200Gb/s.")] = (
        None
    )
    ascend_range: Annotated[
        bool, _cluster("On NPUs, keep to Rec SDK Torch's documented range.")
    ] = True
    pin: Annotated[_Texts, _rule("TABLE=0,2-3: only on these ranks. Repeat the flag for more.")] = (
        None
    )
    avoid: Annotated[_Texts, _rule("TABLE=0,2-3: not on these ranks.")] = None
    together: Annotated[_Texts, _rule("A,B: on one rank.")] = None
    same_host: Annotated[_Texts, _rule("A,B: on one host.")] = None
    apart: Annotated[_Texts, _rule("A,B: on no common rank.")] = None
    max_tables_per_rank: Annotated[int | None, _rule("Replicated tables count too.")] = None
    distinct_column_ranks: Annotated[
        bool, _rule("No two column shards of a table on one rank.", "--distinct-column-ranks")
    ] = False
    pool_ddr: Annotated[bool, _rule("A host's ranks share their DDR.", "--pool-ddr")] = False
    cache_sizes: Annotated[bool, _search("Choose cache load factors too.", "--cache-sizes")] = False
    column_widths: Annotated[
        bool, _search("Offer every legal column width.", "--column-widths")
    ] = False
    previous: Annotated[
        _Text, _search("A plan file to plan again from, and to count moved_bytes from.")
    ] = None
    keep_checkpoints: Annotated[
        bool, _search("With --previous, keep optimizer checkpoints loadable.")
    ] = True
    profile: Annotated[_Text, _cluster(f"{PROFILE_HELP} auto is the preset of --device.")] = None
    distinct_share: Annotated[
        _Texts,
        _cluster("A batch's distinct ids: 30% for all tables, or TABLE=30%."),
    ] = None
    index_dedup: Annotated[
        bool, _cluster("Sequence tables are sharded with use_index_dedup.", "--index-dedup")
    ] = False
    dtype: Annotated[_Text, _cluster("For all tables: fp32, fp16 or bf16.")] = None
    reserve_rank: Annotated[
        _Texts, _cluster("0=4GiB or 0,8-9=4GiB: keep this much more from the tables on some ranks.")
    ] = None
    keep_training: Annotated[
        bool | None, _search("Keep each declared optimizer's training as it is. Default: on.")
    ] = None
    keep_settings: Annotated[
        bool, _search("With --previous, keep its settings where no flag replaces them.")
    ] = True

    def rank_reserves(self) -> dict[int, int]:
        """Parses `reserve_rank` into the bytes of each rank that it names. Repeats add up."""
        found: Counter[int] = Counter()
        for text in self.reserve_rank or ():
            listed, _, size = text.partition("=")
            if not (size and (ranks := _ranks(listed))):
                raise InvalidInputError(
                    f"--reserve-rank {text!r} is not like 0=4GiB or 0,8-9=4GiB."
                )
            found.update(dict.fromkeys(ranks, parse_size(size, "--reserve-rank")))
        return dict(found)

    def traffic(
        self, names: Iterable[str], listed: Mapping[str, TableTraffic]
    ) -> dict[str, TableTraffic]:
        """Returns the `listed` traffic of a model with these tables, under `distinct_share`.

        A share for one table takes the place of its own, and a share for all only fills gaps.
        """
        given = (text.rpartition("=") for text in self.distinct_share or ())
        shares = agreeing(
            "--distinct-share",
            (
                (n.strip(), parse_share(share, "--distinct-share", whole=True))
                for n, _, share in given
            ),
        )
        others, found = shares.pop("", None), dict(listed)
        for name in names:
            if others is not None and found.get(name, TableTraffic()).distinct_share is None:
                shares.setdefault(name, others)
        for name, value in shares.items():
            own = listed.get(name) or listed.get(name.rpartition(".")[2]) or TableTraffic()
            found[name] = dataclasses.replace(
                own, distinct_share=value, batch_size=None, distinct_shares=()
            )
        return found

    def rules(self) -> PlacementRules:
        """Parses the flags that are placement rules."""
        given = {kind.name: _rule_value(kind, getattr(self, kind.name)) for kind in RULES}
        return PlacementRules(**given, pool_ddr=self.pool_ddr)


@dataclass(frozen=True)
class Goals:
    """What to minimise, and for how long. A field that is None keeps its default."""

    objective: Annotated[
        _Text,
        _goal(f"One of {', '.join(GOALS)}. Default: critical_path, or step_time with a profile."),
    ] = None
    then: Annotated[
        _Texts, _goal("Later goals, in order, or none. Default: the other time estimate.")
    ] = None
    tolerance: Annotated[_Text, _goal("What a later goal may give up of earlier ones, as 5%.")] = (
        None
    )
    limit: Annotated[_Texts, _goal("GOAL=MOST, as peak_hbm=30GiB or critical_path=8ms.")] = None
    input_dist: Annotated[bool | None, _goal("Count the time to distribute ids.")] = None
    shard_overhead_ms: Annotated[float | None, _goal("Count a fixed time for each shard.")] = None
    timeout: Annotated[float | None, _goal("A deadline, in seconds. Default: none.")] = None
    gap: Annotated[str, _goal("Stop at this proved gap. Default: 0.1%.")] = "0.1%"
    seed: Annotated[int, _goal("Default: 0.")] = 0
    reproducible: Annotated[bool, _goal("Turn off to use every core.")] = True
    work: Annotated[
        float | None, _goal("The most to search, in about seconds of one core. Default: by size.")
    ] = None

    def applied_to(self, base: Objective) -> Objective:
        """Returns the objective, with the fields that were given in place of its own."""
        changes = {
            "minimize": self.objective and _goal_name(self.objective),
            "then": self.later_goals(),
            "tolerance": self.tolerance and parse_share(self.tolerance, "--tolerance"),
            "limits": _tightest(map(_limit, self.limit)) if self.limit else None,
            "input_dist": self.input_dist,
            "shard_overhead_ms": self.shard_overhead_ms,
        }
        given: dict[str, Any] = {
            name: value for name, value in changes.items() if value is not None
        }
        return dataclasses.replace(base, **given)

    def later_goals(self) -> list[str] | None:
        if not self.then:
            return None
        return [_goal_name(goal) for goal in _items(self.then) if goal != "none"]

    def solver(self) -> SolverOptions:
        """Parses the flags that are the solver's settings."""
        return SolverOptions(
            parse_share(self.gap, "--gap"), self.seed, self.reproducible, self.work
        )


def agreeing(flag: str, pairs: Iterable[tuple[str, float]]) -> dict[str, float]:
    """Returns a repeated flag's value under each name, and refuses two values for one."""
    found: dict[str, float] = {}
    for name, value in pairs:
        if found.setdefault(name, value) != value:
            raise InvalidInputError(
                f"{flag} is given as both {found[name]:g} and {value:g}"
                f"{f' for {name}' if name else ''}. Give one of them."
            )
    return found


def _tightest(limits: Iterable[tuple[str, float]]) -> dict[str, float]:
    found: dict[str, float] = {}
    for goal, most in limits:
        found[goal] = min(most, found.get(goal, most))
    return found


def _goal_name(text: str) -> str:
    return text.strip().lower().replace("-", "_")


def _items(texts: Iterable[str]) -> list[str]:
    return [item.strip() for text in texts for item in text.split(",") if item.strip()]


def _limit(text: str) -> tuple[str, float]:
    name, _, most = text.partition("=")
    goal = Objective(_goal_name(name)).minimize
    if not goal_named(goal).is_time:
        return goal, parse_size(most, f"--limit {goal}")
    try:
        return goal, float(parse_number(most.strip().removesuffix("ms")))
    except ValueError as error:
        raise InvalidInputError(f"--limit {text!r}: {most!r} {error}. Write {goal}=8ms.") from None


def _rule_value(kind: type[Rule], given: Any) -> Any:
    if issubclass(kind, RanksRule):
        return _ranks_by_table(f"--{kind.name.replace('_', '-')}", given or ())
    return [_items([group]) for group in given or ()] if issubclass(kind, GroupRule) else given


def _ranks(text: str) -> list[int]:
    """Reads ranks such as `0,2-3`. There are none if the text is anything else."""
    spans = [[end.strip() for end in item.split("-")] for item in _items([text])]
    if not all(end.isdecimal() and int(end) < MAX_RANKS for span in spans for end in span):
        return []
    return [rank for span in spans for rank in range(int(span[0]), int(span[-1]) + 1)]


def _ranks_by_table(flag: str, texts: Iterable[str]) -> dict[str, list[int]]:
    found: dict[str, list[int]] = {}
    for text in texts:
        name, _, listed = text.rpartition("=")
        if not (name and (ranks := _ranks(listed))):
            raise InvalidInputError(f"{flag} {text!r} is not like user=0 or user=0,2-3.")
        found.setdefault(name.strip(), []).extend(ranks)
    return found


DEFAULT_GOALS = Goals()
