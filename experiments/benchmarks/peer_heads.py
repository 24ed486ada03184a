"""Pruning a transformer's heads and feed-forward widths with Torch-Pruning, for comparison."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from amc_env import analyze
from amc_env.analysis.analyze import Analysis
from amc_env.base.outputs import output_tensors, plain_output
from experiments.benchmarks.reference_evaluator import flops

BISECTIONS = 7


def torch_pruning_transformer(model: nn.Module, inputs: Mapping[str, Tensor], budget: float) -> tuple[nn.Module, str]:
    """The pruned copy, and what was pruned. Where Torch-Pruning fails on the heads, it gets the widths alone."""
    analysis = analyze(model, inputs)
    try:
        return _pruned(model, inputs, budget, analysis, with_heads=True), "heads and widths"
    except (RuntimeError, IndexError):
        return _pruned(model, inputs, budget, analysis, with_heads=False), "widths only: it fails on the heads"


def _pruned(
    model: nn.Module, inputs: Mapping[str, Tensor], budget: float, analysis: Analysis, with_heads: bool
) -> nn.Module:
    """Every layer loses the same share of its heads, by their L2 norm, and as many neurons as the budget requires.

    Torch-Pruning must be told which layers make heads and which to leave alone. Our analysis supplies both, and the
    attributes that have to follow the number of heads.
    """
    inner = [group for group in analysis.groups if any(group.name in block.groups for block in analysis.blocks)]
    inner, heads = [group for group in inner if with_heads or not group.has_heads], dict[str, int]()
    for group in (group for group in inner if group.has_heads):
        layers = [analysis.program.channels.producers[name] for name in group.producers]
        size = min(len(layer.ids) for layer in layers) // group.width
        heads |= {name: len(layer.ids) // size for name, layer in zip(group.producers, layers, strict=True)}
    pruned_layers, model = {name for group in inner for name in group.producers}, _with_linears(model)

    def cut(head_ratio: float, ratio: float) -> nn.Module:
        import torch_pruning

        pruned = copy.deepcopy(model).requires_grad_()
        layers = {name: m for name, m in pruned.named_modules() if isinstance(m, nn.Linear | nn.Conv2d | nn.Embedding)}
        torch_pruning.pruner.BasePruner(
            pruned,
            dict(inputs),
            importance=torch_pruning.importance.GroupMagnitudeImportance(p=2),
            pruning_ratio=ratio,
            head_pruning_ratio=head_ratio,
            prune_num_heads=True,
            prune_head_dims=False,
            num_heads={layers[name]: count for name, count in heads.items()},
            ignored_layers=[layer for name, layer in layers.items() if name not in pruned_layers],
            output_transform=lambda output: output_tensors(plain_output(output))[0],
        ).step()
        for name, key in analysis.program.channels.attributes:
            if (first := next((each for each in heads if each.startswith(f"{name}.")), None)) and key != "nf":
                old, module = model.get_submodule(first).out_features, pruned.get_submodule(name)
                setattr(module, key, getattr(module, key) * layers[first].out_features // old)
        return pruned.requires_grad_(False)

    def macs(network: nn.Module) -> int:
        return flops(lambda _: network(**inputs), torch.zeros(0))

    whole, units = macs(model), next((group.width for group in inner if group.has_heads), 1)
    fixed = analysis.costs["macs"]([0 if group in inner else group.width for group in analysis.groups]) / analysis.macs
    head_ratio = round(units * (1 - budget) / (1 - fixed)) / units * with_heads
    low, high = 0.0, 0.99
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        low, high = (low, middle) if macs(cut(head_ratio, middle)) <= budget * whole else (middle, high)
    return cut(head_ratio, high).eval()


def _with_linears(model: nn.Module) -> nn.Module:
    """A copy with a Linear for each of GPT-2's `Conv1D` layers, and no cache. Torch-Pruning follows neither."""
    model = copy.deepcopy(model)
    layer: Any
    if hasattr(model, "config"):
        model.config.use_cache = False  # type: ignore[union-attr]
    for name, layer in list(model.named_modules()):
        if type(layer).__name__ == "Conv1D":
            linear = nn.Linear(*layer.weight.shape)
            linear.load_state_dict({"weight": layer.weight.T, "bias": layer.bias})
            model.set_submodule(name, linear)
    return model
