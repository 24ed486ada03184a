"""The default learning rate of a fine-tuning."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from amc_env.data.batch import Batch
from amc_env.graph.export import run_example

# At the usual rate, training takes a transformer further from its original than its refit was.
USUAL_RATE, TRANSFORMER_RATE = 0.01, 0.001


class _AttentionWatcher(TorchFunctionMode):
    has_seen = False

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, result = getattr(func, "__name__", ""), func(*args, **kwargs or {})
        is_softmax_of_heads = name == "softmax" and isinstance(result, Tensor) and result.ndim > 2
        self.has_seen |= is_softmax_of_heads or name in ("scaled_dot_product_attention", "multi_head_attention_forward")
        return result


def is_mostly_linear(weights: Iterable[Tensor]) -> bool:
    """Whether more of the weights are in matrices than in convolutions' kernels."""
    return sum(weight.numel() * (1 if weight.ndim == 2 else -1) for weight in weights if weight.ndim > 1) > 0


def default_learning_rate(model: nn.Module, example: Batch) -> float:
    """A transformer is a network that runs an attention, and has most of its weights outside convolutions."""
    if not is_mostly_linear(model.parameters()):
        return USUAL_RATE
    with _AttentionWatcher() as watcher:
        run_example(model, example)
    return TRANSFORMER_RATE if watcher.has_seen else USUAL_RATE
