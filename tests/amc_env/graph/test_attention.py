"""Cutting heads and dropping sublayers, compared with zeroing their columns in the output projection."""

import copy
import pickle

import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode
from torchvision.models import VisionTransformer

from amc_env import analyze, load_pruned, prune
from amc_env.base.standalone import NarrowMultiheadAttention
from amc_env.deploy.weights import save_pruned
from amc_env.surgery.module import cut_module

SIZES = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = SIZES | {"vocab_size": 30, "pad_token_id": 1, "initializer_range": 0.3}
IDS = torch.randint(3, 30, (2, 7), generator=torch.Generator().manual_seed(0))
TOKENS = {"input_ids": IDS, "attention_mask": torch.tensor([[1] * 7, [1] * 5 + [0] * 2])}
IMAGES = torch.randn(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))


def built(name, **settings):
    model_class = getattr(hf, name)
    return model_class(model_class.config_class(**settings))


class Einsum(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads, self.qkv, self.out = 4, nn.Linear(24, 72), nn.Linear(24, 24)

    def forward(self, x):
        q, k, v = (each.unflatten(-1, (self.heads, -1)) for each in self.qkv(x).chunk(3, -1))
        weights = torch.einsum("bihd,bjhd->bhij", q, k).softmax(-1)
        return self.out(torch.einsum("bhij,bjhd->bihd", weights, v).flatten(2))


class Residual(nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.embedding, self.norm, self.attention = nn.Embedding(30, 24), nn.LayerNorm(24), attention

    def forward(self, input_ids):
        x = self.embedding(input_ids)
        return x + self.attention(self.norm(x))


class Builtin(nn.Module):
    def __init__(self, batch_first):
        super().__init__()
        self.embedding, self.order = nn.Embedding(30, 24), (0, 1, 2) if batch_first else (1, 0, 2)
        self.encoder = nn.TransformerEncoderLayer(24, 4, 40, batch_first=batch_first)
        self.decoder = nn.TransformerDecoderLayer(24, 4, 40, batch_first=batch_first)

    def forward(self, input_ids, attention_mask):
        x, padding = self.embedding(input_ids).permute(self.order), attention_mask == 0
        memory = self.encoder(x, src_key_padding_mask=padding)
        return self.decoder(x, memory, memory_key_padding_mask=padding).permute(self.order)


RELATIVE = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 4}
T5 = {"d_model": 24, "d_ff": 40, "d_kv": 6, "num_layers": 2, "num_heads": 4, "vocab_size": 30}
SWIN = {"image_size": 16, "patch_size": 2, "embed_dim": 24, "depths": [2], "num_heads": [4], "window_size": 4}
# A network, its inputs, its number of groups of heads, and how many of those can be dropped.
CASES = {
    "separate, norm after": (lambda: built("BertModel", **TEXT), TOKENS, 2, 2),
    "written out": (lambda: built("BertModel", **TEXT, attn_implementation="eager"), TOKENS, 2, 2),
    "fused, addmm": (lambda: built("GPT2LMHeadModel", **TEXT), TOKENS, 2, 2),
    "grouped queries, rotary": (lambda: built("LlamaForCausalLM", **TEXT, num_key_value_heads=2), TOKENS, 2, 2),
    "one key": (lambda: built("LlamaForCausalLM", **TEXT, num_key_value_heads=1), TOKENS, 2, 2),
    "sizes in the config": (lambda: built("Phi3ForCausalLM", **TEXT, num_key_value_heads=2), TOKENS, 2, 2),
    "merged with the batch": (lambda: built("DebertaV2Model", **TEXT, **RELATIVE), TOKENS, 2, 2),
    "shared bias": (lambda: built("T5Model", **T5), TOKENS | {"decoder_input_ids": IDS[:, :4]}, 3, 0),
    "windows": (lambda: built("SwinModel", **SWIN), {"pixel_values": IMAGES}, 2, 2),
    "einsum": (lambda: Residual(Einsum()), {"input_ids": IDS}, 1, 1),
    "PyTorch's layers": (lambda: Builtin(True), TOKENS, 3, 3),
    "PyTorch's layers, time first": (lambda: Builtin(False), TOKENS, 3, 3),
}


def randomised(build):
    torch.manual_seed(0)
    model = build().eval()
    for vector in (parameter for parameter in model.parameters() if parameter.ndim == 1):
        vector.data += 0.1 * torch.randn_like(vector)
    return model


@torch.no_grad()
def first_output(model, inputs):
    output = model(**inputs)
    return output if torch.is_tensor(output) else next(iter(output.values()))


def counted_macs(model, inputs):
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(**inputs)
    return counter.get_total_flops() // 4


def mask_(model, analysis, group, kept):
    """Zero the output projections' weights for the heads or neurons that are not kept, and the bias if none is."""
    for layer in analysis.program.consumers(group):
        projection = model.get_submodule(layer.name)
        weight = projection.weight.data if isinstance(projection, nn.Linear) else projection.weight.data.T
        weight.unflatten(1, (group.width, -1))[:, [unit for unit in range(group.width) if unit not in kept]] = 0
        if not kept and projection.bias is not None:
            projection.bias.data.zero_()


@pytest.mark.parametrize("case", CASES)
def test_cutting_equals_masking_and_costs_are_exact(case, tmp_path):
    build, inputs, head_groups, droppable = CASES[case]
    model = randomised(build)
    analysis = analyze(model, inputs)
    heads, gates = [g for g in analysis.groups if g.has_heads], {block.groups[0] for block in analysis.blocks}
    assert (len(heads), sum(group.name in gates for group in heads)) == (head_groups, droppable)

    orders = {group.name: torch.arange(group.width).flip(0) for group in analysis.groups}
    neurons = [group for group in analysis.groups if group.name in gates and not group.has_heads]
    cut = {group: group.width - 1 for group in heads}
    for widths in (cut, cut | dict.fromkeys([*heads[: min(droppable, 1)], *neurons[-1:]], 0)):
        levels, masked = [widths.get(group, group.width) for group in analysis.groups], copy.deepcopy(model)
        plan = analysis.plan(levels, orders)
        pruned = cut_module(model, analysis.program, analysis.program.select(plan))
        for group in widths:
            mask_(masked, analysis, group, plan.kept[group.name])
        assert (first_output(masked, inputs) - first_output(model, inputs)).abs().max() > 1e-2
        torch.testing.assert_close(first_output(pruned, inputs), first_output(masked, inputs), atol=1e-4, rtol=1e-4)
        assert analysis.costs["macs"](levels) == counted_macs(pruned, inputs)
        assert analysis.costs["params"](levels) == sum(parameter.numel() for parameter in pruned.parameters())

    save_pruned(tmp_path / "pruned.safetensors", pruned, model, {})
    for loaded in (load_pruned(build().eval(), tmp_path), pickle.loads(pickle.dumps(pruned))):
        assert type(loaded) is type(model)
        assert first_output(loaded, inputs).equal(first_output(pruned, inputs))


def gpt_neo():
    return built("GPTNeoForCausalLM", **TEXT, attention_types=[[["global"], 2]], num_layers=2, num_heads=4)


@pytest.mark.parametrize("build", [CASES["fused, addmm"][0], CASES["grouped queries, rotary"][0], gpt_neo])
def test_generating_needs_no_first_attention_for_its_cache(build):
    model = randomised(build)
    first, second = (group.name for group in analyze(model, TOKENS).groups if group.has_heads)
    pruned = prune(model, TOKENS, {first: 0, second: 0.5})
    prompt = {"input_ids": IDS, "attention_mask": TOKENS["attention_mask"].flip(1)}
    options = {"max_new_tokens": 6, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    cached, plain = (pruned.generate(**prompt, **options, use_cache=cache) for cache in (True, False))
    assert cached.sequences.equal(plain.sequences)
    torch.testing.assert_close(cached.logits, plain.logits, atol=1e-4, rtol=1e-4)


def test_a_dropped_cross_attention_keeps_its_place_in_the_cache():
    sizes = {f"{side}_{key}": 2 for side in ("encoder", "decoder") for key in ("attention_heads", "ffn_dim")}
    model = randomised(
        lambda: built("BartModel", **sizes, d_model=8, encoder_layers=1, decoder_layers=1, vocab_size=30)
    )
    inputs = TOKENS | {"decoder_input_ids": IDS}
    cache = prune(model, inputs, {"decoder.layers.0.encoder_attn.q_proj": 0})(**inputs).past_key_values
    assert (cache.self_attention_cache.get_seq_length(), cache.cross_attention_cache.get_seq_length()) == (7, 1)


def test_a_list_for_the_first_analysis_leaves_the_attention_and_its_input_whole():
    model = nn.Sequential(
        nn.Embedding(30, 24), nn.TransformerEncoderLayer(24, 4, 40, batch_first=True), nn.Linear(24, 2)
    )
    layer = prune(model.eval(), IDS, [0.5])[1]
    assert (layer.linear1.weight.shape, layer.self_attn.in_proj_weight.shape) == ((20, 24), (72, 24))


def test_a_ratio_of_zero_in_a_list_without_heads_still_drops_the_whole_layer():
    model, layer = VisionTransformer(16, 8, 2, 4, 24, 40).eval(), "encoder.layers.encoder_layer_0"
    assert isinstance(prune(model, IMAGES, {f"{layer}.mlp.0": 0}).get_submodule(layer), nn.Identity)
    pruned = prune(model, IMAGES, {f"{layer}.mlp.0": 0, f"{layer}.self_attention.in_proj_weight": 1})
    assert {name.split(".")[0] for name, _ in pruned.get_submodule(layer).named_parameters()} == {
        "ln_1",
        "self_attention",
    }


def test_a_whole_layer_with_its_norms_after_equals_a_shorter_stack():
    model = randomised(CASES["separate, norm after"][0])
    analysis = analyze(model, TOKENS).with_whole_layers()
    assert [block.name for block in analysis.blocks] == ["encoder.layer.0", "encoder.layer.1"]
    levels = [group.width * (group.name not in analysis.blocks[0].groups) for group in analysis.groups]
    del model.encoder.layer[0]
    torch.testing.assert_close(first_output(analysis.dummy_model(levels), TOKENS), first_output(model, TOKENS))
    assert analysis.costs["macs"](levels) == counted_macs(model, TOKENS)


def test_heads_whose_size_follows_the_input_are_locked_with_a_remedy():
    class FromInput(Einsum):
        def forward(self, x):
            q, k, v = self.qkv(x).view(*x.shape[:2], 3, 4, x.shape[2] // 4).permute(2, 0, 3, 1, 4)
            return self.out(((q @ k.mT).softmax(-1) @ v).transpose(1, 2).reshape(x.shape))

    (heads,) = (group for group in analyze(Residual(FromInput()).eval(), IDS).locked if group.has_heads)
    assert "reshape with -1" in heads.lock


@pytest.mark.parametrize("shape", [(5, 8), (2, 5, 8)])
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("options", [{}, {"need_weights": False}, {"average_attn_weights": False}])
def test_the_narrow_attention_equals_pytorchs_at_full_width(shape, batch_first, options):
    torch.manual_seed(0)
    original = nn.MultiheadAttention(8, 2, batch_first=batch_first).eval()
    narrow = copy.deepcopy(original)
    narrow.__class__ = NarrowMultiheadAttention
    x, memory = (each.transpose(0, -2) if not batch_first else each for each in torch.randn(2, *shape))
    masks = {"attn_mask": torch.randn(2 * (len(shape) - 1), 5, 5), "key_padding_mask": torch.randn(shape[:-1])}
    for inputs in ((x, x, x), (x, memory, memory)):
        torch.testing.assert_close(narrow(*inputs, **masks, **options), original(*inputs, **masks, **options))
