"""Carries a running job's settings over to a call, wherever no flag replaces them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ilp_planner.costs.devices import device_named
from ilp_planner.files.running import RunningJob
from ilp_planner.problem.data import LAYOUT_OF_TYPE
from ilp_planner.problem.diff import TableSharding, replicated, types_that_cut
from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.problem.matching import full_name
from ilp_planner.spec.job import JobSpec
from ilp_planner.wording import suggest

WHAT_NO_LOG_SHOWS = (
    "A log or a checkpoint shows neither dedup nor the outputs' dtype, so this count may be above "
    "the job's own. Give --index-dedup with --distinct-share, and --output-dtype fp16, if it has "
    "them. --reserve replaces all that a log reserves."
)


_AS_TORCHREC = "collectives of each table's dtype, as TorchRec estimates (--collectives-dtype fp32)"


def with_running_job(spec: JobSpec, job: RunningJob) -> JobSpec:
    """A named device replaces the job's memory, and `--reserve` all that it set aside."""
    kept: dict[str, Any] = {
        "ranks": job.ranks,
        "ranks_per_host": job.ranks_per_host,
        "batch_size": job.batch_size,
        "ddr_bytes": job.ddr_bytes,
        "device": device_named("cpu") if job.hbm_bytes == 0 and not spec.hbm_bytes else None,
        "hbm_bytes": (job.hbm_bytes,) if job.hbm_bytes and not spec.preset.hbm_bytes else (),
    }
    if spec.reserve is None and job.reserve:
        kept |= {"reserve": job.reserve.share, "logged_reserve": job.reserve}
    unset = {name: value for name, value in kept.items() if getattr(spec, name) in (None, ())}
    for name, word in sorted(spec.runs_as, key=lambda pair: bool(pair[0])):
        job = _running_as(job, name, word)
    return replace(spec, **unset, running=job)


def _running_as(job: RunningJob, name: str, word: str) -> RunningJob:
    """Gives the named table this type or kernel. With no name, it goes to all that can have it."""
    shardings = dict(job.plan_that_ran())
    named = [key for key in shardings if name in ("", key[1], full_name(key))]
    if not named:
        names = [name for _, name in shardings]
        raise InvalidInputError(f"--runs-as names no table {name!r}. {suggest(name, names)}")
    changed = {key: _read_as(shardings[key], word, job.ranks) for key in named}
    if not (all if name else any)(changed.values()):
        raise InvalidInputError(
            f"--runs-as {f'{name}=' if name else ''}{word} contradicts {job.path}, in which "
            f"{full_name(named[0])} has the shards of {shardings[named[0]]}. Name another table, "
            "sharding type or kernel."
        )
    return replace(job, shardings=shardings | {key: one for key, one in changed.items() if one})


def _read_as(sharding: TableSharding, word: str, ranks: int) -> TableSharding | None:
    """Returns None if that type or kernel cannot have these shards."""
    if word in (sharding.sharding_type, sharding.kernel):
        return sharding
    if not sharding.sizes or word == "dense":
        return None
    if word not in LAYOUT_OF_TYPE:
        return replace(sharding, kernel=word)
    if word == "data_parallel" and len(sharding.sizes) == 1:
        return replicated(ranks)
    is_cut_so = word in types_that_cut(sharding.offsets, ranks)
    return replace(sharding, sharding_type=word) if is_cut_so else None


def _is_told(spec: JobSpec, job: RunningJob, of_types: bool) -> bool:
    """Whether `--runs-as` covers every table whose type, or whose kernel, is open."""
    names = {name for name, word in spec.runs_as if (word in LAYOUT_OF_TYPE) == of_types}
    return all(
        not names.isdisjoint(("", key[1], full_name(key)))
        for key, one in (job.shardings or {}).items()
        if (len(one.sizes) == 1 if of_types else one.sizes)
    )


def assumed_of_running_job(spec: JobSpec) -> Iterator[str]:
    """Lists what the job's log or checkpoint lacks, and no flag has supplied."""
    if (job := spec.running) is None:
        return
    flags = {
        **vars(spec),
        "constraints": not spec.keep_constraints,
        "kernel": _is_told(spec, job, of_types=False),
        "sharding_type": _is_told(spec, job, of_types=True),
        "pooling": spec.poolings.keys() >= {""} or len(spec.poolings) >= len(job.tables),
    }
    yield from (words for flag, words in job.doubts if not flags.get(flag))
    modes = {table.mode for table in job.tables}
    yield from ["SUM pooling (--mean-pooling)"] * ("sum" in modes and not spec.mean_pooling)
    yield from ["no dedup (--index-dedup)"] * ("sequence" in modes and not spec.index_dedup)
    yield from ["--output-dtype fp32"] * (not spec.output_dtype)
    if not spec.collectives_dtype:
        is_half = {spec.dtype or table.dtype for table in job.tables} != {
            "fp32"
        } and not spec.profile
        yield _AS_TORCHREC if is_half else "--collectives-dtype fp32"
