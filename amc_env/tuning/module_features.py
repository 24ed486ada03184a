"""The feature loss of `finetune`, which trains modules without tracing them, and whose teacher may be any network."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from amc_env.data.padding import real_rows
from amc_env.evaluation.task import relative_error
from amc_env.recovery.least_squares import MAX_FAN_IN, damped_cholesky, solve_factored


def last_feature_module(student: nn.Module, teacher: nn.Module, run: Callable[[nn.Module], Any]) -> str | None:
    """The last submodule that returns a feature map before the last layer runs, under the same name in both networks.

    The two maps may differ in the length of one axis, their channels. `run` feeds an example to a network.
    """
    ours, theirs = (_feature_shapes(model, run) for model in (student, teacher))
    for name in reversed(ours):
        axis = len(ours[name]) == len(theirs.get(name, ())) and _channel_axis(ours[name], theirs[name])
        if axis and ours[name][axis] <= MAX_FAN_IN:
            return name
    return None


@contextmanager
def recorded_outputs(model: nn.Module, name: str | None) -> Iterator[list[Tensor]]:
    """A list that receives the outputs of the submodule `name`. It stays empty if `name` is None."""
    outputs: list[Tensor] = []
    with ExitStack() as hooks:
        if name is not None:
            hooks.enter_context(model.get_submodule(name).register_forward_hook(lambda _, __, y: outputs.append(y)))
        yield outputs


def regression_error(ours: Tensor, theirs: Tensor, masks: Sequence[Tensor] = ()) -> Tensor:
    """The relative error with which a ridge regression on this batch predicts their channels from ours.

    Pruning changes the channels' number and order, so they cannot be compared one by one.
    """
    axis = _channel_axis(ours.shape, theirs.shape) or 1
    x, y = (real_rows(each.float(), axis, masks) for each in (ours, theirs))
    x, y = x - x.mean(0), y - y.mean(0)
    with torch.no_grad():  # the error is at a minimum in `matrix`, so its gradient through `matrix` is nearly zero
        if not x.isfinite().all():
            return x.sum()
        matrix = solve_factored(damped_cholesky((x.T @ x / len(x))[None], len(x))[0], (x.T @ y / len(x))[None])
    return relative_error(x @ matrix[0], y)


def _channel_axis(ours: torch.Size, theirs: torch.Size) -> int | None:
    """The one axis whose length differs. If none does: axis 1 of an image, and the shorter axis of a sequence."""
    axes = [axis for axis in range(1, len(ours)) if ours[axis] != theirs[axis]]
    if axes:
        return axes[0] if len(axes) == 1 else None
    return 2 if len(ours) == 3 and ours[2] < ours[1] else 1


def _feature_shapes(model: nn.Module, run: Callable[[nn.Module], Any]) -> dict[str, torch.Size]:
    """The output shapes of the submodules that return a feature map before the last layer runs, in that order."""
    shapes: dict[str, torch.Size] = {}
    before_last_layer: dict[str, torch.Size] = {}

    def record(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        if any(parameter.ndim > 1 for parameter in module.parameters(recurse=False)):
            before_last_layer.clear()
            before_last_layer.update(shapes)
        shapes.pop(name, None)
        is_dense = isinstance(output, Tensor) and output.is_floating_point() and not output.is_nested
        if is_dense and sum(length > 1 for length in output.shape[1:]) > 1:
            shapes[name] = output.shape

    with ExitStack() as hooks, torch.no_grad(), torch.random.fork_rng(devices=[]):
        for name, module in model.named_modules():
            if name and not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_hook(partial(record, name)))
        run(model)
    return before_last_layer
