"""What a table's ids are like, whether that was measured or typed by hand."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.problem.validation import require_number, require_whole

MOST_PARTS = 2**16
_SHARE, _RATIO = (1e-12, 1 + 1e-9), (1.0, 1e9)
_SHORT = 8
"""A longer list is shown by its length."""


@dataclass(frozen=True, repr=False)
class TableTraffic:
    """What a table's ids are like. What is left out is taken to be as TorchRec assumes.

    Attributes:
        distinct_share: The distinct ids in one rank's batch, over all of its ids. Without it,
            dedup saves no memory, and a profile takes ids to be spread evenly over the rows.
        row_skew: The ids of the busiest row shard, over the mean. That is taken to be the first
            shard, as it is when ids are sorted by frequency.
        peak_ratio: The ids of the largest batch, over the mean. Buffers are for that batch. A
            smaller batch size varies more, by the root of the ratio of the sizes.
        batch_size: The batch that these figures are for. The default is the planner's.
        pooling_factors: Each feature's mean ids in a sample, for a table whose constraint has none.
            Your own enumerator and the plug-ins go only by the constraint.
        distinct_shares: Other batch sizes' distinct shares, as `{4096: 0.01}`. Without them, the
            share falls as under a power law.
        row_shares: The shares of the ids that fall in equal parts of the rows, in their order.
            They take the place of `row_skew`.
        distinct_row_shares: The same for a batch's distinct ids, which are spread more evenly.
        variable_batches: Its features come with batch sizes of their own, as `batch_sizes` in a
            constraint declares.
        int64_lengths: Its lengths come in int64, so no all-to-all is too large for them.
        live_rows: The most rows that a virtual table will hold, on all ranks together.
    """

    distinct_share: float | None = None
    row_skew: float | None = None
    peak_ratio: float | None = None
    batch_size: int | None = None
    pooling_factors: tuple[float, ...] = ()
    distinct_shares: tuple[tuple[int, float], ...] = ()
    row_shares: tuple[float, ...] = ()
    distinct_row_shares: tuple[float, ...] = ()
    variable_batches: bool = False
    int64_lengths: bool = False
    live_rows: int | None = None

    def __post_init__(self) -> None:
        found: dict[str, Any] = {
            name: _number(name, getattr(self, name), *limits)
            for name, limits in (
                ("distinct_share", _SHARE),
                ("row_skew", _RATIO),
                ("peak_ratio", _RATIO),
            )
            if getattr(self, name) is not None
        }
        for name in ("batch_size", "live_rows"):
            if getattr(self, name) is not None:
                found[name] = _size(name, getattr(self, name))
        for name in ("pooling_factors", "row_shares", "distinct_row_shares"):
            given = _listed(name, getattr(self, name))
            found[name] = tuple(_number(name, one, 0, 1e18) for one in given)
            if given and "shares" in name and not any(found[name]):
                raise InvalidInputError(f"TableTraffic.{name} are all 0. Give some rows a share.")
        found["distinct_shares"] = _pairs(self.distinct_shares)
        if found["distinct_shares"] and self.distinct_share is None:
            raise InvalidInputError("TableTraffic.distinct_shares needs a distinct_share as well.")
        for name, value in found.items():
            object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        def shown(value: Any) -> str:
            is_long = isinstance(value, tuple) and len(value) > _SHORT
            return f"<{len(value)} of them>" if is_long else repr(value)

        given = ((f.name, getattr(self, f.name), f.default) for f in fields(self))
        words = (f"{name}={shown(value)}" for name, value, default in given if value != default)
        return f"TableTraffic({', '.join(words)})"

    @property
    def is_uneven(self) -> bool:
        """Whether it says that some row shards get more ids than others."""
        return bool(self.row_shares or self.distinct_row_shares or (self.row_skew or 1) > 1)


def _number(name: str, value: Any, low: float, below: float) -> float:
    if (low, below) == _SHARE and isinstance(value, int | float) and not low <= value <= 1:
        raise InvalidInputError(
            f"TableTraffic.{name} must be above 0 and at most 1, as 0.024 is, not {value!r}."
        )
    require_number(f"TableTraffic.{name}", value, low, below)
    return float(value)


def _size(name: str, value: Any) -> int:
    value = int(value) if isinstance(value, float) and value.is_integer() else value
    require_whole(f"TableTraffic.{name}", value, 1, 2**60)
    return int(value)


def _listed(name: str, given: Any) -> list[Any]:
    given = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise InvalidInputError(f"TableTraffic.{name} must be a list, not {given!r}.")
    if len(listed := list(given)) > MOST_PARTS:
        raise InvalidInputError(
            f"TableTraffic.{name} has {len(listed):,} values, and the limit is {MOST_PARTS:,}. "
            "Add up neighbouring ones."
        )
    return listed


def _pairs(given: Any) -> tuple[tuple[int, float], ...]:
    name = "distinct_shares"
    pairs = _listed(name, given.items() if isinstance(given, Mapping) else given)
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        raise InvalidInputError(f"TableTraffic.{name} must be like {{4096: 0.1}}, not {given!r}.")
    found = {_size(name, size): _number(name, share, *_SHARE) for size, share in pairs}
    return tuple(sorted(found.items()))


NO_TRAFFIC = TableTraffic()
