"""Tiny untrained transformers with a tokenizer of a few words, saved as a user's folder would be."""

import random

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

WORDS = ["good", "bad", "film", "plot", "slow", "fine", "dull", "fun", "the", "a", "is", "very", "not", "and"]
VOCABULARY = {word: index for index, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", *WORDS])}
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = SIZES | {"vocab_size": len(VOCABULARY), "max_position_embeddings": 24, "initializer_range": 0.2}


def tokenizer(special_tokens=True):
    backend = Tokenizer(models.WordLevel(VOCABULARY, "[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if special_tokens:
        pair = "[CLS] $A [SEP] $B:1 [SEP]:1"
        backend.post_processor = processors.TemplateProcessing("[CLS] $A [SEP]", pair, [("[CLS]", 2), ("[SEP]", 3)])
    names = ["input_ids", *["token_type_ids"] * special_tokens, "attention_mask"]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="[PAD]", unk_token="[UNK]", model_input_names=names
    )


def build(name, **settings):
    torch.manual_seed(0)
    model_class = getattr(transformers, name)
    return model_class(model_class.config_class(**settings)).eval()


def bert(**settings):
    return build("BertForSequenceClassification", **TEXT | {"id2label": {0: "NEGATIVE", 1: "POSITIVE"}} | settings)


def llama(**settings):
    special = {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
    return build(
        "LlamaForCausalLM", **TEXT | special | {"num_key_value_heads": 2, "tie_word_embeddings": True} | settings
    )


def save(model, folder, special_tokens=True):
    model.save_pretrained(folder)
    tokenizer(special_tokens).save_pretrained(folder)
    return f"hf:{folder}"


def sentences(count, seed=0):
    draw = random.Random(seed)
    return [" ".join(draw.choices(WORDS, k=draw.randint(3, 6))) for _ in range(count)]


def tokens(count=4, length=8):
    ids = torch.randint(4, len(VOCABULARY), (count, length), generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
