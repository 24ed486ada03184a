"""Tiny, untrained transformers of many families: each is searched, saved, and loaded again by `from_pretrained`."""

import json
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from agents import search
from amc_env import analyze
from amc_env.base.outputs import output_tensors, plain_output
from amc_env.errors import InputError, first_line
from amc_env.surgery.dry_run import outputs_match

HEADER = ["family", "MACs, %", "groups of heads", "feed-forward groups", "sublayers", "reloads", "seconds"]
BUDGET, SAMPLES, VOCABULARY, LENGTH = 0.6, 96, 96, 12
ENCODER = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = ENCODER | {"vocab_size": VOCABULARY, "pad_token_id": 1}
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 12}
IMAGE = ENCODER | {"image_size": 32, "patch_size": 8}
BOTH = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in (("layers", 2), ("attention_heads", 4))}
BOTH |= {"d_model": 48, "encoder_ffn_dim": 96, "decoder_ffn_dim": 96, "vocab_size": VOCABULARY, "pad_token_id": 1}
# The model's class, its config's settings, and the kinds of input that it takes.
FAMILIES: dict[str, tuple[str, dict[str, Any], str]] = {
    "BERT": ("BertForSequenceClassification", TEXT, "text"),
    "RoBERTa": ("RobertaForSequenceClassification", TEXT, "text"),
    "DistilBERT": ("DistilBertForSequenceClassification", TEXT | {"hidden_dim": 96}, "text"),
    "ELECTRA": ("ElectraForTokenClassification", TEXT | {"embedding_size": 24}, "text"),
    "DeBERTa-v2": (
        "DebertaV2ForSequenceClassification",
        TEXT
        | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 8, "share_att_key": True}
        | {"norm_rel_ebd": "layer_norm", "pooler_hidden_size": 48},
        "text",
    ),
    "ModernBERT": ("ModernBertForSequenceClassification", TEXT, "text"),
    "GPT-2": ("GPT2LMHeadModel", {"n_embd": 48, "n_layer": 2, "n_head": 4, "vocab_size": VOCABULARY}, "text"),
    "GPT-NeoX": ("GPTNeoXForCausalLM", TEXT | {"hidden_size": 64}, "text"),
    "OPT": ("OPTForCausalLM", TEXT | {"ffn_dim": 96, "word_embed_proj_dim": 48}, "text"),
    "Llama": ("LlamaForCausalLM", DECODER, "text"),
    "Mistral": ("MistralForCausalLM", DECODER, "text"),
    "Qwen2": ("Qwen2ForCausalLM", DECODER, "text"),
    "Qwen3": ("Qwen3ForCausalLM", DECODER, "text"),
    "Phi-3": ("Phi3ForCausalLM", TEXT | {"num_key_value_heads": 2}, "text"),
    "Gemma": ("GemmaForCausalLM", DECODER | {"num_key_value_heads": 1}, "text"),
    "Gemma 2": ("Gemma2ForCausalLM", DECODER, "text"),
    "T5": (
        "T5ForConditionalGeneration",
        {"d_model": 48, "d_ff": 96, "d_kv": 12, "num_layers": 2, "num_heads": 4, "vocab_size": VOCABULARY},
        "text decoder",
    ),
    "BART": ("BartForConditionalGeneration", BOTH, "text decoder"),
    "Whisper": (
        "WhisperForConditionalGeneration",
        BOTH | {"num_mel_bins": 8, "max_source_positions": 16},
        "spectrogram decoder",
    ),
    "wav2vec2": (
        "Wav2Vec2ForCTC",
        TEXT
        | {"conv_dim": (16, 16), "conv_stride": (5, 4), "conv_kernel": (10, 4), "mask_time_prob": 0.0}
        | {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 4},
        "sound",
    ),
    "ViT": ("ViTForImageClassification", IMAGE, "image"),
    "DINOv2": ("Dinov2Model", IMAGE, "image"),
    "BEiT": ("BeitForImageClassification", IMAGE | {"use_relative_position_bias": True}, "image"),
    "Swin": (
        "SwinForImageClassification",
        {"image_size": 32, "patch_size": 2, "embed_dim": 24, "depths": [2, 2], "num_heads": [3, 6], "window_size": 4},
        "image",
    ),
    "CLIP": ("CLIPModel", {"text_config": TEXT, "vision_config": IMAGE, "projection_dim": 16}, "text image"),
}


def build(family: str) -> tuple[nn.Module, dict[str, Tensor]]:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    name, settings, kinds = FAMILIES[family]
    model_class = getattr(transformers, name)
    mask = (torch.arange(LENGTH) < torch.randint(LENGTH // 2, LENGTH + 1, (SAMPLES, 1))).long()
    inputs = {
        "text": {"input_ids": torch.randint(3, VOCABULARY, (SAMPLES, LENGTH)), "attention_mask": mask},
        "decoder": {"decoder_input_ids": torch.randint(3, VOCABULARY, (SAMPLES, 7))},
        "spectrogram": {"input_features": torch.randn(SAMPLES, 8, 32)},
        "sound": {"input_values": torch.randn(SAMPLES, 400)},
        "image": {"pixel_values": torch.randn(SAMPLES, 3, 32, 32)},
    }
    model = model_class(model_class.config_class(**settings)).eval()
    return model, {key: value for kind in kinds.split() for key, value in inputs[kind].items()}


def rows() -> Iterator[list[str]]:
    for family in FAMILIES:
        try:
            yield row(family)
        except InputError as error:
            yield [family, f"refused: {first_line(error)[:80]}", *[""] * (len(HEADER) - 2)]


def row(family: str) -> list[str]:
    """A group counts if it can be cut. The search is free to leave it whole."""
    import transformers

    model, data = build(family)
    analysis, start = analyze(model, data), time.perf_counter()
    result = search(model, data, BUDGET, agent="sensitivity", recovery="refit", quiet=True)
    seconds, pruned = time.perf_counter() - start, result.model
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        pruned.save_pretrained(folder)  # type: ignore[operator]
        auto_map = json.loads(Path(folder, "config.json").read_text()).get("auto_map", {})
        names = sorted((name for name in auto_map if name.startswith("AutoModel")), key=len)
        auto_class: Any = getattr(transformers, names[-1]) if names else type(model)  # equal layers need no code
        loaded = auto_class.from_pretrained(folder, trust_remote_code=True)
        reloads = outputs_match(*(output_tensors(plain_output(each(**data))) for each in (pruned, loaded)))
    heads = [group for group in analysis.groups if group.has_heads]
    sublayers = {block.groups[0] for block in analysis.blocks}
    counts = len(heads), len(sublayers - {group.name for group in heads}), len(sublayers)
    share = f"{100 * result.after['macs'] / result.before['macs']:.1f}"
    return [family, share, *map(str, counts), "yes" if reloads else "no", f"{seconds:.0f}"]
