"""Fits how whole steps differ from the sum of their collectives and lookups."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import numpy as np
from scipy.optimize import least_squares

from ilp_planner.costs.fitting import held_out_errors, mean_errors, rounded
from ilp_planner.costs.profile import MachineProfile, StepRates
from ilp_planner.costs.step_prices import with_profile
from ilp_planner.costs.timeline import part_times
from ilp_planner.problem.arrays import Floats
from ilp_planner.problem.data import Plan, Problem
from ilp_planner.problem.goals import STEP_TIME
from ilp_planner.problem.loads import PlanLoads
from ilp_planner.problem.step import StepModel

_NOISE = 0.06
"""Two timings of one plan differ by about this share."""
_DOUBT = 0.7
"""A figure that the trials leave open stays within about this much of its plain value."""
_DOUBTS = {"group_us": 0.1, "output_ns_per_byte": 0.1}
"""These are small parts of a step, and would otherwise stand in for the links' time."""
_FORGIVEN = 0.6
"""An error that all plans of a model have misleads no choice, so this share of it is let off."""
_SCALES = ("lookup_scale", "within_scale", "across_scale", "latency_scale", "ring_scale")
_SHARES = ("lookup_sharing", "link_sharing", "parallel_share")
_EXTRAS = ("module_us", "group_us", "output_ns_per_byte")


@dataclass(frozen=True)
class Trial:
    """A plan, and the time that its step took."""

    problem: Problem
    plan: Plan
    step_ms: float


def _amounts(profile: MachineProfile, trial: Trial, overlap: bool) -> Floats:
    """Returns what `_errors` takes: the trial's parts at a rate of 1, as shares of its step."""
    plain = StepRates(collectives_overlap=overlap, module_us=1, output_ns_per_byte=1)
    problem, found = with_profile(trial.problem, replace(profile, step=plain)), []
    for sharing, parallel in product((0, 1), repeat=2):
        model = StepModel(profile.name, sharing, sharing, overlap, parallel)
        times = part_times(replace(problem, step_model=model), trial.plan)
        lookups_ms = times["forward lookups"] + times["backward lookups"]
        found += [lookups_ms, times["links within hosts"], times["links across hosts"]]
    loads = PlanLoads(problem, trial.plan)
    modules, latency, launches = map(loads.term, STEP_TIME.parts(loads.runs)["fixed charges"])
    groups = len(set(loads.runs.collectives.tolist())) / 1e3
    runs, is_one_host = loads.runs, problem.ranks_per_host == len(problem.ranks)
    link = "within" if is_one_host else "across"
    in_rings = (runs[f"step.fwd_{link}_ms"] + runs[f"step.bwd_{link}_ms"]) * ~runs.in_all_to_all
    rings = loads.per_rank(in_rings).mean()
    found += [0, rings * is_one_host, rings * (not is_one_host)]
    found += [launches, latency, modules, groups, times["copying outputs"]]
    return np.array(found) / trial.step_ms


def _errors(figures: Floats, amounts: Floats) -> Floats:
    """Returns each trial's relative error. The figures are `_SCALES`, `_SHARES` and `_EXTRAS`."""
    scales, (lookup_sharing, link_sharing, parallel), extras = np.split(figures, [5, 8])
    busiest, largest, mean, largest_mean, rings, fixed = np.split(amounts, range(3, 16, 3), axis=1)
    sharing = np.array([lookup_sharing, link_sharing, link_sharing])
    own = busiest * (1 - parallel) + largest * parallel
    shared = mean * (1 - parallel) + largest_mean * parallel
    loads = own * (1 - sharing) + shared * sharing + rings * (scales[4] - 1)
    return loads @ scales[:3] + fixed @ [scales[0], scales[3], *extras] - 1


def _fit(models: Sequence[Floats], overlap: bool) -> Floats:
    """Minimises the relative errors, which count less once they are far above the noise.

    Each figure is also drawn to its plain value, so that a few trials cannot give a wild profile.
    """
    plain = np.array([1.0] * len(_SCALES) + [0.0] * (len(_SHARES) + len(_EXTRAS)))
    units = np.ones(len(plain))
    units[-len(_EXTRAS) :] = 1 / np.concatenate(models)[:, -len(_EXTRAS) :].max(axis=0)
    units[len(_SCALES) + _SHARES.index("parallel_share")] = overlap
    doubts = [_DOUBTS.get(name, _DOUBT) for name in (*_SCALES, *_SHARES, *_EXTRAS)]

    def residuals(scaled: Floats) -> Floats:
        errors = (_errors(scaled * units, amounts) for amounts in models)
        apart = [(some - _FORGIVEN * some.mean()) / _NOISE for some in errors]
        moved = np.concatenate([np.log(scaled[: len(_SCALES)]), scaled[len(_SCALES) :]])
        return np.concatenate([*apart, moved / doubts])

    high = np.full(len(plain), np.inf)
    high[len(_SCALES) : -len(_EXTRAS)] = 1
    bounds = plain * 1e-3, high
    return least_squares(residuals, np.maximum(plain, 0.1), bounds=bounds, loss="soft_l1").x * units


def fit_step(profile: MachineProfile, models: Sequence[Sequence[Trial]]) -> MachineProfile:
    """Returns the profile with the step rates that fit best, and their error on models left out.

    `models` has several plans of each model.
    """
    fits = []
    for overlap in (False, True):
        amounts = [np.array([_amounts(profile, one, overlap) for one in some]) for some in models]
        fit = partial(_fit, overlap=overlap)
        errors = held_out_errors(amounts, fit, lambda x, some: np.abs(_errors(x, some)).mean())
        figures = fit(amounts)
        misfit = sum(
            float(np.abs(e - _FORGIVEN * e.mean()).sum())
            for e in (_errors(figures, a) for a in amounts)
        )
        fits.append((misfit, overlap, figures, errors))
    _, overlap, figures, errors = min(fits, key=lambda one: one[:2])
    names = *_SCALES, *_SHARES, *_EXTRAS
    rates = {
        name: rounded(round(x, 2 if name in _SHARES else 6))
        for name, x in zip(names, figures, strict=True)
    }
    timed = (
        f"Whole steps of {sum(map(len, models))} random plans of {len(models)} models were timed."
    )
    return replace(
        profile,
        step=StepRates("measured", collectives_overlap=overlap, **rates),
        held_out_errors={**profile.held_out_errors, **mean_errors([("steps", errors)])},
        notes=(*profile.notes, timed),
    )
