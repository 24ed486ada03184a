import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from amc_env import InputError
from amc_env.data.samples import draw, draw_split

X, Y = torch.arange(1000.0)[:, None], torch.arange(1000) // 200  # sorted by class, as image folders are


class Counting(Dataset):
    def __init__(self):
        self.targets, self.reads = Y.tolist(), 0

    def __len__(self):
        return len(Y)

    def __getitem__(self, index):
        self.reads += 1
        return X[index], self.targets[index]


class Stream(IterableDataset):
    def __iter__(self):
        return zip(X[:10], Y[:10], strict=True)


@pytest.mark.parametrize(
    "data", [(X, Y), (X.numpy(), Y.numpy()), TensorDataset(X, Y), Counting(), DataLoader(Counting(), 32, True)]
)
def test_draws_are_disjoint_balanced_and_seeded(data):
    generator = torch.get_rng_state()
    calibration, validation, _ = draw_split(data, None, 100, 150, seed=0)
    assert calibration.target.bincount().tolist() == [20] * 5 and validation.target.bincount().tolist() == [30] * 5
    assert len(torch.cat([calibration.args[0], validation.args[0]]).unique()) == 250
    assert torch.equal(calibration.target, calibration.args[0][:, 0].long() // 200)
    assert torch.equal(draw_split(data, None, 100, 150, seed=0)[0].args[0], calibration.args[0])
    assert not torch.equal(draw_split(data, None, 100, 150, seed=1)[0].args[0], calibration.args[0])
    assert torch.equal(torch.get_rng_state(), generator)


def test_only_the_samples_needed_are_read():
    data = Counting()
    draw(data, 50, seed=0)
    assert data.reads == 50


def test_too_little_data_is_split_in_proportion():
    assert [len(part) for part in draw_split(Stream(), None, 200, 300, seed=0)[:2]] == [4, 6]


@pytest.mark.parametrize("data", ["folder", (X, Y[:5]), (X[:0], Y[:0]), (X[:1], Y[:1]), None])
def test_bad_data_is_refused(data):
    with pytest.raises(InputError):
        draw_split(data, None, 10, 10, seed=0)


def test_a_draw_stops_at_the_memory_limit(monkeypatch):
    monkeypatch.setattr("amc_env.data.samples.MAX_DRAWN_BYTES", 400)
    assert draw(Counting(), 500, 0).target.bincount().tolist() == [20] * 5
    monkeypatch.setattr("amc_env.data.samples.MAX_DRAWN_BYTES", 40)
    with pytest.raises(InputError, match="--input-size"):
        draw(huge := Counting(), 500, 0)
    assert huge.reads == 1
