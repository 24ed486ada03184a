"""Fingerprints of weights, samples and outputs, by which a resumed run checks that its inputs are unchanged."""

import hashlib
import math
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from amc_env.data.batch import Batch
from amc_env.data.sizes import by_size

TOLERANCE = 0.01


def digest_tensors(tensors: Iterable[Tensor]) -> str:
    summary = hashlib.sha256()
    for tensor in tensors:
        summary.update(str(tuple(tensor.shape)).encode())
        summary.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return summary.hexdigest()[:24]


def digest_weights(model: nn.Module) -> str:
    return digest_tensors(t for t in model.state_dict().values() if torch.is_tensor(t) and t.is_floating_point())


def digest_samples(*batches: Batch) -> str:
    parts = (part for batch in batches for _, part in by_size(batch, len(batch)))
    leaves = tree_leaves([(part.args, part.kwargs, part.target) for part in parts])
    return digest_tensors(filter(torch.is_tensor, leaves))


def has_changed(stored: Sequence[float], measure: Callable[[], Sequence[float]]) -> bool:
    """Whether `measure()` differs from `stored` by more than 1%.

    Computed values need a tolerance, not a digest, because rounding differs between devices. If two calls of `measure`
    disagree, it is random, so a difference proves nothing and the answer is False.
    """
    now = measure()
    is_near = len(now) == len(stored) and math.dist(now, stored) <= TOLERANCE * math.hypot(*stored) + 1e-6
    return not is_near and now == measure()
