"""Plans cases, and runs those that get a plan on gloo ranks."""

import multiprocessing
import os
import tempfile
import traceback
import warnings
from collections import defaultdict
from multiprocessing.connection import wait

from torchrec.distributed.planner import Topology
from torchrec.distributed.planner.types import PlannerError

from ilp_planner import InvalidInputError, NoPlanError
from ilp_planner.adapter import risks, runtime
from ilp_planner.adapter.read.model import read_model
from ilp_planner.integration.planner import request_of
from ilp_planner.problem.ties import OptionTies
from tests.support.gloo import HANG_SECONDS, join_group
from tests.support.models import META, only, planner
from tests.sweep import models, step
from tests.sweep.cases import CLUSTERS

REFUSED, WARNED, NEEDS_CUDA, MATCHES, FAILS = "refused", "warned", "needs CUDA", "matches", "FAILS"


def planner_for(case):
    world, host, pod = CLUSTERS[case.cluster]
    topology = Topology(world, case.device, local_world_size=host, pod_size=pod)
    constraints = {}
    for table in models.configs(case):
        is_first = table.name == "a"
        kind = case.sharding if is_first or case.beside == "same" else case.beside
        kernel = "dense" if kind == "data_parallel" else case.kernel if is_first else "fused"
        sizes = [models.STRIDES[feature] for feature in table.feature_names]
        constraints[table.name] = only(
            kind,
            kernels=["quant" if case.is_quantized else kernel],
            min_partition=8,
            pooling_factors=[2.0] * len(sizes),
            batch_sizes=sizes if case.batches == "variable" else None,
        )
    if case.module == "torch_bag":
        constraints = {"weight": constraints["a"]}
    return planner(topology, constraints, timeout_seconds=1)


def plan_case(case, has_gpu=False):
    """Returns the plan, or else the outcome of a case that is not to be run, and the reason."""
    made, model, sharders = planner_for(case), models.build(case, META), [models.sharder(case)]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            plan = made.plan(model, sharders)
        except PlannerError as error:
            is_meant = isinstance(error.__cause__, NoPlanError | InvalidInputError)
            return REFUSED if is_meant else FAILS, str(error)
    for words in (str(warning.message) for warning in caught):
        if "cannot run" in words:
            return WARNED, words
    if case.device == "cuda" and not has_gpu:
        tables = read_model(request_of(made, model, sharders)).tables
        chosen = [(t, o) for t, (_, o, _) in zip(tables, made.result.choices(), strict=True)]
        if reason := next(_only_on_cuda(case, chosen), None):
            return NEEDS_CUDA, reason
    return plan


def _only_on_cuda(case, chosen):
    """Yields why FBGEMM's CPU kernels cannot stand in for those that the plan would run on."""
    ties = OptionTies()
    for table, option in chosen:
        if "pruned" in case.module and "row" in option.sharding_type:
            yield "split by rows, a pruned table needs pruning's CUDA operators"
        stood_in = runtime._replicated_fused_module, risks._unshardable_module  # See step.py.
        for rule in (rule for rule in (*runtime.REFUSALS, *risks.RISKS) if rule not in stood_in):
            if (reason := rule(table, option, "cpu")) and not rule(table, option, "cuda"):
                yield reason
        on_cpu = runtime.with_ties(table, option, "cpu")
        if not ties.agree_with(on_cpu):
            yield "its tables are in several kernels"
        ties.count(on_cpu)
    yield from ties.unmet_needs()


def _serve(pipe, folder, rank, cluster, jobs):
    try:
        join_group(folder, cluster[0], rank, *cluster[1:])
        for case, plan in jobs:
            (step.infer if case.is_quantized else step.train)(case, plan)
            pipe.send(None)
            pipe.recv()
    except BaseException:
        pipe.send(traceback.format_exc())
        pipe.recv()  # It stays until it is killed, so that the first failure is the true one.
    os._exit(0)


def _first_failure(pipes):
    pending = list(pipes)
    while pending:
        ready = wait(pending, HANG_SECONDS)
        if not ready:
            return "The ranks wait for each other forever."
        for pipe in ready:
            pending.remove(pipe)
            try:
                if failure := pipe.recv():
                    return failure
            except EOFError:
                return "A rank crashed."
    return None


def _until_failure(cluster, jobs):
    """Yields each job's failure or None. A failure puts the ranks out of step, so it ends."""
    context, pipes, ranks = multiprocessing.get_context("fork"), [], []
    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(cluster[0]):
                ours, theirs = context.Pipe()
                ranks.append(
                    context.Process(target=_serve, args=(theirs, folder, rank, cluster, jobs))
                )
                ranks[-1].start()
                theirs.close()
                pipes.append(ours)
            for _ in jobs:
                yield (failure := _first_failure(pipes))
                if failure:
                    return
                for pipe in pipes:
                    pipe.send(None)
        finally:
            for process in ranks:
                process.kill()
                process.join()


def run_plans(jobs):
    """Yields each (case, plan)'s case, outcome and details."""
    by_cluster = defaultdict(list)
    for case, plan in jobs:
        by_cluster[CLUSTERS[case.cluster]].append((case, plan))
    for cluster, left in by_cluster.items():
        while left:
            for failure in _until_failure(cluster, left[:100]):
                yield left.pop(0)[0], FAILS if failure else MATCHES, failure or ""


def sweep(cases):
    """Yields each case, its outcome and the details."""
    jobs = []
    for case in cases:
        planned = plan_case(case)
        if isinstance(planned, tuple):
            yield case, *planned
        else:
            jobs.append((case, planned))
    yield from run_plans(jobs)
