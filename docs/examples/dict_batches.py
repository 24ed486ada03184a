"""Prune a Hugging Face text classifier on a tokenizer's batches, whose lengths differ.

The network here is small and untrained, so that the example runs anywhere. A model from `from_pretrained`, with a
`DataCollatorWithPadding` as the `collate_fn`, is used in the same way.
"""

import sys

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import BatchEncoding, BertConfig, BertForSequenceClassification

from agents import Result, search


def collate(sentences: list[torch.Tensor]) -> BatchEncoding:
    ids = pad_sequence(sentences, batch_first=True)
    return BatchEncoding({"input_ids": ids, "attention_mask": (ids > 0).long()})


def main(out: str) -> Result:
    torch.manual_seed(0)
    config = BertConfig(vocab_size=50, hidden_size=16, intermediate_size=96, num_hidden_layers=1, num_attention_heads=2)
    model = BertForSequenceClassification(config).eval()
    sentences = [torch.randint(1, 50, (4 + index % 9,)) for index in range(200)]
    loader = DataLoader(sentences, batch_size=16, collate_fn=collate)

    result = search(model, loader, budget=0.6, agent="sensitivity", out=out)
    print("MACs", result.before["macs"], "to", result.after["macs"])
    return result


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else "runs/dict-batches")
