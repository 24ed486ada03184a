from collections import UserDict

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset

from amc_env import InputError
from amc_env.data.reading import read
from amc_env.data.samples import draw
from amc_env.data.sizes import at_usual_size, by_size

X, Y = torch.arange(12.0).repeat(4, 1).T.contiguous(), torch.arange(12) % 3
MASK = (torch.arange(4) <= torch.arange(12)[:, None] % 3 + 1).long()


def network(forward):
    return type("Network", (nn.Module,), {"forward": forward})()


PLAIN = network(lambda self, x: x + 1)
MASKED = network(
    lambda self, input_ids, attention_mask=None, labels=None: (
        input_ids * (1 if attention_mask is None else attention_mask)
    )
)
WRAPPER = network(lambda self, input_ids, **more: input_ids * more.get("attention_mask", 1))
FIELDS = {"idx": torch.arange(12), "labels": Y, "attention_mask": MASK, "input_ids": X, "offsets": X + 1}


def rows(fields):
    return [{key: value[index].tolist() for key, value in fields.items()} | {"text": "a"} for index in range(12)]


@pytest.mark.parametrize(
    ("model", "data", "names", "has_labels"),
    [
        (MASKED, FIELDS, ["input_ids", "attention_mask"], True),
        (MASKED, UserDict(FIELDS), ["input_ids", "attention_mask"], True),
        (MASKED, rows(FIELDS), ["input_ids", "attention_mask"], True),
        (MASKED, ({"input_ids": X, "attention_mask": MASK}, Y), ["input_ids", "attention_mask"], True),
        (MASKED, (X, MASK), ["input_ids", "attention_mask"], False),
        (MASKED, DataLoader(TensorDataset(X, MASK, Y), 5), ["input_ids", "attention_mask"], True),
        (MASKED, (X, Y), ["input_ids"], True),
        (MASKED, (X, torch.eye(4)[Y]), ["input_ids"], True),
        (WRAPPER, FIELDS, ["input_ids", "attention_mask"], True),
        (PLAIN, {"image": X, "Label": Y, "id": Y + 7}, ["x"], True),
        (PLAIN, TensorDataset(X, torch.eye(3)[Y]), ["x"], True),
        (PLAIN, (X, X / 7), ["x"], False),
        (PLAIN, TensorDataset(X, Y, torch.arange(12)), ["x"], True),
        (PLAIN, [(x, {"boxes": torch.ones(index, 4)}) for index, x in enumerate(X)], ["x"], False),
        (PLAIN, [(x, [{"bbox": [1, 2, 3, 4], "id": 1}] * (index + 1)) for index, x in enumerate(X)], ["x"], False),
        (PLAIN, list(DataLoader(TensorDataset(X, Y), 4)), ["x"], True),
        (PLAIN, list(DataLoader(TensorDataset(X, Y), 6)), ["x"], True),
        (
            network(lambda self, x, attention_mask, kind=None: x),
            ((X, MASK, Y),),
            ["x", "attention_mask", "kind"],
            False,
        ),
        (
            network(lambda self, text, attention_mask=None: text["a"] * attention_mask),
            ({"a": X}, MASK, Y),
            ["a", "attention_mask"],
            True,
        ),
        (PLAIN, zip(X.split(5), Y.split(5), strict=True), ["x"], True),
        (network(lambda self, x, y: x + y), (X, X / 7), ["x", "y"], False),
        (network(lambda self, x, flat=False: x + flat), (X, X / 7), ["x"], False),
        (network(lambda self, batch: batch["a"]["b"]), {"a": {"b": X}, "label": Y}, ["b"], True),
        (network(lambda self, views: views[0] + views[1]), ([X, X], Y), ["views", "views"], True),
    ],
)
def test_every_form_gives_the_inputs_that_forward_takes(model, data, names, has_labels):
    samples = draw(read(data, model), 100, seed=0)
    numbers = samples.tensors[0][:, 0].long()
    assert samples.names == names and sorted(numbers.tolist()) == list(range(12))
    assert torch.equal(samples.target, Y[numbers]) if has_labels else samples.target is None
    assert [valid.tolist() for valid in samples.valid()] == [MASK[numbers].bool().tolist()] * (
        "attention_mask" in names
    )
    assert samples.feed(model).shape == X.shape


@pytest.mark.parametrize(
    "forward", [lambda self, x, hint=None: x if hint is None else x + hint, lambda self, *xs: sum(xs)]
)
def test_an_element_that_may_be_an_input_or_a_target_is_refused(forward):
    with pytest.raises(InputError, match=r"element 2 .* \(\(x1, x2\), y\)"):
        read((X, X / 7), network(forward))
    assert len(draw(read(((X, X / 7),), network(forward)), 4, 0).tensors) == 2


@pytest.mark.parametrize("side", ["right", "left"])
def test_samples_of_different_lengths_come_back_as_given_and_resizing_adds_only_padding(side):
    sentences = [torch.arange(1.0, 3 + index % 7) + 10 * index for index in range(40)]

    def collate(items):
        ids = pad_sequence(items, batch_first=True, padding_side=side)
        return {"input_ids": ids, "attention_mask": (ids > 0).long()}

    def real(batch):
        return sorted(ids[mask].tolist() for ids, mask in zip(batch.tensors[0], batch.valid()[0], strict=True))

    samples = draw(read([collate(sentences[start : start + 3]) for start in range(0, 40, 3)], MASKED), 100, 0)
    expected, usual = [sentence.tolist() for sentence in sentences], at_usual_size(samples)
    assert sorted(each for _, part in by_size(samples, 4) for each in real(part)) == expected
    assert real(usual) == expected and usual.valid()[0][:, 0 if side == "right" else -1].all()


@pytest.mark.parametrize("count", [2, 3])
def test_a_detectors_list_is_one_image_for_each_sample_even_if_it_is_as_long_as_they_have_channels(count):
    model = network(lambda self, images, targets=None: [{"size": torch.tensor(x.shape)} for x in images])
    scenes = [(torch.rand(3, 4 + index % 2, 4), {"boxes": torch.ones(index, 4)}) for index in range(count)]
    loader = DataLoader(scenes, count, collate_fn=lambda items: tuple(zip(*items, strict=True)))
    for data in (loader, list(loader)):
        parts = [part.feed(model) for _, part in by_size(draw(read(data, model), 10, 0), 8)]
        assert sorted(each["size"].tolist() for part in parts for each in part) == sorted(
            list(x.shape) for x, _ in scenes
        )


def test_time_first_batches_are_refused_rather_than_cut_along_time():
    with pytest.raises(InputError, match="batch first"):
        read(DataLoader(list(X), 4, collate_fn=pad_sequence), PLAIN)


def test_lengths_mark_padding_even_if_no_sample_is_full_and_leading_zeros_mark_nothing():
    lengths = draw(read(TensorDataset(X, MASK[:, 1:].sum(1), Y), network(lambda self, x, lengths: x)), 12, 0)
    assert torch.equal(lengths.valid()[0].sum(1), lengths.args[1])
    assert not draw(read((X, 1 - MASK), network(lambda self, x, mask: x)), 12, 0).masks
