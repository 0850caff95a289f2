"""The optimizer of the dense parameters, which trains the replicated tables too."""

from collections.abc import Callable

import torch

from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.wording import suggest

DenseOptimizer = str | Callable[..., torch.optim.Optimizer]
"""A name such as `adam`, or what builds an optimizer from a list of parameters."""

ADAM_STATES = 2
_BY_NAME = {
    name.lower(): kind
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and name != "Optimizer"
}


def builder_of(optimizer: DenseOptimizer) -> Callable[..., torch.optim.Optimizer]:
    if not isinstance(optimizer, str):
        return optimizer
    if (name := optimizer.lower()) not in _BY_NAME:
        raise InvalidInputError(f"There is no optimizer {optimizer!r}. {suggest(name, _BY_NAME)}")
    return _BY_NAME[name]


def state_count(optimizer: DenseOptimizer | None) -> int:
    """Returns how many tensors of a parameter's size it keeps. An unknown one is Adam."""
    if optimizer is None:
        return ADAM_STATES
    build, built = builder_of(optimizer), None
    try:
        with torch.inference_mode(False):
            weight = torch.nn.Parameter(torch.ones(8, 8, device="cpu"))
            weight.grad = torch.ones_like(weight)
            built = build([weight])
            built.step()
    except Exception as error:
        if built and any(group.get("capturable") for group in built.param_groups):
            return ADAM_STATES  # It takes steps only on a GPU.
        raise InvalidInputError(
            f"The dense optimizer {optimizer!r} cannot take a step: {error}. Give a name such as "
            "'adam', or what builds an optimizer from a list of parameters."
        ) from error
    return sum(getattr(one, "shape", None) == weight.shape for one in built.state[weight].values())


def name_of(optimizer: DenseOptimizer) -> str:
    """A file names a user's own optimizer by the common one that keeps as much state."""
    if isinstance(optimizer, str):
        return optimizer
    return ("sgd", "adagrad", "adam")[min(state_count(optimizer), ADAM_STATES)]
