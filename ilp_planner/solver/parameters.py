"""The solver's tuning constants. They steer the search, and no bound or check depends on them.

Work is counted in units of about one second of one core. A share is a fraction of one.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class WorkRates:
    """The work that each kind of step counts as. These were fitted to the times of real runs."""

    array_call: float = 2.2e-6
    array_element: float = 1e-9
    least_step: float = 1e-3  # A round, a tactic or a linear program counts at least this much.
    option_set_up: float = 2e-5
    table_set_up: float = 4e-5  # This counts again for each starting plan.
    annealing_table: float = 4e-5  # This is to set a table up, and to read its place back.
    annealing_load: float = 1.6e-9
    annealing_try: float = 5.5e-8
    branching_load: float = 1.3e-9
    lp_coefficient: float = 3e-6
    lp_iteration_option: float = 1e-9
    node: float = 5e-4  # An entry is a coefficient of the node's linear program.
    node_new_entry: float = 2e-6
    node_entry: float = 2.5e-7
    node_iteration: float = 5e-6
    node_iteration_entry: float = 2e-10
    model: float = 3e-3
    model_variable: float = 1e-5
    model_variable_load: float = 9e-6
    model_price: float = 6e-7
    model_constraint: float = 1.5e-5
    # CP-SAT's deterministic time alone undercounts small models with many nodes.
    sat_second: float = 1.4
    sat_conflict: float = 1.3e-5
    sat_branch: float = 8e-6
    sat_lp_iteration: float = 3.6e-6
    sat_second_in_all: float = 3.0  # A deterministic second, with the three counts above.


@dataclass(frozen=True)
class Patience:
    """Ends a search once its gap narrows too slowly to be worth the work.

    Attributes:
        least_gap: After the first round, a gap as narrow as this is not worked on.
        least_rate: The last `rounds` must narrow the gap by this, times their share of all work.
        wide_gap, wide_share: A gap as wide as this gets this share of all work in any case, and a
            narrower one gets less in proportion.
        long_share: A round that took this share of all work is judged by itself.
    """

    least_gap: float
    least_rate: float
    wide_gap: float
    wide_share: float
    rounds: int = 2
    long_share: float = math.inf

    def is_over(self, gaps: Sequence[tuple[float, float]], work: float) -> bool:
        """`gaps` has the work done and the gap, at the start and after each round."""
        now, gap = gaps[-1]
        if gap <= self.least_gap:
            return True
        if len(gaps) <= self.rounds or self._is_early(gap, now, work):
            return False
        is_long = now - gaps[-2][0] >= self.long_share * work
        before, wider = gaps[-2 if is_long else -1 - self.rounds]
        return (wider - gap) * work < self.least_rate * (now - before)

    def is_futile(self, gap: float, now: float, next_round: float, work: float) -> bool:
        """Whether the next round would be too slow, even if half of it closed the gap."""
        is_slow = gap * work < self.least_rate * next_round / 2
        return is_slow and not self._is_early(gap, now, work)

    def _is_early(self, gap: float, now: float, work: float) -> bool:
        return now < work * self.wide_share * min(1, gap / self.wide_gap)


@dataclass(frozen=True)
class SearchParameters:
    """How the work is divided among a problem's limits and goals."""

    work_per_second: float = 0.4  # This leaves room in the timeout for a slower or busier machine.
    free_work_per_second: float = 0.9  # This applies if the search need not be reproducible.
    least_share: float = 0.25  # A problem gets this share of all work, whatever came before it.
    later_goals_share: float = 0.15
    sum_later_goals_share: float = 0.05  # Few plans tie on a sum of terms.
    named_later_goals_share: float = 0.35  # The user named later goals, or gave a tolerance.
    tie_break_work: float = 0.4  # A mere tie-break must not keep an easy problem waiting.
    tie_break_work_per_item: float = 4e-3  # This is added for each table and each rank.
    no_moves_share: float = 0.25
    limit_share: float = 0.5
    easier_goal_share: float = 0.08
    easier_goal_gap: float = 0.02
    # With few tables and a narrow gap asked for, the last digits are worth a little more work.
    finish_tables: int = 64
    finish_gap: float = 0.005
    finish_work: float = 0.2
    least_hasty_gap: float = 0.001  # If a narrower gap is asked for, a stall ends no search.
    hasty_patience: Patience = Patience(0.01, 0.15, 0.2, 0.4)
    least_overlap_gain: float = 0.05  # For less, like shards stay in one collective.
    # Without a timeout, the work grows quickly with the first tables, and then slowly.
    untimed_work: float = 1.8
    untimed_work_per_early_table: float = 0.025
    early_tables: int = 180
    untimed_work_per_table: float = 1e-3
    untimed_work_per_rank: float = 0.02
    # Up to so many tables and ranks it is at most this, and only those beyond them add to it.
    usual_tables: int = 1000
    usual_ranks: int = 128
    most_usual_work: float = 8.0
    untimed_patience: Patience = Patience(0.001, 0.03, 0.015, 1.0)
    # The bounds of a sum are weaker.
    untimed_sum_patience: Patience = Patience(0.001, 0.03, 0.04, 1.0, long_share=0.15)
    retry_growths: tuple[int, ...] = (4, 16, 64)  # So many times all the work, for any plan at all.
    # The search ends early enough for its plan to be checked within the timeout.
    kept_share: float = 0.03
    kept_seconds_per_table: float = 1e-4
    kept_seconds_per_option: float = 1.5e-5  # This is for the step under way, and a greedy plan.
    poor_gap: float = 0.1  # A timed search that ends with a wider one tries a greedy plan too.
    most_uncut_options: int = 1000  # With so few, the deadline lets a first packing finish.


@dataclass(frozen=True)
class GreedyParameters:
    """How a plan is made without a search. A score is a share of the goal."""

    # Each has the share of a rank's memory that a shard may take, the share of all memory that may
    # be filled, and how much a rank's memory counts beside its time when ranks are compared.
    ladder: tuple[tuple[float, float, float], ...] = (
        (0.98, 0.95, 0.05),
        (0.5, 0.9, 1),
        (0.2, 0.7, 9),
        (0.5, 0.99, 999),
    )
    too_large_score: float = 1e6
    most_piece_share: float = 0.8  # A shard that takes more of a rank's time is marked down.
    shard_score: float = 0.01  # For one more shard in each table, which takes time to decode.
    first_price: float = 0.05
    price_growth: float = 1.3
    price_steps: int = 50


@dataclass(frozen=True)
class StageParameters:
    """How the search for one goal finds its first plan, and how long its rounds are."""

    first_fills: tuple[float, ...] = (0.99, 0.95, 0.85)  # Shares of each capacity, tried in turn.
    first_share: float = 0.25
    first_patience: int = 2
    least_first_work: float = 0.02
    least_first_work_per_table: float = 3e-4
    outlined_first_share: float = 0.03  # This applies if outlines follow a given start.
    limited_first_share: float = 0.6  # Under limits, a first plan is harder to find.
    limited_first_patience: int = 8
    retry_aim_growth: float = 1.3
    aim_growths: tuple[float, ...] = (1.05, 1.1, 1.3, 1.5, 2, 3, 10, float("inf"))
    most_bound_over_aim: float = 1.5
    relax_again_below: float = 0.97  # The best cost has fallen to this share of what it was.
    first_round_work: float = 0.08
    round_growth: float = 1.6
    most_round_share: float = 0.25
    # A model by hosts proves nothing until it is solved, and starts afresh in each round.
    host_round_growth: float = 2.5
    most_host_round_share: float = 0.5
    least_gain: float = 0.02  # A worker has stalled if a round closes less of the gap than this.
    most_patient_places: int = 8000  # A model is large if its options times the ranks are more,
    most_patient_pieces: float = 1.5  # or if the best plan has more pieces for each table.
    exhaustive_shares: tuple[float, float] = (0.5, 0.85)  # The second holds after a stall.
    models_per_round: float = 2.5  # A round is long enough to build a model this many times.

    def is_large(self, options: int, ranks: int) -> bool:
        return options * ranks > self.most_patient_places


@dataclass(frozen=True)
class ModelParameters:
    """What goes into a CP-SAT model, and how it is solved."""

    cut_sizes: int = 10  # Pieces are counted in multiples of at most so many sizes.
    cut_pieces_per_rank: int = 64  # A piece so small that this many fit on a rank gets no cut.
    cut_size_ratio: float = 1.002  # Sizes that are this close count as one.
    large_pieces_per_rank: int = 3  # A piece is large if this many do not fit on a rank.
    large_pieces_per_cost: int = 30  # Or, with fixed charges, if this many exceed the whole cost.
    most_host_counts: int = 1000  # Pieces get hosts if options times hosts is at most this.
    host_cut_sizes: int = 4  # This is `cut_sizes` for the cuts of one host.
    large_pieces_per_host_room: int = 20  # There, a piece is large if this many do not fit.
    symmetry_weight: int = 64  # Ranks are ordered by weights of up to this.
    many_options: int = 300  # With more, a full presolve would take all of the work.
    least_work: float = 0.01


@dataclass(frozen=True)
class TreeParameters:
    """How the tree over the loads' heights is searched."""

    share: float = 0.15  # This is of a goal's work, for the tree that proves its bound.
    # Above this, it gets that even if the first plan took all the work, and more on a large model.
    wide_gap: float = 0.1
    gap_per_tolerance: float = 20  # That tree mends no error below the gap over this.
    refined_gap: float = 0.01  # If a round stalls above this gap on a large model,
    least_tolerance: float = 1e-4  # it mends errors down to this.
    pieces_per_rank: int = 32  # A piece so small that this many fit under a height is not counted.
    sizes: int = 40  # Pieces are counted in multiples of at most so many sizes.
    option_weight: float = 0.3  # A split on one option is worth less than one on a height.
    cut_factors: tuple[float, ...] = (1.2, 1.6, 2.2, 3, 5, 9, 20, 60)
    most_cuts: int = 40
    most_kept_groups: int = 16  # So many groups of `together` and `same_host` get rows.
    most_held_options: int = 10_000  # With more, the LP solver is given options as it needs them,
    most_lacking: float = 1e-4  # until the others could save no more than this share of the cost.
    held_per_group: int = 6  # It then has about so many.
    large_share: float = 0.4  # CP-SAT proves nothing with so many, so the tree gets this share.
    most_cells: int = 5_000_000  # The open nodes hold at most so many variables in all.

    def are_many(self, options: int) -> bool:
        return options > self.most_held_options


@dataclass(frozen=True)
class ProverParameters:
    """How the bound is raised."""

    most_variables: int = 12_000  # With more places for pieces, CP-SAT stays at its root node.
    fixed_shards_per_variable: int = 4  # A fixed layout adds no variables, but still adds terms.
    spare_share: float = 1 / 8  # One step may use this share of the variables that are left.
    large_share: float = 0.5  # Options are placed next if at least this share of the largest.
    fine_below_gap: float = 1e-4
    gap_share: float = 0.25  # CP-SAT closes the model's gap to this share of the asked one.
    least_work_share: float = 0.3  # No model is begun with less of the round left.
    building_share: float = 0.5  # Nor is one that would take more than this just to build.
    least_reach: float = 0.1
    seeds_per_run: int = 1000


@dataclass(frozen=True)
class ImproverParameters:
    """How the improver shares its work among its tactics, and how it varies them."""

    turn_work: float = 0.1
    turn_work_per_rank: float = 1.2e-3
    turn_work_per_table: float = 3e-4
    option_slack: float = 1.02  # Local search may pass through options that cost this much more.
    notable_gain: float = 0.02  # A tactic pays off if it closes this share of the gap.
    paid_off_discount: float = 0.1  # Only this share of its work then counts against it.
    turns_per_promise: float = 15  # A solution gets extra turns for each share that it may gain.
    most_extra_turns: float = 2.0
    solution_patience: int = 5
    best_patience: int = 6
    runners_up: int = 4
    runner_up_within: float = 1.03
    runner_up_chance: float = 0.5
    runner_up_handicap: float = 0.004  # Each turn that it has had counts as this much more cost.
    # When options are chosen again, part of each capacity is kept free. That follows the gap.
    margin_scales: tuple[float, ...] = (0, 0.1, 0.3, 1)
    gap_per_margin: float = 3
    least_margin: float = 0.004
    most_margin: float = 0.06
    # Each size is the share of a rank that one piece takes.
    most_sizes: tuple[float, ...] = (1.0, 1.0, 0.8, 0.6, 0.45, 0.3, 0.2)
    placed_sizes: tuple[float, ...] = (0.1, 0.3, 1.0)
    spare_options: int = 400  # The model has this many options beyond one for each table group.
    model_gap: float = 2e-3
    topic_steps: tuple[int, ...] = (-2, -1, 0, 0, 1, 2)
    drop_charge_chance: float = 0.4
    host_turns: float = 1.5  # A model by hosts gets the work of so many turns,
    host_reaches: tuple[float, ...] = (0.02, 0.1, 0.3)  # and must close such a share of the gap.


@dataclass(frozen=True)
class OutlinerParameters:
    """How outlines are chosen, and how many are packed."""

    # Each size is the share of a rank's memory that a piece may take, and each fill that of all.
    ladder: tuple[tuple[float, float], ...] = (
        (1, 0.99),
        (0.8, 0.97),
        (0.6, 0.97),
        (0.45, 0.97),
        (0.3, 0.97),
    )
    most_sizes: tuple[float, ...] = (1.0, 1.0, 0.8, 0.6, 0.45, 0.3)
    fills: tuple[float, ...] = (1.0, 0.995, 0.985, 0.97, 0.95)
    # Each is the most time that a piece may take, as a multiple of the best plan's slowest.
    most_times: tuple[float, ...] = (9, 9, 0.99, 0.7, 0.45)
    whole_hosts_chance: float = 0.15
    one_collective_chance: float = 0.65
    added_per_turn: int = 2
    tree_work: float = 0.04  # Each outline has a tree of its own.
    tree_work_per_option: float = 1.2e-4
    tolerance: float = 0.01
    least_gain: float = 1e-5
    first_share: float = 0.3
    first_turns: int = 3
    patience: int = 3
    trial_share: float = 0.4  # An outline gets this share of a turn,
    near_within: float = 1.04  # and the rest if it then costs less than this times the best.
    # Each packing that ends above so many times its outline's cost makes later turns longer.
    packed_within: float = 1.03
    effort_growth: float = 1.5
    most_effort: float = 8


@dataclass(frozen=True)
class LocalSearchParameters:
    """How local search sets its aims, weighs an excess, and picks its moves."""

    hosts_first_chance: float = 0.5
    most_uncut_tables: int = 64  # So many are packed even after the deadline.
    # Where the annealer can move every table, it has this chance of following a descent.
    descent_chance: float = 0.25
    close_within: float = 1.1  # It always does if the packing costs under this times its aim.
    descent_share: float = 0.5
    least_annealed_gap: float = 0.005
    annealing_work: float = 0.01  # This and the next are for each unit of patience.
    annealing_work_per_table: float = 3e-4
    # A step is the share of the way from the best cost to the bound at which the next aim lies.
    first_step: float = 0.5
    step_shrinkage: float = 0.35
    least_step: float = 0.004
    restart_step: float = 0.7
    least_aim_gain: float = 1e-6
    notable_gain: float = 1e-4
    eased_aim_share: float = 0.2
    failed_aim_growth: float = 0.005
    first_knee: float = 0.02  # The knee is explained in `Penalty`.
    knees: tuple[float, ...] = (0.05, 0.3, 2.0)
    limit_weights: tuple[int, ...] = (1, 4, 16)
    limit_weight_growth: int = 4  # Until there is a plan, each failure multiplies the weight.
    most_limit_weight: int = 256
    weight_growth: float = 1.7
    weight_fade: float = 0.85
    steps_per_fade: int = 16
    ceiling_steps: int = 12
    idle_steps: tuple[int, ...] = (20, 60, 200)
    first_idle_steps: int = 40
    idle_steps_per_rank: int = 2
    progress_below: float = 0.995
    change_option_chance: float = 0.9
    own_table_chance: float = 0.7
    whole_group_chance: float = 0.5
    other_option_chance: float = 0.7
    options_tried: int = 3
    emptiness_weight: float = 1e-7  # This breaks ties towards the emptier rank.
    regret_weight: float = 1e-3
    exchanges_rated: int = 6000
    exchanges_tried: int = 4
    least_offers: int = 3
    most_offers: int = 24
    stride_jitter: int = 7
    blame_offer_chance: float = 0.5


@dataclass(frozen=True)
class SolverParameters:
    search: SearchParameters = SearchParameters()
    stage: StageParameters = StageParameters()
    model: ModelParameters = ModelParameters()
    tree: TreeParameters = TreeParameters()
    prover: ProverParameters = ProverParameters()
    improver: ImproverParameters = ImproverParameters()
    outliner: OutlinerParameters = OutlinerParameters()
    local_search: LocalSearchParameters = LocalSearchParameters()
    greedy: GreedyParameters = GreedyParameters()


DEFAULT_PARAMETERS = SolverParameters()
DEFAULT_RATES = WorkRates()
