"""The planner's settings in the form that a command line gives them. Each field is a flag."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

from ilp_planner.costs.devices import DEVICES
from ilp_planner.files.profiles import PRESETS
from ilp_planner.problem.goals import GOALS


@dataclass(frozen=True)
class Flag:
    """How a field shows on the command line. Without `names`, it is named after the field."""

    panel: str
    help: str
    names: tuple[str, ...] = ()


def _panel(title: str) -> Callable[..., Flag]:
    return lambda words, *names: Flag(title, words, names)


_cluster, _tables, _rule, _search, _goal = map(
    _panel, ("Cluster", "Tables and batches", "Placement rules", "Search", "Goals and budget")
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
    device: Annotated[
        _Text, _cluster(f"One of {', '.join(DEVICES)}. Flags override its figures.")
    ] = None
    batch_size: Annotated[int | None, _tables("Samples per rank. Default: 512.")] = None
    optimizer: Annotated[
        _Text,
        _tables(
            "Declares it for tables that name none: sgd, adagrad, rowwise_adagrad, frozen, ... "
            "Without it, SGD is priced and nothing is declared."
        ),
    ] = None
    dense_optimizer: Annotated[
        _Text,
        _tables(
            "Trains a model's dense part (default: sgd) and replicated tables (default: adam)."
        ),
    ] = None
    ranks_per_host: Annotated[
        int | None, _cluster("Devices in a host. Default: min(8, ranks).")
    ] = None
    reserve: Annotated[_Text, _cluster("Share of HBM kept from the tables. Default: 15%.")] = None
    ddr: Annotated[_Text, _cluster("Host memory per rank. Default: 128GiB.")] = None
    ssd: Annotated[_Text, _cluster("SSD per rank. Default: 2TiB.")] = None
    hbm_bandwidth: Annotated[_Text, _cluster("Of a device's memory, as 2039GB/s.")] = None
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
    max_tables_per_rank: Annotated[
        int | None, _rule("The most tables with a shard on one rank, replicas included.")
    ] = None
    distinct_column_ranks: Annotated[
        bool, _rule("No two column shards of a table on one rank.", "--distinct-column-ranks")
    ] = False
    pool_ddr: Annotated[bool, _rule("A host's ranks share their DDR.", "--pool-ddr")] = False
    cache_sizes: Annotated[bool, _search("Choose cache load factors too.", "--cache-sizes")] = False
    column_widths: Annotated[
        bool, _search("Offer every legal column width.", "--column-widths")
    ] = False
    previous: Annotated[
        _Text,
        _search("A plan file, a log or a checkpoint to plan again from, whose state must load."),
    ] = None
    keep_checkpoints: Annotated[
        bool, _search("With --previous, keep optimizer checkpoints loadable.")
    ] = True
    profile: Annotated[
        _Text, _cluster(f"{PROFILE_HELP} auto is the preset of --device, and none is no profile.")
    ] = None
    distinct_share: Annotated[
        _Texts,
        _tables("A batch's distinct ids: 30% for tables that give none, or TABLE=30%."),
    ] = None
    index_dedup: Annotated[
        bool, _tables("Sequence tables are sharded with use_index_dedup.", "--index-dedup")
    ] = False
    dtype: Annotated[
        _Text, _tables("For all tables: fp32, fp16 or bf16; to serve, int8 or int4.")
    ] = None
    reserve_rank: Annotated[
        _Texts, _cluster("0=4GiB or 0,8-9=4GiB: keep this much more from the tables on some ranks.")
    ] = None
    keep_training: Annotated[
        bool | None, _search("Keep each declared optimizer's training as it is. Default: on.")
    ] = None
    keep_settings: Annotated[
        bool,
        _search(
            "With --previous, keep its cluster, batch, optimizers, traffic, reserve, goals and "
            "rules where no flag replaces them. A calibrated profile must be given again."
        ),
    ] = True
    pooling: Annotated[
        _Texts, _tables("Mean ids in a sample's feature: 20 for all tables, or TABLE=20.")
    ] = None
    mean_pooling: Annotated[
        bool, _tables("Pooled tables take the mean, and not the sum.", "--mean-pooling")
    ] = False
    keep_constraints: Annotated[
        bool, _search("Keep each table to the sharding types and kernels that its input names.")
    ] = True
    runs_as: Annotated[
        _Texts,
        _tables("What a checkpoint hides: TABLE=column_wise, TABLE=fused_uvm, or one for all."),
    ] = None
    inference: Annotated[
        bool, _tables("Serve the tables from one process, and train nothing.", "--inference")
    ] = False
    live_rows: Annotated[
        _Texts, _tables("Rows that virtual tables will hold: 500M for each, or TABLE=500M.")
    ] = None
    output_dtype: Annotated[_Text, _tables("Of the lookups: fp32 (default), fp16 or bf16.")] = None
    collectives_dtype: Annotated[
        _Text, _tables("Of quantized collectives: fp32 (default), fp16 or bf16.")
    ] = None


@dataclass(frozen=True)
class Goals:
    """What to minimise, and for how long. A field that is None keeps its default."""

    objective: Annotated[
        _Text,
        _goal(
            f"One of {', '.join(GOALS)}. Default: step_time with a profile, or else "
            "critical_path with prefetching."
        ),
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
    seed: Annotated[int, _goal("Another seed may find another plan. Default: 0.")] = 0
    reproducible: Annotated[
        bool, _goal("Give the same plan on any machine. Off lets CP-SAT use every core.")
    ] = True
    work: Annotated[
        float | None, _goal("How long to search, in about seconds of one core. Default: by size.")
    ] = None
    method: Annotated[
        str, _goal("search, our own, or cp_sat, the textbook program with CP-SAT alone.")
    ] = "search"


DEFAULT_GOALS = Goals()
