"""Checks the planner on this machine's GPUs, or the same code on gloo as far as that goes.

torchrun --standalone --nproc-per-node gpu -m tests.on_device
torchrun --standalone --nproc-per-node 2 -m tests.on_device --device cpu
"""

import argparse
import logging
import os
import shutil
import sys
import warnings
from collections import Counter
from dataclasses import replace
from itertools import islice, product
from tempfile import mkdtemp

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from fbgemm_gpu.split_embedding_configs import EmbOptimType

from ilp_planner import calibrate, load_checkpoint, load_plan, shard_model
from ilp_planner.costs.profile import COLLECTIVES
from tests.peak import cases, steps
from tests.support import jobs
from tests.support.gloo import CPU, copy_weights, features_for
from tests.support.models import META, bag, sharders
from tests.support.virtual import virtual
from tests.sweep import models, step
from tests.sweep.cases import AXES, CLUSTERS, Case, drawn
from tests.sweep.run import FAILS, MATCHES, plan_case

THIS_JOB = "this_job"
MODULES = "bags", "weighted", "sequences"


def say(words):
    if dist.get_rank() == 0:
        print(words, flush=True)


def from_first(work):
    box = [work() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(box)
    return box[0]


def check_memory(device, count):
    """On CUDA the peak is the allocator's, so it has the kernels' scratch memory too."""
    world, failures = dist.get_world_size(), 0
    for case in map(cases.drawn, range(count)):
        plan, planned = from_first(lambda case=case: case.plan(world, world))
        real = [None] * world
        dist.all_gather_object(real, steps.real_peak(case, plan, device))
        try:
            steps.assert_holds(case, planned, real)
            say(f"memory holds: planned {max(planned) / max(real):.2f} times the peak: {case}")
        except AssertionError as error:
            failures += 1
            say(f"memory {FAILS}: {error}")
    return failures


def sample_of_the_sweep(count):
    """Each kernel, and dedup, come with each common sharding type. The rest is drawn at random."""
    kinds = "table_wise", "row_wise", "column_wise"
    listed = [Case(sharding=kind, kernel=kernel) for kind, kernel in product(kinds, AXES["kernel"])]
    listed += [Case("sequences", kind, dedups=True) for kind in kinds]
    listed += islice((case for case in drawn(0) if case.module in MODULES), count)
    return [replace(case, cluster=THIS_JOB, device="cuda") for case in listed]


def check_training(device, count):
    """A wrong number ends the job, since the other ranks may be in a collective."""
    outcomes = Counter()
    for case in sample_of_the_sweep(count):
        planned = from_first(lambda case=case: plan_case(case, has_gpu=device != CPU))
        outcome = planned[0] if isinstance(planned, tuple) else MATCHES
        if outcome == MATCHES:
            say(f"training: {case}")
            step.train(case, planned, device)
        elif outcome == FAILS:
            say(f"planning {FAILS}: {case}: {planned[1]}")
        outcomes[outcome] += 1
    say("sweep: " + ", ".join(f"{number} {name}" for name, number in outcomes.items()))
    return outcomes[FAILS] + (not outcomes[MATCHES])


def check_calibration(device, seconds):
    profile = calibrate(seconds=seconds, on_progress=say)
    say(repr(profile))
    wanted = {"fused", "dense", *(AXES["kernel"] if device != CPU else ())}
    wanted |= set(COLLECTIVES) if dist.get_world_size() > 1 else set()
    found = {rate.kernel for rate in profile.lookups if rate.basis == "measured"}
    found |= {rate.collective for rate in profile.collectives if rate.basis == "measured"}
    if wanted - found:
        say(f"calibration {FAILS}: it did not measure {sorted(wanted - found)}")
    return len(wanted - found)


def check_shard_model(seconds):
    """A first start races, and a restart loads its checkpoint. A wrong number ends the job."""
    setting, folder = jobs.Setting(sequences={"s": 30, "t": 40}, frozen=("e",)), from_first(mkdtemp)
    kinds = {"a": "row_wise", "b": "data_parallel", "c": "table_wise", "d": "data_parallel"}
    if dist.get_backend() == "nccl":  # No plan for a CPU replicates a sequence table.
        kinds["s"] = "data_parallel"
    model, unsharded = (
        setting.sharded(kinds, folder=folder, seconds=seconds),
        jobs.Unsharded(setting),
    )
    copy_weights(unsharded.model, model)
    unsharded.assert_is_matched_by(model, range(3))
    dcp.save(jobs.state_of(model), checkpoint_id=f"{folder}/step")
    model = setting.sharded(kinds, folder=folder)
    load_checkpoint(jobs.state_of(model), f"{folder}/step")
    unsharded.assert_is_matched_by(model, range(3, 5))
    from_first(lambda: shutil.rmtree(folder))
    say("shard_model learns as the unsharded model does, across a restart")


def check_feature_processors():
    """Their weights are on the CPU, as those of a pretrained model may be."""
    case = Case("processed")
    model = models.build(case, META)
    given = {k: v.clone() for k, v in model.state_dict().items() if "position_weights" in k}
    batches = [models.batch(case, dist.get_rank())]
    kept = shard_model(model, batches, [models.sharder(case)], seconds=0).state_dict()
    assert given and all(kept[key].cpu().equal(value) for key, value in given.items())
    say("shard_model keeps the weights of feature processors")


def check_virtual_tables(device):
    """A virtual table beside a plain one learns, in no more HBM than is planned for it."""
    try:
        assert device != CPU and torch.classes.fbgemm.DramKVEmbeddingCacheWrapper
    except (AssertionError, RuntimeError):
        say("virtual tables are not checked: they need CUDA, and FBGEMM's key-value backends")
        return
    world, folder = dist.get_world_size(), from_first(mkdtemp)
    configs = [virtual("v", 64, buckets=4 * world), bag("p", dim=64)]
    sequences = [virtual("s", 64, buckets=world, pooled=False)]
    batch = features_for(configs + sequences, dist.get_rank())
    fused = {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD, "learning_rate": 0.1}
    before = torch.cuda.memory_allocated(device)
    model = jobs.ByPosition(configs, sequences, META)
    model = shard_model(model, [batch], sharders(**fused), folder=folder, seconds=0)
    torch.cuda.reset_peak_memory_stats(device)
    seen = []
    for _ in range(2):
        seen.append(model.module.ebc(batch.to(device))["f_v"].detach().clone())
        model(batch.to(device)).sum().backward()
    assert seen[1].isfinite().all() and not seen[1].equal(seen[0]), "the virtual table learns"
    planned = from_first(lambda: load_plan(f"{folder}/plan.json").rank_loads)[dist.get_rank()]
    peak = torch.cuda.max_memory_allocated(device) - before
    assert 0.9 * planned.hbm_bytes < peak < 1.05 * planned.hbm_bytes, (peak, planned.hbm_bytes)
    from_first(lambda: shutil.rmtree(folder))
    say("virtual tables learn, in the planned HBM")


def main():
    parser = argparse.ArgumentParser("tests.on_device", description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--cases", type=int, default=40, help="how many to draw for each check")
    parser.add_argument("--seconds", type=float, default=60, help="for calibration")
    args, device = parser.parse_args(), CPU
    if args.device == "cuda":
        if not torch.cuda.is_available():
            sys.exit("These checks need a GPU, and torch finds none.")
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    dist.init_process_group("gloo" if device == CPU else "nccl")
    CLUSTERS[THIS_JOB] = dist.get_world_size(), dist.get_world_size(), 1
    failures = check_memory(device, args.cases) + check_training(device, args.cases)
    failures += check_calibration(device, args.seconds)
    check_shard_model(args.seconds)
    check_feature_processors()
    check_virtual_tables(device)
    say(f"{failures} checks failed." if failures else f"All checks hold on {args.device}.")
    dist.barrier()
    dist.destroy_process_group()
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
