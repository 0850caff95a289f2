"""Does some work on a group's first rank, and gives every rank its outcome, whatever that is."""

import pickle
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import torch.distributed as dist
from torchrec.distributed.planner.types import PlannerError

from ilp_planner.integration.errors import as_planner_errors
from ilp_planner.integration.waiting import keeping_others_waiting, wait_for_first

T = TypeVar("T")


def on_first_rank(work: Callable[[], T], group: Any) -> T:
    """Returns the work's value on every rank, or raises the same `PlannerError` on every rank.

    If the first rank is interrupted, it releases the others before it stops.
    """
    if group.rank() != 0:
        wait_for_first(group)
        value, error, cause = pickle.loads(_broadcast(None, group))
        if error is not None:
            raise error from cause
        return value
    try:
        try:
            with keeping_others_waiting(group), as_planner_errors():
                value = work()
                message = pickle.dumps((value, None, None)) if group.size() > 1 else b""
        except Warning as warning:
            raise PlannerError(f"{type(warning).__name__}: {warning}") from warning
    except PlannerError as error:
        _broadcast(_packed(error, error.__cause__), group)
        raise
    except BaseException as stop:
        words = f"The planning rank was interrupted by {type(stop).__name__}, so there is no plan."
        _broadcast(_packed(PlannerError(words), stop), group)
        raise
    _broadcast(message, group)
    return value


def _broadcast(message: bytes | None, group: Any) -> Any:
    box = [message]
    if group.size() > 1:
        dist.broadcast_object_list(box, dist.get_global_rank(group, 0), group=group)
    return box[0]


def _rebuilt(kind: type[BaseException], args: tuple[Any, ...], fields: dict[str, Any]) -> Any:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(fields)
    return error


def _survives(value: Any, like: object = None) -> bool:
    """Whether the value can be pickled and read back, and then has the text of `like` if given."""
    with suppress(Exception):
        copied = pickle.loads(pickle.dumps(value))
        return like is None or str(copied) == str(like)
    return False


class _Rebuilder:
    """Is unpickled as an error, without a call to that error's constructor."""

    def __init__(self, kind: type, args: tuple[Any, ...], fields: dict[str, Any]) -> None:
        self._parts = kind, args, fields

    def __reduce__(self) -> Any:
        return _rebuilt, self._parts


def _sendable(error: BaseException | None) -> Any:
    """Returns the nearest thing to the error that reaches another process with its message.

    Pickle calls an error's constructor with its `args`, which many constructors do not take. A
    class that cannot be imported is replaced by its nearest base that can.
    """
    if error is None or _survives(error, error):
        return error
    fields = {name: value for name, value in vars(error).items() if _survives(value)}
    kinds = (kind for kind in type(error).__mro__ if issubclass(kind, BaseException))
    tries = (_Rebuilder(k, args, fields) for k in kinds for args in (error.args, (str(error),)))
    return next(one for one in tries if _survives(one, error))


def _packed(error: PlannerError, cause: BaseException | None) -> bytes:
    return pickle.dumps((None, _sendable(error), _sendable(cause)))
