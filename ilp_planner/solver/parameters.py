"""The solver's tuning constants. They steer the search, and no bound or check depends on them.

Work is counted in units of about one second of one core. A share is a fraction of one.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class WorkRates:
    """The work that each kind of step counts as. These were fitted to the times of real runs."""

    array_call: float = 2.2e-6
    array_element: float = 1e-9
    least_step: float = 1e-3  # A round, a tactic or a linear program counts at least this much.
    option_set_up: float = 2e-5
    table_set_up: float = 4e-5
    rank_set_up: float = 2e-4
    compiled_load: float = 1.5e-9  # The C code reads or writes one load.
    annealing_try: float = 5.5e-8
    lp_solve: float = 5e-4  # An entry is a coefficient of a linear program.
    lp_new_entry: float = 2.5e-6
    lp_entry: float = 2.5e-7
    lp_iteration: float = 4e-6
    lp_iteration_entry: float = 2e-10
    model_term: float = 1e-5  # A constraint of CP-SAT's model, a variable, or one of its loads.
    # CP-SAT's deterministic time alone undercounts small models with many nodes.
    sat_second: float = 1.4
    sat_step: float = 1e-5  # A conflict or a branch.
    sat_second_in_all: float = 3.0  # A deterministic second, with its steps and LP iterations.
    plain_binary: float = 3e-5  # Building the textbook program, for each of its binaries.


@dataclass(frozen=True)
class SolverParameters:
    # The default work. Larger problems are easier to balance, so it grows slowly with the tables.
    base_work: float = 1.0
    work_per_root_table: float = 0.28
    work_per_rank: float = 0.012
    retry_growth: int = 64  # With no plan and no proof of none, any plan is worth a long wait.

    # How the work is divided among the goals.
    tie_break_share: float = 0.1  # Few plans tie, so there is little to gain.
    later_goals_share: float = 0.35  # The user named them, or gave a tolerance for them.
    least_overlap_gain: float = 0.05  # This is about a profile's error. Less is not believed.

    # The loop. Short rounds end easy problems early, and long ones let CP-SAT finish a proof.
    first_plan_share: float = 0.25
    round_growth: float = 1.6
    most_round_share: float = 0.25
    progress: float = 0.1  # A gap has narrowed once it is this share less than before.
    patient_gap: float = 100  # A gap of so many times the asked one is worked on to the end.

    # The deadline comes early enough for a greedy plan, the check and the caller's own work.
    kept_share: float = 0.03
    kept_seconds_per_item: float = 2e-5  # An item is an option or a shard.
    poor_gap: float = 0.1  # If the deadline leaves a wider gap, a greedy plan may be better.

    # Bounding.
    branching_tolerance: float = 0.05  # A violation below this share of the gap is not branched on.
    counted_pieces: int = 32  # Where more pieces fit on a rank, rounding their number gains little.
    most_columns: int = 10_000  # With more options, columns are generated as the duals ask.
    most_variables: int = 12_000  # With more places for pieces, CP-SAT stays at its root node.
    many_options: int = 300  # With more, CP-SAT's full presolve would take all of the work.

    # Improving. Shares of each capacity to fill, and of a rank that one piece may take:
    # options that fit in the cluster's totals often cannot be packed, and roomier ones can.
    fills: tuple[float, ...] = (1.0, 0.995, 0.985, 0.97, 0.95)
    piece_sizes: tuple[float, ...] = (1.0, 0.8, 0.6, 0.45, 0.3)
    turn_share: float = 0.04  # Of the default work. It is enough to cool one packing.
    patience: int = 4  # Local search ends after so many failures in a row.
    near: float = 1.04  # A plan or an option within this of the best may still lead to a better.
    within_reach: float = 1.1  # A descent can mend a packing that costs so many times its aim.
    annealed_gap: float = 0.005  # Annealing stirs up too much to gain less than this.
    knees: tuple[float, ...] = (0.05, 0.3, 2.0)  # `Penalty` explains them. No one suits all.
    weight_growth: float = 1.7  # A penalty's weight rises where no move helps,
    weight_fade: float = 0.85  # and falls back as the descent goes on.
    idle_moves: tuple[int, ...] = (20, 60, 200)  # A descent ends after so many without a gain.
    exchanges_rated: int = 6000  # One NumPy call rates so many about as fast as it rates one.


TUNING, RATES = SolverParameters(), WorkRates()
