"""Prices each shard's part in a step, by a profile, as docs/explanation/step-time.md says."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache

from ilp_planner.costs.caches import NO_MISSES, cache_misses
from ilp_planner.costs.collectives import Shape, distance, nearest, rate_on
from ilp_planner.costs.lookups import lookup_work, work_ms
from ilp_planner.costs.profile import COLLECTIVES, Collective, CollectiveRate, MachineProfile
from ilp_planner.costs.replicas import for_one_group, sync_by_profile
from ilp_planner.problem.data import Option, Problem, Run, Table, is_offloaded
from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.problem.ids import spread_of
from ilp_planner.problem.shard_ids import row_shard_count, run_shares, sent_ids
from ilp_planner.problem.step import Demand, StepModel, StepPrice
from ilp_planner.wording import format_list, plural

FAR_RANKS_PER_HOST, FAR_HOSTS = 2, 4
"""A cluster is far from a profile if it differs by more than one of these factors."""

_Call = tuple[Collective, Collective, Shape, float]
"""The forward and the backward collective, where they run, and the elements in one buffer."""
_LinkTimes = tuple[float, float, float, float]
"""Forward and backward within a host, and then the same across hosts."""


class StepPricer:
    """A profile, applied to one size of cluster."""

    def __init__(self, profile: MachineProfile, ranks: int, ranks_per_host: int) -> None:
        self.profile, self._ranks, self._host = profile, ranks, ranks_per_host
        self._world = self._shape(ranks)
        self._rate = cache(lambda name, shape: rate_on(profile.collectives, name, shape))

    def _shape(self, ranks: int) -> Shape:
        """Returns how so many neighbouring ranks lie on the fast links."""
        size = min(ranks, max(self._host, self.profile.pod_ranks))
        return -(-ranks // size), size

    @property
    def model(self) -> StepModel:
        step = self.profile.step
        sharing = step.lookup_sharing, step.link_sharing
        return StepModel(self.profile.name, *sharing, step.collectives_overlap, step.parallel_share)

    def priced(self, demand: Demand, rows: int, options: Sequence[Option]) -> list[Option]:
        """Returns the options of a table of so many rows, with a step price on each run."""
        return [replace(option, runs=tuple(self._runs(demand, rows, option))) for option in options]

    def _runs(self, demand: Demand, rows: int, option: Option) -> Iterator[Run]:
        step, block = self.profile.step, self._row_shards(option)
        rate = self.profile.lookup(option.kernel) or self.profile.lookup("fused")
        assert rate
        sent = self._sent_ids(demand, rows)
        shares = (run_shares(demand, option, block, x) for x in (demand.sends_distinct, True))
        for run, share, distinct_share in zip(option.runs, *shares, strict=True):
            forward, backward = self._lookups(demand, rows, option, run, share, distinct_share)
            links, latency_ms = self._links(demand, option, run, sent * share)
            # A replica's output is copied once, where a sharded one is copied about three times.
            copies = 3 * self._ranks if option.sharding_type == "data_parallel" else block
            output_bytes = (demand.bags or demand.ids) * run.columns * demand.output_bytes / copies
            gather_ms = run.fwd_comms_ms if _is_served(option) else 0.0
            sequence_ms = self._sequence_ms(demand, option, run, sent)
            price = StepPrice(
                forward * step.lookup_scale,
                backward * step.lookup_scale,
                *links,
                output_ms=gather_ms + output_bytes * step.output_ns_per_byte / 1e6 + sequence_ms,
                module_ms=step.module_us / 1e3,
                collective_ms=latency_ms * step.latency_scale + step.group_us / 1e3,
                kernel_ms=rate.launch_us / 1e3 * step.lookup_scale,
            )
            yield replace(run, step=price)

    def _row_shards(self, option: Option) -> int:
        return row_shard_count(option, self._ranks, self._host)

    def _sent_ids(self, demand: Demand, rows: int) -> float:
        """A profile that charges for dedup also counts what it saves on evenly spread ids."""
        if demand.index_dedup and self.profile.step.dedup_ns_per_id:
            return spread_of(rows, demand).distinct(demand.ids)
        return sent_ids(demand, rows)

    def _reorder_ms(self, demand: Demand, run: Run, vectors: float) -> float:
        size = vectors * run.columns * demand.output_bytes
        return size * self.profile.step.reorder_ns_per_byte / 1e6

    def _sequence_ms(self, demand: Demand, option: Option, run: Run, sent: float) -> float:
        """Returns a shard's part of what every rank does for its own batch of a sequence table.

        Row shards return vectors in their own order, which the rank undoes. Dedup sorts the ids,
        and repeats each vector for its ids. The gradients take the same ways back.
        """
        if demand.bags or _is_served(option):
            return 0.0
        block, deduped = self._row_shards(option), demand.ids * demand.index_dedup
        vectors = (sent if block > 1 else 0.0) + deduped
        passes = 1 + demand.gets_gradient(option.kernel)
        sort_ms = deduped * self.profile.step.dedup_ns_per_id / 1e6
        shards = self._ranks if option.sharding_type == "data_parallel" else block
        return (sort_ms + passes * self._reorder_ms(demand, run, vectors)) / shards

    def _lookups(
        self,
        demand: Demand,
        rows: int,
        option: Option,
        run: Run,
        share: float,
        distinct_share: float,
    ) -> tuple[float, float]:
        """Returns both passes' times, for a shard with these shares of the ids and distinct rows.

        A kernel that the profile lacks takes TorchRec's estimate, and no less than `fused`. One
        that offloads takes both, so that it never ties with `fused`.
        """
        known = self.profile.lookup(option.kernel)
        rate = known or self.profile.lookup("fused")
        assert rate
        is_replica = option.sharding_type == "data_parallel"
        batches, spread = (
            1 if is_replica or _is_served(option) else self._ranks,
            spread_of(rows, demand),
        )
        ids, misses = demand.ids * batches, NO_MISSES
        if (factor := option.cache_factor) is not None:
            shard = run.rows, distinct_share
            misses = cache_misses(spread, ids, factor, option.cache_fetches, shard)
        if is_replica:  # The dense model's optimizer updates it.
            demand = replace(demand, state_bytes=0, row_state_bytes=0)
        looked_up = self._sent_ids(demand, rows) * batches * share
        distinct = min(spread.distinct(ids) * distinct_share, run.rows)
        counts = looked_up, demand.bags * batches, distinct, misses
        work = lookup_work(
            demand,
            (run.rows * (not demand.live_row_bytes), run.columns),
            *counts,
            rate.least_row_bytes,
        )
        forward, backward = work_ms(work, rate.forward_ns), work_ms(work, rate.backward_ns)
        if not known:
            combine = sum if is_offloaded(option) else max
            forward = combine((forward, run.fwd_compute_ms + run.prefetch_ms))
            backward = combine((backward, run.bwd_compute_ms))
        return forward, backward * demand.runs_backward(option.kernel)

    def _calls(self, demand: Demand, option: Option, run: Run, ids: float) -> list[_Call]:
        """Lists the collectives that TorchRec runs on a sharded table's output and its gradient."""
        world, by_rows = self._world, self._row_shards(option) > 1
        if not demand.bags:
            elements = ids * self._ranks * run.columns
            return [("all_to_all", "all_to_all", world, elements)]
        elements = demand.bags * self._ranks * run.columns
        if not by_rows:
            return [("all_to_all", "all_to_all", world, elements)]
        if option.layout == "every_rank" or self._host == self._ranks:
            return [("reduce_scatter", "all_gather", world, elements)]
        return [
            ("reduce_scatter", "all_gather", self._shape(self._host), elements),
            ("all_to_all", "all_to_all", world, elements / self._host),
        ]

    def _links(
        self, demand: Demand, option: Option, run: Run, ids: float
    ) -> tuple[_LinkTimes, float]:
        """Returns the links' times and latency, for a shard that gets so many ids from each rank.

        Where the profile lacks a link, the shard's collectives take what TorchRec estimates.
        """
        if self._ranks == 1 or _is_served(option):
            return (0.0, 0.0, 0.0, 0.0), 0.0
        sends: list[tuple[Collective, Shape, int, float]] = []
        if option.sharding_type == "data_parallel":
            weight_bytes = run.rows * run.columns * demand.element_bytes
            sends.append(("all_reduce", self._world, 1, weight_bytes))
        else:
            for forward, backward, shape, elements in self._calls(demand, option, run, ids):
                sizes = demand.scatter_wire_bytes, demand.gather_wire_bytes
                if forward == "all_to_all":
                    sizes = demand.forward_wire_bytes, demand.backward_wire_bytes
                sends.append((forward, shape, 0, elements * sizes[0]))
                sends.append((backward, shape, 1, elements * sizes[1]))
        step, times, latency_ms = self.profile.step, [0.0] * 4, 0.0
        is_permuted = not demand.bags and option.sharding_type != "data_parallel"
        permute_ms = self._reorder_ms(demand, run, ids * self._ranks) if is_permuted else 0.0
        for name, shape, is_backward, size in sends:
            if is_backward and not demand.gets_gradient(option.kernel):
                continue
            if (rate := self._rate(name, shape)) is None:
                own = run.fwd_comms_ms, run.bwd_comms_ms
                return (0.0, 0.0, *own) if self._world[0] > 1 else (*own, 0.0, 0.0), 0.0
            scale = step.across_scale if shape[0] > 1 else step.within_scale
            scale *= step.ring_scale if name != "all_to_all" and shape == self._world else 1
            times[2 * (shape[0] > 1) + is_backward] += (
                size / rate.gb_per_s / 1e6 * scale + permute_ms
            )
            latency_ms += rate.latency_us / 1e3
        return (times[0], times[1], times[2], times[3]), latency_ms

    def doubts(self, device: str, kernels: Sequence[str]) -> Iterator[str]:
        """Yields a sentence for each way in which the profile is a poor guide to this cluster."""
        profile, advice = self.profile, "Run `ilp-planner calibrate` on this cluster."
        about = f"The profile {profile.name}"
        if profile.device != device:
            yield (
                f"{about} is from {profile.device} devices, and this topology has {device} ones. "
                "It is used as it is, so step_ms is for the devices of the profile."
            )
        for shape in dict.fromkeys((self._world, self._shape(self._host))):
            if shape == (1, 1):
                continue
            where, size = "across hosts" if shape[0] > 1 else "within a host", _in_words(shape)
            found = {name: nearest(profile.collectives, name, shape) for name in COLLECTIVES}
            far = [rate for rate in found.values() if rate and _is_far(rate, shape)]
            if missing := [name for name, rate in found.items() if rate is None]:
                yield (
                    f"{about} has no {format_list(missing)} {where}, so on {size} TorchRec's "
                    f"estimates from the topology's bandwidths stand in. {advice}"
                )
            elif far:
                known = _in_words((far[0].hosts, far[0].ranks_per_host))
                yield (
                    f"{about} has its collectives {where} for {known}, which is far from {size}. "
                    f"They are extended by formulas, and step_ms may be well off. {advice}"
                )
        if unknown := [kernel for kernel in kernels if not profile.lookup(kernel)]:
            yield (
                f"{about} has no lookups for {format_list(unknown)}, which this plan uses. Those "
                "are priced from TorchRec's estimates and the profile's fused kernel."
            )


def _is_far(rate: CollectiveRate, shape: Shape) -> bool:
    """Fewer hosts are never far, since they cross no more switches than those that were timed."""
    return distance(rate, shape)[0] > FAR_RANKS_PER_HOST or shape[0] > FAR_HOSTS * rate.hosts


def _in_words(shape: Shape) -> str:
    return f"{plural(shape[0], 'host')} of {plural(shape[1], 'rank')}"


def _is_served(option: Option) -> bool:
    """One process looks up one batch. Its outputs are copied to one device, with no collective."""
    return option.kernel.startswith("quant")


def pricer_for(problem: Problem, profile: MachineProfile) -> StepPricer:
    profile = for_one_group(profile, problem.replicas)
    return StepPricer(profile, len(problem.ranks), problem.ranks_per_host)


def with_profile(problem: Problem, profile: MachineProfile) -> Problem:
    """Returns the problem with step prices by this profile, in place of any that it had."""
    pricer, known = pricer_for(problem, profile), {}

    def priced(table: Table) -> Table:
        if table.demand is None:
            raise InvalidInputError(
                f"Table {table.full_name} does not say what a batch asks of it, as in files of "
                "format 1, so a profile cannot price it. Plan the model again, with the profile."
            )
        key = id(table.options), table.demand, table.rows
        if key not in known:
            known[key] = tuple(pricer.priced(table.demand, table.rows, table.options))
        return replace(table, options=known[key])

    tables = tuple(map(priced, problem.tables))
    replicas = problem.replicas and sync_by_profile(problem.replicas, profile)
    return replace(problem, tables=tables, step_model=pricer.model, replicas=replicas)
