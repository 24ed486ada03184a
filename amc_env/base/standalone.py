"""The modules that take the place of dropped sublayers and of a narrowed `nn.MultiheadAttention`.

This file imports only PyTorch, because a Hugging Face export holds a copy of it.
"""

import copy
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Dropped(nn.Module):
    """Returns zeros in the shape of its first input or, with `passes_input`, that input itself.

    If `outputs` is above 0, the result is a tuple of that length, filled up with None. `cache_index` is the place that
    the module `replaced` had in a key-value cache, and `is_cross` says that it attended to an encoder.
    """

    def __init__(
        self,
        replaced: nn.Module,
        outputs: int = 0,
        cache_index: int | None = None,
        passes_input: bool = False,
        is_cross: bool = False,
    ) -> None:
        super().__init__()
        # The calling code may still read the replaced module's settings, or test whether it has a weight.
        settings = {key: value for key, value in vars(replaced).items() if isinstance(value, int | float | str)}
        vars(self).update(dict.fromkeys(replaced._parameters) | settings)
        self.outputs, self.cache_index, self.passes_input = outputs, cache_index, passes_input
        self.is_cross = is_cross

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        given = (*args, *kwargs.values())
        x = next((value for value in given if isinstance(value, Tensor) and value.is_floating_point()), None)
        if x is None:  # the replaced module made something like a position bias, for another that is dropped too
            return None
        for cache in given:
            if self.cache_index is not None and hasattr(cache, "get_seq_length"):
                self._fill_(cache, x)
        result = x if self.passes_input else torch.zeros_like(x)
        return (result, *[None] * (self.outputs - 1)) if self.outputs else result

    def _fill_(self, cache: Any, x: Tensor) -> None:
        """A cache reads the number of past tokens from a layer's keys, so this layer stores one zero for each."""
        keys = x.new_zeros(x.shape[0], 1, x.shape[1], 1)
        if not self.is_cross:
            getattr(cache, "self_attention_cache", cache).update(keys, keys, self.cache_index)
        elif hasattr(cache, "cross_attention_cache") and not cache.is_updated.get(self.cache_index):
            cache.cross_attention_cache.update(keys[:, :, :1], keys[:, :, :1], self.cache_index)
            cache.is_updated[self.cache_index] = True


class NarrowMultiheadAttention(nn.MultiheadAttention):
    """`nn.MultiheadAttention` whose heads together may be narrower than its input."""

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        is_batched, time_first = query.ndim == 3, query.ndim == 3 and not self.batch_first
        projected = (
            x.transpose(0, 1) if time_first else x if is_batched else x[None] for x in self._project(query, key, value)
        )
        q, k, v = (x.unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for x in projected)
        mask = None if attn_mask is None else _additive(attn_mask, q)
        if mask is not None and mask.ndim == 3:
            mask = mask.unflatten(0, (-1, self.num_heads))
        if key_padding_mask is not None:
            padding = _additive(key_padding_mask, q)[..., None, None, :]
            mask = padding if mask is None else mask + padding
        weights = None
        if need_weights:
            scores = (q * self.head_dim**-0.5) @ k.transpose(-1, -2)
            weights = F.dropout((scores if mask is None else scores + mask).softmax(-1), self.dropout, self.training)
            heads, weights = weights @ v, weights.mean(1) if average_attn_weights else weights
            weights = weights if is_batched else weights[0]
        else:
            heads = F.scaled_dot_product_attention(q, k, v, mask, self.dropout * self.training)
        joined = (heads.permute(2, 0, 1, 3) if time_first else heads.transpose(1, 2)).flatten(2)
        return self.out_proj(joined if is_batched else joined[0]), weights

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        if self.in_proj_weight is not None and query is key is value:
            return list(F.linear(query, self.in_proj_weight, self.in_proj_bias).chunk(3, -1))
        separate = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        weights = separate if self.in_proj_weight is None else self.in_proj_weight.chunk(3)
        biases = (None,) * 3 if self.in_proj_bias is None else self.in_proj_bias.chunk(3)
        return list(map(F.linear, (query, key, value), weights, biases))


def _additive(mask: Tensor, like: Tensor) -> Tensor:
    return mask if mask.is_floating_point() else torch.zeros_like(mask, dtype=like.dtype).masked_fill(mask, -torch.inf)


def is_plain_attention(module: nn.Module) -> bool:
    return type(module) is nn.MultiheadAttention and module.bias_k is None and not module.add_zero_attn


def restructure_(model: nn.Module, record: Mapping[str, Any]) -> None:
    """Complete a model whose tensors already have their pruned shapes. `record` is as `origin_of` returns it."""
    modules = dict(model.named_modules())
    for name, sizes in record.get("attributes", {}).items():
        for key, size in sizes.items() if name in modules else ():
            _set_size_(modules[name], key, int(size))
    for name, options in record.get("sublayers", {}).items():
        if name in modules and not isinstance(modules[name], Dropped):
            model.set_submodule(name, Dropped(modules[name], **options))
    for name in record["dropped"]:
        model.set_submodule(name, nn.Identity().train(model.get_submodule(name).training))
    for module in model.modules():
        if isinstance(module, nn.MultiheadAttention):
            module.embed_dim, width = module.out_proj.weight.shape
            module.num_heads = width // module.head_dim
            if is_plain_attention(module) and width != module.embed_dim:
                module.__class__ = NarrowMultiheadAttention
    avoid_fused_kernels_(model)


def avoid_fused_kernels_(model: nn.Module) -> None:
    """PyTorch's fused encoder kernels read a layer's weights directly, and expect all of them at full size."""
    for module in model.modules():
        is_encoder = isinstance(module, nn.TransformerEncoder | nn.TransformerEncoderLayer)
        if is_encoder and any(isinstance(inner, Dropped | NarrowMultiheadAttention) for inner in module.modules()):
            vars(module).update(use_nested_tensor=False, activation_relu_or_gelu=0)


def _set_size_(module: nn.Module, key: str, size: int) -> None:
    """For a key such as "config.heads", the module first gets a copy of the `config` that all layers share."""
    holder_name, _, key = key.rpartition(".")
    holder = copy.copy(vars(module)[holder_name]) if holder_name else module
    if type(vars(holder).get(key)) is int:
        vars(holder)[key] = size
        vars(module).update({holder_name: holder} if holder_name else {})
