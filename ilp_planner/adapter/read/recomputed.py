"""Finds the submodules that a model recomputes, and refuses a plan that counts on more."""

from collections.abc import Sequence

from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointWrapper

from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.problem.matching import ends_alike, unwrapped


def _modules(model: nn.Module) -> dict[str, nn.Module]:
    """Returns the submodules under the paths that they had before any was wrapped."""
    found: dict[str, nn.Module] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        if not isinstance(found.get(plain := unwrapped(path)), CheckpointWrapper):
            found[plain] = module
    return found


def recomputed_by(model: nn.Module) -> tuple[str, ...]:
    return tuple(path for path, m in _modules(model).items() if isinstance(m, CheckpointWrapper))


def check_recomputes(model: nn.Module, points: Sequence[str], source: object) -> None:
    """`points` are the submodules that the plan in `source` takes to be recomputed."""
    modules, wrapped = _modules(model), recomputed_by(model)

    def here(point: str) -> str:
        alike = (path for path in modules if path and ends_alike(path, point))
        return min(alike, key=lambda path: abs(len(path) - len(point)), default=point)

    def is_recomputed(path: str) -> bool:
        if any(not outer or f"{path}.".startswith(f"{outer}.") for outer in wrapped):
            return True
        module = modules.get(path)
        return isinstance(module, nn.ModuleList | nn.ModuleDict) and all(
            is_recomputed(f"{path}.{name}") for name, _ in module.named_children()
        )

    if missing := [path for path in map(here, points) if not is_recomputed(path)]:
        raise InvalidInputError(
            f"The plan in {source} fits only if some submodules are recomputed, and this model "
            f"keeps their activations. First call apply_checkpoints(model, {missing!r})."
        )
