"""What `size` found, as a recommendation and one table, for the terminal and the page alike."""

from collections.abc import Iterator

from ilp_planner.analysis.sizes import Size, SizeRating, Sizing
from ilp_planner.describe.answer import is_served, source_of_times, time_of
from ilp_planner.report.grids import GAP, Grid, shown
from ilp_planner.wording import format_bytes, format_ms, plural


def recommendation(found: Sizing) -> list[str]:
    """Has a sentence or two on the cheapest cluster that meets the target, and on the next."""
    if not (clusters := found.clusters):
        return ["No cluster was found to fit."]
    if best := found.recommended:
        leads = "Recommended", "Next best" + " device" * (best[0].device != best[-1].device)
        return [f"{lead}: {_offer(found, one)}" for lead, one in zip(leads, best, strict=False)]
    fastest = max(clusters, key=lambda one: one.samples_per_second or 0)
    allowed = 1000 * fastest.ranks * (fastest.batch_size or 0) / (found.target or 1)
    dense = f" and the dense model {format_ms(fastest.dense_ms)}" * bool(fastest.dense_ms)
    why = next((s.shortfall for s in found.sizes if s.shortfall and s.device == fastest.device), "")
    return [
        f"No size was found to reach {found.target:,.0f} samples a second. The best is "
        f"{_offer(found, fastest)}",
        f"There the target allows a step {format_ms(allowed)}, and the embeddings take "
        f"{format_ms(time_of(fastest) or 0)}{dense}; {why or '--ranks allows no more devices'}. "
        "A larger --batch-size may help.",
    ]


def _offer(found: Sizing, one: SizeRating) -> str:
    words = plural(one.ranks, "device") if one.device == "cuda" else f"{one.ranks:,} x {one.device}"
    words = (
        f"{one.copies:,} {'copies' if one.copies > 1 else 'copy'} of {words}"
        if is_served(one)
        else words
    )
    words += {
        "hbm_bytes": f" with at least {one.name} of HBM",
        "batch_size": f" at {one.name}",
    }.get(found.unit, "")
    words += ", with some tables offloaded to host memory" * one.offloads
    words += "" if one.price_per_hour is None else f", for {one.price_per_hour:,.2f} an hour"
    parts = []
    if speed := one.samples_per_second:
        parts.append(f"{speed:,.0f} samples a second" + " as an upper limit" * (not one.dense_ms))
    if speed and found.target:
        margin = speed / found.target - 1
        parts.append(f"{abs(margin):.0%} {'under' if margin < 0 else 'over'} the target")
    if fullest := one.fullest_rank:
        parts.append(f"the fullest device {fullest.share:.0%} full")
    return f"{words}: {', '.join(parts)}."


def basis(found: Sizing) -> list[str]:
    """Says where the times and the samples a second come from."""
    clusters = found.clusters
    kinds = ([one for one in clusters if (one.step_ms is None) == kind] for kind in (False, True))
    lines = [f"Times are {source_of_times(some)}." for some in kinds if some]
    if any(one.dense_ms for one in clusters):
        batches = "copies" if any(map(is_served, clusters)) else "ranks"
        return [*lines, f"Samples a second are {batches} x batch / (embeddings + dense)."]
    words = "since the dense model's time is not counted. Give it as --dense-ms"
    return [*lines, f"Samples a second are an upper limit, {words}."]


def clusters(found: Sizing) -> Grid:
    """A cluster that is no faster than a cheaper one of the same devices says nothing new."""
    rows: list[SizeRating] = []
    for one in found.clusters:
        if one in found.recommended or all(_figures(one) != _figures(other) for other in rows):
            rows.append(one)
    columns = {
        "device": [one.device for one in rows],
        "size": [one.name for one in rows],
        "copies": [f"{one.copies:,}" if is_served(one) else "-" for one in rows],
        "offloads": ["yes" if one.offloads else "no" for one in rows],
        "embeddings": [format_ms(time_of(one) or 0) for one in rows],
        "dense": [format_ms(one.dense_ms) if one.dense_ms else "-" for one in rows],
        "samples/s": [shown(one.samples_per_second, "{:,.0f}") for one in rows],
        "price an hour": [shown(one.price_per_hour, "{:,.2f}") for one in rows],
        "per 10^9 samples": [shown(one.price_per_billion, "{:#,.4g}").rstrip(".") for one in rows],
        GAP: [shown(one.gap, "{:.2%}") for one in rows],
    }
    columns = {name: cells for name, cells in columns.items() if set(cells) != {"-"}}
    return Grid(
        list(columns), list(zip(*columns.values(), strict=True)), words=3 + ("copies" in columns)
    )


def _figures(one: SizeRating) -> tuple[object, ...]:
    return one.device, one.ranks, one.batch_size, one.offloads, format_ms(time_of(one) or 0)


def limits(found: Sizing) -> Iterator[str]:
    """Says for each device what is the least that fits, and whether that is proved."""
    for pair in zip(found.sizes[::2], found.sizes[1::2], strict=True):
        resident, offloaded = (_limit(found, size) for size in pair)
        lead = f"on {pair[0].device}, " * (len(found.sizes) > 2)
        if resident == offloaded:
            words = f"{lead}with or without offloading: {resident}."
        else:
            words = f"{lead}without offloading: {resident}. With offloading: {offloaded}."
        yield f"What fits {words}"


def _limit(found: Sizing, size: Size) -> str:
    if not size.fits:
        what = {"batch_size": "batch", "devices": "plan"}.get(found.unit, "size")
        return f"no {what} " + ("fits (proved)" if size.proved else "was found to fit in time")
    if size.most:
        sure = "proved the largest" if size.proved else "the largest found; more may fit"
        return f"a batch of {size.most:,} a rank ({sure}, in steps of 3 to 6%)"
    sure = "proved the least" if size.proved else "the least found; less may fit"
    if found.unit == "hbm_bytes":
        return f"{format_bytes(size.least or 0)} of HBM ({sure}, in steps of 0.1 GiB)"
    return plural(size.least or 0, "rank") + f" ({sure})" * (found.unit == "ranks")
