"""Finds the fewest ranks, the least HBM or the largest batch that fits, and what each costs."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from ilp_planner.analysis.conflict import least_weight_bytes
from ilp_planner.analysis.parameters import TUNING
from ilp_planner.analysis.probing import least
from ilp_planner.analysis.sizes import Size, SizeRating
from ilp_planner.analysis.what_if import Notify, any_plan, probe, what_if
from ilp_planner.describe.answer import is_served
from ilp_planner.problem.data import (
    USUAL_RANKS_PER_HOST,
    Capacity,
    Plan,
    Problem,
    device_tier,
    offloads,
    offloads_by_choice,
)
from ilp_planner.problem.goals import PEAK_HBM, goal_named
from ilp_planner.problem.priced_for import batch_size_of
from ilp_planner.problem.rating import Outcome, Rating
from ilp_planner.problem.result import cost_and_bound, relative_gap
from ilp_planner.problem.settings import SolverOptions
from ilp_planner.problem.variations import (
    AMPLE_BYTES,
    fixed_reserve_bytes,
    on_devices,
    with_more,
    with_objective,
    with_options,
)
from ilp_planner.solver.stopping import StoppingRule
from ilp_planner.wording import GIB, format_bytes, plural

HBM_STEP_BYTES = GIB / 10
BATCH_STEPS_PER_DOUBLING = 16
_HBM_FACTORS = 1, 1.25, 1.5, 2
"""Costs are shown at these multiples of the least HBM."""
_LOOK_AHEAD = 8
"""Sizes that are so many times an undecided one are slow to price, so they wait for its answer."""


@dataclass(frozen=True)
class Candidate:
    """A priced cluster, with room reserved for a dense model that takes this long."""

    problem: Problem
    dense_ms: float = 0.0
    recomputed: tuple[str, ...] = ()


Build = Callable[[int], Sequence[Candidate]]
"""Prices one size. The last candidate leaves the tables the most room. With none, nothing fits."""


@dataclass(frozen=True)
class Sizer:
    """Searches with offloading allowed, or without it. What fits without it is `resident`."""

    offloading: bool
    stop: StoppingRule
    notify: Notify
    resident: Size | None = None

    def _allowed(self, problem: Problem) -> Problem:
        return (
            problem
            if self.offloading
            else with_options(problem, lambda _, o: not offloads_by_choice(o))
        )

    def _look(
        self, name: str, candidates: Sequence[Candidate], stop: StoppingRule
    ) -> tuple[Outcome, list[Plan]]:
        self.notify(name)
        if not candidates:
            return "no_plan", []
        trial = any_plan(self._allowed(candidates[-1].problem), stop)
        return trial.rating.outcome, [trial.result.placements] if trial.result else []

    def _costs(
        self, builds: Mapping[str, Callable[[], Sequence[Candidate]]], starts: Sequence[Plan]
    ) -> tuple[SizeRating, ...]:
        """Rates each in turn, with an equal share of what is left. The first is always rated."""
        costs: list[SizeRating] = []
        for number, (name, build) in enumerate(builds.items()):
            if costs and self.stop.is_met():
                break
            self.notify(name)
            candidates, ratings = build(), []
            for done, one in enumerate(candidates):
                left = (len(builds) - number) * len(candidates) - done
                least_work = TUNING.first_look_work
                deadline = self.stop.deadline.part(1 / left, least_seconds=least_work)
                share = self.stop.step(max(self.stop.work_left / left, least_work), deadline)
                rating = what_if(self._allowed(one.problem), share, name, starts).rating
                ratings.append(_with_throughput(rating, one))
            costs.append(
                max(
                    reversed(ratings),
                    key=lambda rating: (rating.valid, rating.samples_per_second or 0),
                    default=SizeRating(name, "no_plan"),
                )
            )
        others = {cost.name: cost for cost in self.resident.costs} if self.resident else {}
        return tuple(_no_worse(cost, others.get(cost.name)) for cost in costs)

    def _fewest_for_weights(self, problem: Problem) -> float:
        """Returns a number of ranks, like this problem's largest, that the weights alone need."""

        def room(rank: Capacity) -> float:
            hbm = (1 - problem.reserved_share) * (rank.hbm_bytes + rank.reserved_hbm_bytes)
            off_device = rank.ddr_bytes + rank.reserved_ddr_bytes
            return hbm + off_device * (self.offloading or device_tier(problem.device) != "hbm")

        return least_weight_bytes(problem) / max(1, *map(room, problem.ranks))

    def fewest_ranks(self, build: Build, counts: Sequence[int], sample: Problem) -> Size:
        """`counts` are the cluster sizes to consider, in rising order. `sample` is of any size.

        Buffers and times can grow with the ranks, so a size that fails rules out no smaller one.
        Sizes are tried from below with little work each, and the undecided ones again with more.
        """
        fewest = self._fewest_for_weights(sample)
        counts, known = [count for count in counts if count >= fewest], self.resident
        searching = self.stop.share_with_time()
        found, plans = known.least if known else None, list[Plan]()
        undecided = [count for count in counts if not found or count < found]
        work = TUNING.first_look_work * (TUNING.look_growth if sample.objective.limits else 1)
        while undecided and not searching.is_met():
            spaced, too_far = _spaced(undecided), math.inf
            for part in (spaced, [n for n in undecided if n not in spaced]):
                # Below a size that fits, the next one down is the likeliest to fit too.
                for ranks in reversed(part) if found and part is not spaced else part:
                    if ranks not in undecided or ranks > too_far or searching.is_met():
                        continue
                    searching.count(searching.rates.rank_set_up * ranks)
                    name = plural(ranks, "rank")
                    outcome, some = self._look(name, build(ranks), searching.at_most(work))
                    if outcome == "plan":
                        found, plans, undecided = ranks, some, [n for n in undecided if n < ranks]
                    elif outcome == "no_plan":
                        undecided.remove(ranks)
                    else:
                        too_far = min(too_far, _LOOK_AHEAD * ranks)
            work *= TUNING.look_growth
        if found is None:
            return Size(self.offloading, None, not undecided, ())
        larger = [n for n in counts if n > found]
        usual = (n for n in larger if n in (2 * found, USUAL_RANKS_PER_HOST))
        shown = {plural(n, "rank"): partial(build, n) for n in sorted({found, *larger[:1], *usual})}
        return Size(self.offloading, found, not undecided, self._costs(shown, plans))

    def rated(self, build: Build, ranks: int) -> SizeRating:
        (cost,) = self._costs({plural(ranks, "rank"): partial(build, ranks)}, ())
        return cost

    def on_ranks(self, build: Build, ranks: int) -> Size:
        if (cost := self.rated(build, ranks)).outcome != "plan":
            return Size(self.offloading, None, cost.outcome == "no_plan", ())
        return Size(self.offloading, ranks, False, (cost,))

    def largest_batch(self, build: Build, limit: int) -> Size:
        """A batch is taken to fit whenever a larger one does."""
        batches, searching = (
            _batch_sizes(limit),
            self.stop.share_with_time(),
        )
        low, high, proved, plans = -1, len(batches), True, list[Plan]()
        while high - low > 1 and not searching.is_met():
            middle, steps_left = (low + high) // 2, (high - low).bit_length()
            batch, step = batches[middle], searching.share_with_time(min(1, 2 / steps_left))
            outcome, some = self._look(f"batch {batch:,}", build(batch), step)
            if outcome == "plan":
                low, plans = middle, some
            else:
                high, proved = middle, outcome == "no_plan"
        proved &= high - low == 1 and high < len(batches)
        if low < 0:
            return Size(self.offloading, None, proved, ())
        most = batches[low]
        power = 1 << (most - 1).bit_length() >> 1
        shown = {f"batch {n:,}": partial(build, n) for n in (most, power, power // 2) if n}
        return Size(self.offloading, None, proved, self._costs(shown, plans), most)

    def least_hbm(self, candidates: Sequence[Candidate]) -> Size:
        """Counts in steps of 0.1 GiB of a device's whole memory, so the reservation is included."""
        self.notify("the least HBM")
        problem = self._allowed(candidates[-1].problem)
        ample = with_objective(
            with_more(problem, "hbm", AMPLE_BYTES), minimize=PEAK_HBM.name, then=()
        )
        step = self.stop.share_with_time()
        trial = what_if(ample, step, options=SolverOptions())
        if (result := trial.result) is None:
            return Size(self.offloading, None, trial.rating.outcome == "no_plan", ())
        fixed = [fixed_reserve_bytes(problem, r) + r.batch_hbm_bytes for r in problem.ranks]
        bound = cost_and_bound(result)[1]
        loads = zip(result.rank_loads, fixed, strict=True)
        steps = _steps_for(problem, max(load.hbm_bytes + size for load, size in loads))
        least_steps = _steps_for(problem, max(bound + min(fixed), max(fixed)))
        if min(fixed) < max(fixed):  # The emptiest plan may then not be the one that needs least.
            steps, least_steps = self._between(problem, least_steps, steps)

        def resized(size: int) -> list[Candidate]:
            return [replace(one, problem=on_devices(one.problem, hbm=size)) for one in candidates]

        totals = [_bytes_of(round(steps * factor)) for factor in _HBM_FACTORS]
        costs = self._costs(
            {format_bytes(n): partial(resized, n) for n in totals}, [result.placements]
        )
        return Size(self.offloading, totals[0], least_steps == steps, costs)

    def _between(self, problem: Problem, low: int, high: int) -> tuple[int, int]:
        """Returns the fewest steps of HBM that are found to fit, and the fewest that may."""
        stop, may_fit = self.stop.share_with_time(), low

        def outcome_of(number: int) -> Outcome:
            nonlocal may_fit
            outcome = probe(on_devices(problem, hbm=_bytes_of(low + number - 1)), stop)
            may_fit = max(may_fit, low + number) if outcome == "no_plan" else may_fit
            return outcome

        found = least(outcome_of, high - low)
        return high if found is None else low + found - 1, may_fit


def without_and_with_offloading(
    size: Callable[[Sizer], Size], stop: StoppingRule, notify: Notify
) -> tuple[Size, Size]:
    resident = size(Sizer(False, stop.share_with_time(), notify))
    return resident, size(Sizer(True, stop, notify, resident))


def _no_worse(own: SizeRating, resident: SizeRating | None) -> SizeRating:
    """A plan without offloading is valid with it too, though its bound is not."""
    if resident and resident.valid and is_served(resident):  # It offloads only where it must.
        return resident
    if not (resident and resident.cost) or (own.cost or math.inf) <= resident.cost:
        return own
    if (own.samples_per_second or 0) > (resident.samples_per_second or 0):
        return own
    bound = own.bound if own.bound and own.recomputed == resident.recomputed else 0.0
    return replace(resident, bound=bound, gap=relative_gap(resident.cost, bound))


def _spaced(counts: Sequence[int]) -> list[int]:
    """Returns some of the counts, each a good step above the last."""
    spaced = [counts[0]]
    for count in counts:
        spaced += [count] * (count >= spaced[-1] * TUNING.look_spacing)
    return spaced


def _batch_sizes(limit: int) -> list[int]:
    steps = BATCH_STEPS_PER_DOUBLING
    sizes = {size << shift for size in range(1, 2 * steps) for shift in range(limit.bit_length())}
    return sorted(size for size in sizes if size <= limit)


def _bytes_of(steps: int) -> int:
    return math.ceil(steps * HBM_STEP_BYTES)


def _steps_for(problem: Problem, size: float) -> int:
    """Returns the fewest steps of HBM that leave so many bytes after the reserved share."""
    usable = 1 - problem.reserved_share
    steps = max(1, int(size / usable / HBM_STEP_BYTES))
    while int(usable * _bytes_of(steps)) < size:
        steps += 1
    return steps


def _with_throughput(rating: Rating, candidate: Candidate) -> SizeRating:
    """A step takes what the profile predicts, or else the goal, or else the critical path."""
    problem, dense_ms = candidate.problem, candidate.dense_ms
    ranks, batch = len(problem.ranks), batch_size_of(problem)
    is_time = goal_named(problem.objective.minimize).is_time
    step_ms = rating.step_ms or (rating.cost if is_time else rating.critical_path_ms)
    batches = 1 if problem.is_serving else ranks
    rate = 1000 * batches * batch / (step_ms + dense_ms) if batch and step_ms else None
    return rating.extended(
        SizeRating,
        ranks=ranks,
        batch_size=batch,
        dense_ms=dense_ms,
        recomputed=candidate.recomputed,
        samples_per_second=rate,
        offloads=rating.subject is not None
        and offloads(rating.subject.problem, rating.subject.plan),
    )
