"""Plots of a result. Each draws on the axes that it is given, and none uses pyplot's state."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from ilp_planner.analysis.sizes import Sizing
from ilp_planner.problem.data import LAYOUT_OF_TYPE
from ilp_planner.problem.goals import goal_named
from ilp_planner.problem.result import PlanResult
from ilp_planner.wording import GIB

COLOURS = (
    "#0072b2",
    "#e69f00",
    "#009e73",
    "#cc79a7",
    "#56b4e9",
    "#d55e00",
    "#8c8c8c",
    "#f0e442",
    "#6a3d9a",
    "#d0d0d0",
)
MAP_TABLES = 60


def _legend(axes: Axes, handles: Sequence[Patch] | None = None) -> None:
    axes.legend(handles=handles, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)


def plot_by_rank(
    layers: Mapping[str, Sequence[float]], unit: str, axes: Axes, most: Sequence[float] = ()
) -> None:
    """Draws stacked steps, which stay legible at thousands of ranks where bars would not."""
    ranks = len(next(iter(layers.values())))
    edges, floor = np.arange(ranks + 1) - 0.5, np.zeros(ranks)
    for colour, (name, values) in zip(COLOURS, layers.items(), strict=False):
        if any(values):
            axes.stairs(floor + values, edges, baseline=floor, fill=True, color=colour, label=name)
            floor = floor + values
    if len(most):
        axes.stairs(most, edges, baseline=None, color="black", linestyle="--", label="capacity")
    if ranks <= 64:
        axes.vlines(edges, 0, 1, transform=axes.get_xaxis_transform(), color="white", linewidth=1)
    axes.set(xlabel="rank", ylabel=unit, xlim=(-0.5, ranks - 0.5))
    axes.set_ylim(0, max(floor.max(), max(most, default=0)) * 1.05 or 1)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if floor.any() or len(most):
        _legend(axes)


def plot_rank_times(result: PlanResult, axes: Axes) -> None:
    names = {"compute": "compute_ms", "communication": "comms_ms", "prefetch": "prefetch_ms"}
    layers = {
        name: [getattr(load, field) for load in result.rank_loads] for name, field in names.items()
    }
    plot_by_rank(layers, "ms", axes)


def plot_rank_memory(
    purposes: Mapping[str, Sequence[int]], most: Sequence[int], axes: Axes
) -> None:
    scale, unit = (GIB, "GiB") if max(most) >= GIB else (2**20, "MiB")
    layers = {
        name.replace("_", " "): [size / scale for size in sizes] for name, sizes in purposes.items()
    }
    plot_by_rank(layers, unit, axes, [size / scale for size in most])


def plot_map(result: PlanResult, axes: Axes) -> None:
    """Draws the largest tables, one to a row, with a mark on each rank that holds a shard."""
    shown = sorted(result.choices(), key=lambda choice: -choice[0].weight_bytes)[:MAP_TABLES]
    kinds = list(
        dict.fromkeys([*LAYOUT_OF_TYPE, *(option.sharding_type for _, option, _ in shown)])
    )
    world = len(result.problem.ranks)
    columns = min(world, 128)  # Beyond that, one rank would be thinner than a pixel can show.
    grid = np.full((max(1, len(shown)), columns), np.nan)
    for row, (_, option, ranks) in enumerate(shown):
        grid[row, np.array(ranks) * columns // world] = kinds.index(option.sharding_type) % len(
            COLOURS
        )
    edges = np.linspace(-0.5, world - 0.5, columns + 1), np.arange(len(grid) + 1) - 0.5
    axes.pcolormesh(
        *edges,
        grid,
        cmap=ListedColormap(COLOURS),
        vmin=0,
        vmax=len(COLOURS),
        edgecolors="white",
        linewidth=0.5 if world <= 64 else 0,
    )
    names = [
        table.name if len(table.name) <= 28 else table.name[:27] + "\u2026" for table, _, _ in shown
    ]
    axes.set_yticks(range(len(shown)), names, parse_math=False, fontsize=8)
    axes.set(xlabel="rank", ylim=(len(grid) - 0.5, -0.5))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    used = {option.sharding_type for _, option, _ in shown}
    _legend(
        axes,
        [
            Patch(color=COLOURS[i % len(COLOURS)], label=k.replace("$", r"\$"))
            for i, k in enumerate(kinds)
            if k in used
        ],
    )


def plot_progress(result: PlanResult, axes: Axes) -> None:
    scale, unit = (1, "ms") if goal_named(result.goal).is_time else (GIB, "GiB")
    steps = [step for step in result.history if step.goal == result.goal and step.best is not None]
    seconds = [step.seconds for step in steps]
    for name, values in (
        ("best plan", [s.best or 0 for s in steps]),
        ("lower bound", [s.bound for s in steps]),
    ):
        axes.step(seconds, np.array(values) / scale, where="post", marker=".", label=name)
    axes.set(xlabel="seconds", ylabel=f"{result.goal}, {unit}")
    axes.set_xlim(left=0)
    _legend(axes)


def plot_sizes(found: Sizing, figure: str, axes: Axes) -> None:
    """Draws one figure of every cluster that has it, in a colour for each device."""
    devices = list(dict.fromkeys(size.device for size in found.sizes))
    bars = [cost for cost in found.clusters if getattr(cost, figure)]
    values = [getattr(cost, figure) for cost in bars]
    colours = [COLOURS[devices.index(cost.device) % len(COLOURS)] for cost in bars]
    drawn = axes.barh(range(len(bars)), values, color=colours)
    axes.bar_label(drawn, [f"{v:,.0f}" if v >= 1000 else f"{v:.4g}" for v in values], padding=3)
    names = (f"{cost.device}, {cost.name}" + ", offloading" * cost.offloads for cost in bars)
    axes.set_yticks(range(len(bars)), list(names))
    axes.set(xticks=[], xlim=(0, 1.15 * max(values)), ylim=(len(bars) - 0.4, -0.6))
    axes.spines["bottom"].set_visible(False)
