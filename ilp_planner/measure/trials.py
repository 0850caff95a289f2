"""Times whole steps of small models, each under several plans."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np

from ilp_planner.costs.step_fitting import Trial
from ilp_planner.measure.drafts import Draft, Drafter
from ilp_planner.measure.job import Job
from ilp_planner.measure.parameters import TUNING
from ilp_planner.measure.stand_ins import stand_in_batch, stand_in_step
from ilp_planner.problem.result import figures_of


def _time(job: Job, draft: Draft, rng: np.random.Generator) -> Trial:
    step = stand_in_step(job, figures_of(*draft))
    run = partial(step.run, step.distribute(stand_in_batch(draft[0], rng)))
    steps = int(np.clip(TUNING.trial_ms / job.slowest_ms(run, 1), *TUNING.timed_steps))
    return Trial(*draft, job.slowest_ms(run, steps))


def time_trials(
    job: Job, drafter: Drafter, seconds: float, least_models: int, notify: Callable[[str], None]
) -> list[list[Trial]]:
    """Returns each model's trials. Only the first `least_models` may outlast the seconds."""
    rng = np.random.default_rng(job.rank)
    models: list[list[Trial]] = []
    start = time.monotonic()
    while len(models) < TUNING.most_models:
        spent = job.most(time.monotonic() - start)
        may_stop = len(models) >= least_models
        if may_stop and spent * (1 + 1 / max(1, len(models))) > seconds:
            break
        notify(f"whole steps of model {len(models) + 1}")
        drafts = job.from_first(lambda: list(drafter.next_plans()))
        trials = []
        for draft in drafts:
            if may_stop and job.most(time.monotonic() - start) > seconds:
                job.free_memory()
                return models
            trials.append(_time(job, draft, rng))
        models.append(trials)
        job.free_memory()  # Python cannot tell how much of a device an unreachable module holds.
    return models
