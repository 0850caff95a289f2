"""Lets ranks wait for the first one in the group's store, for as long as that one is at work.

NCCL aborts a rank that waits in a collective for ten minutes, and planning may take longer.
"""

import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

from ilp_planner.adapter import compat

_BEAT_SECONDS = 1.0
_SILENT_SECONDS = 60.0
"""After so long a silence, ranks go on to the collective, which tells whether the first is dead."""
_DONE = 2**40
"""The first rank adds 1 to a counter for each beat, and this when it is done."""


def _meet(group: Any) -> tuple[dist.Store, str]:
    """Agrees on a new key. After this, the others know that the first rank has started."""
    box = [f"ilp_planner/{uuid.uuid4().hex}"]
    dist.broadcast_object_list(box, dist.get_global_rank(group, 0), group=group)
    return compat.store_of(group), box[0]


@contextmanager
def keeping_others_waiting(group: Any) -> Iterator[None]:
    """The first rank works within this, while each other one calls `wait_for_first`."""
    if group.size() == 1:
        yield
        return
    (store, key), done = _meet(group), threading.Event()

    def beat() -> None:
        while not done.wait(_BEAT_SECONDS):
            store.add(key, 1)

    threading.Thread(target=beat, daemon=True).start()
    try:
        yield
    finally:
        done.set()
        store.add(key, _DONE)


def wait_for_first(group: Any) -> None:
    """It polls, since a blocking wait would hold the store's connection from NCCL's own threads."""
    store, key = _meet(group)
    start = heard = time.monotonic()
    beats = 0
    while beats < _DONE and (now := time.monotonic()) - heard < _SILENT_SECONDS:
        time.sleep(min(_BEAT_SECONDS, 0.001 + (now - start) / 10))
        if (count := store.add(key, 0)) != beats:
            beats, heard = count, time.monotonic()
