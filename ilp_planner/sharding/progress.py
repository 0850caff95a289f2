"""Rank 0's account of what `shard_model` is doing."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from ilp_planner.wording import one_line


def say(words: str) -> None:
    print(f"shard_model: {one_line(words)}", file=sys.stderr, flush=True)


@contextmanager
def quieting_torchrec() -> Iterator[None]:
    """TorchRec warns of each replica that it builds, on every rank, and buries the progress."""
    logger = logging.getLogger("torchrec")
    level = logger.level
    logger.setLevel(level or logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
