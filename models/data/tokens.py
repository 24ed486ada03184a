"""Text as a data set of token ids."""

import itertools
import random
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

# Text is tokenised in pieces of these sizes, because the tokenizer's result takes about 100 bytes for each token.
CHUNK_ROWS = 2048
CHUNK_CHARACTERS = 2**21


class Tokens(Dataset[dict[str, Tensor]]):
    """Each sample is a dict of unpadded inputs, with `labels` if there are any. `cut` counts the shortened samples."""

    def __init__(
        self, inputs: Mapping[str, Sequence[np.ndarray]], labels: list[int] | None = None, cut: int = 0
    ) -> None:
        self.inputs, self.cut = inputs, cut
        self.targets = None if labels is None else torch.tensor(labels)

    def __len__(self) -> int:
        return len(self.inputs["input_ids"])

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        sample = {name: torch.from_numpy(rows[index].astype(np.int64)) for name, rows in self.inputs.items()}
        return sample if self.targets is None else sample | {"labels": self.targets[index]}


@dataclass(frozen=True)
class TextEncoder:
    """`inputs` are the names that `forward` takes. `decoder_start` is given if the model's decoder needs an input."""

    tokenizer: Any
    inputs: Collection[str]
    max_length: int
    decoder_start: int | None = None

    def rows(self, texts: Sequence[tuple[str, ...]], labels: list[int] | None = None) -> Tokens:
        """A sample for each text or pair of texts. A decoder gets the last text of a pair, or else the only one."""
        inputs, cut = dict[str, list[np.ndarray]](), 0
        for start in range(0, len(texts), CHUNK_ROWS):
            columns = [list(column) for column in zip(*texts[start : start + CHUNK_ROWS], strict=True)]
            if self.decoder_start is None:
                encoded, is_cut = self._encode(dict(zip(("text", "text_pair"), columns, strict=False)))
            else:
                encoded, is_cut = self._encode({"text": columns[0]})
                target, is_target_cut = self._encode({"text_target": columns[-1]})
                shifted = [[self.decoder_start, *ids[:-1]] for ids in target["input_ids"]]
                encoded |= {"decoder_input_ids": shifted, "decoder_attention_mask": [[1] * len(x) for x in shifted]}
                is_cut |= is_target_cut
            cut += int(is_cut.sum())
            for name in filter(self.inputs.__contains__, encoded):
                inputs.setdefault(name, []).extend(np.array(row, np.int32) for row in encoded[name])
        return Tokens(inputs, labels, cut)

    def blocks(self, text: str, max_samples: int | None = None, seed: int = 0) -> Tokens:
        """Consecutive blocks of `max_length` tokens, each with the special tokens that go around any text.

        Of a text that has more than `max_samples` blocks, only enough randomly chosen pieces are tokenised.
        """
        before, after = self._special_tokens()
        size, pieces, tokenised = self.max_length - len(before) - len(after), list(_pieces(text)), {}
        for index in random.Random(seed).sample(range(len(pieces)), len(pieces)):
            ids = self.tokenizer(pieces[index], add_special_tokens=False, verbose=False)["input_ids"]
            tokenised[index] = np.array(ids, np.int32)
            if max_samples and sum(map(len, tokenised.values())) >= max_samples * size:
                break
        stream = np.concatenate([tokenised[index] for index in sorted(tokenised)])
        body = stream[: len(stream) // size * size].reshape(-1, size)
        start, end = (np.tile(np.array(ids, np.int32), (len(body), 1)) for ids in (before, after))
        blocks = np.hstack([start, body, end])
        inputs: dict[str, Any] = {"input_ids": blocks, "attention_mask": np.broadcast_to(1, blocks.shape)}
        if self.decoder_start is not None:
            inputs["decoder_input_ids"] = np.insert(blocks[:, :-1], 0, self.decoder_start, axis=1)
        return Tokens({name: rows for name, rows in inputs.items() if name in self.inputs})

    def _encode(self, texts: dict[str, list[str]]) -> tuple[dict[str, list[list[int]]], np.ndarray]:
        """The inputs, and which samples were cut. Only those are tokenised twice."""
        encoded = dict(self.tokenizer(**texts, verbose=False))
        is_cut = np.array([len(ids) > self.max_length for ids in encoded["input_ids"]])
        if long := is_cut.nonzero()[0].tolist():
            again = {key: [column[index] for index in long] for key, column in texts.items()}
            for name, rows in self.tokenizer(**again, truncation=True, max_length=self.max_length).items():
                for index, row in zip(long, rows, strict=True):
                    encoded[name][index] = row
        return encoded, is_cut

    def _special_tokens(self) -> tuple[list[int], list[int]]:
        encoded = self.tokenizer("a", return_special_tokens_mask=True)
        pairs = list(zip(encoded["input_ids"], encoded["special_tokens_mask"], strict=True))
        before = [token for token, _ in itertools.takewhile(lambda pair: pair[1], pairs)]
        return before, [token for token, is_special in pairs[len(before) :] if is_special]


def _pieces(text: str) -> Iterator[str]:
    """Pieces of `CHUNK_CHARACTERS` or fewer, which end with a line where the text has line breaks."""
    start = 0
    while start < len(text):
        end = start + CHUNK_CHARACTERS
        end = end if end >= len(text) else text.rfind("\n", start, end) + 1 or end
        yield text[start:end]
        start = end
