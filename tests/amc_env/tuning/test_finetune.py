import copy
import json

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, SubsetRandomSampler, TensorDataset

from amc_env import InputError, analyze, finetune, load_pruned, prune
from amc_env.data.batch import Batch
from amc_env.data.training_set import TrainingSet
from amc_env.evaluation.evaluation_set import EvaluationSet
from amc_env.tuning.augmentation import Augmentation, choose_augmentation
from amc_env.tuning.checkpoint import TrainingCheckpoint
from tests.networks import Net, blobs, conv, counted_params, deep_resnet, images, small_resnet

pytestmark = pytest.mark.usefixtures("one_size_programs")
QUICK = {"batch_size": 32, "quiet": True}


@pytest.fixture(scope="module")
def cut(trained):
    return prune(trained, images(2), 0.3)


@torch.no_grad()
def error(model, teacher, x):
    return float((model(x) - teacher(x)).square().mean())


def log(folder):
    return [json.loads(line) for line in (folder / "epochs.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("kind", ["labels", "no labels", "no teacher"])
def test_finetune_recovers_accuracy_and_leaves_its_arguments_unchanged(kind, cut, trained, data):
    states, generator = copy.deepcopy([cut.state_dict(), trained.state_dict()]), torch.get_rng_state()
    tuned = finetune(
        cut, data[0] if kind == "no labels" else data, None if kind == "no teacher" else trained, 6, **QUICK
    )
    assert torch.equal(generator, torch.get_rng_state())
    torch.testing.assert_close([cut.state_dict(), trained.state_dict()], states, atol=0, rtol=0)
    x, y = blobs(400, seed=7)
    before, after = (float((model(x).argmax(1) == y).float().mean()) for model in (cut, tuned))
    assert before < 0.8 and after > 0.9 and not tuned.training and type(tuned) is type(cut)


def test_the_best_epoch_is_returned_and_never_a_worse_one(cut, trained, data, tmp_path):
    seen, scores = [], iter([0.5, 0.4, 0.9, 0.7, 0.5, 0.1, 0.2])

    def evaluate(model):
        seen.append(model.state_dict())
        return next(scores)

    tuned = finetune(cut, data, trained, 3, evaluate=evaluate, out=tmp_path, **QUICK)
    torch.testing.assert_close(tuned.state_dict(), seen[2], atol=0, rtol=0)
    torch.testing.assert_close(load_pruned(small_resnet(), tmp_path).state_dict(), seen[2], atol=0, rtol=0)
    unchanged = finetune(cut, data, trained, 2, evaluate=evaluate, **QUICK)
    torch.testing.assert_close(unchanged.state_dict(), cut.state_dict(), atol=0, rtol=0)


def test_a_nan_stops_training_with_the_last_good_weights(cut, trained, data, tmp_path):
    class TurnsNaN(Dataset):
        reads = 0

        def __len__(self):
            return 400

        def __getitem__(self, index):
            self.reads += 1
            return data[0][index] * (float("nan") if self.reads > 1220 else 1), data[1][index]

    with pytest.warns(RuntimeWarning, match="nan in epoch 3"):
        tuned = finetune(cut, TurnsNaN(), trained, 5, out=tmp_path, **QUICK)
    assert len(log(tmp_path)) == 3 and error(tuned, trained, data[0]) < error(cut, trained, data[0])


def test_held_out_samples_are_never_trained_on_whatever_the_data():
    x, y = torch.arange(100.0)[:, None], torch.arange(100) % 4

    class Stream(IterableDataset):
        def __iter__(self):
            return zip(x, y, strict=True)

    for data in ((x, y), x, TensorDataset(x, y), DataLoader(TensorDataset(x, y), 7, shuffle=True), Stream()):
        training_set, held = TrainingSet.of(data, seed=0).hold_out(12)
        trained_on = torch.cat([batch.args[0] for batch in training_set.shuffled(5)])
        assert len(held) == 12 and sorted(torch.cat([trained_on, held.args[0]]).flatten().tolist()) == list(range(100))


def test_the_held_out_samples_are_stratified_by_class():
    y = torch.tensor([0] * 900 + [1] * 70 + [2] * 30)
    assert TrainingSet.of((y[:, None], y), seed=0).hold_out(500)[1].target.bincount().tolist() == [180, 14, 6]


def test_a_samplers_subset_is_read_each_epoch_and_a_truncated_stream_warns(monkeypatch):
    x = torch.arange(100.0)[:, None]
    training_set = TrainingSet.of(DataLoader(TensorDataset(x), 7, sampler=SubsetRandomSampler(range(30))), seed=0)
    x += 1000
    assert sorted(torch.cat([batch.args[0] for batch in training_set.shuffled(5)]).flatten().tolist()) == list(
        range(1000, 1030)
    )
    monkeypatch.setattr("amc_env.data.samples.MAX_DRAWN_BYTES", 4 * 70)
    with pytest.warns(RuntimeWarning, match="first 70 samples"):
        TrainingSet.of(DataLoader(TensorDataset(x.view(10, 10, 1)), None), seed=0)


def test_resuming_with_other_training_samples_but_the_same_validation_is_refused(cut, trained, data, tmp_path):
    options, other = {"validation": blobs(32, seed=4), "resume": tmp_path, **QUICK}, data[0].clone()
    finetune(cut, data, trained, 1, **options)
    other[200] = 0
    with pytest.raises(InputError, match="other data"):
        finetune(cut, (other, data[1]), trained, 1, **options)


def test_a_metric_that_turns_nan_keeps_the_best_and_wrong_labels_warn(cut, trained, data):
    scores = iter([0.1, 0.5, float("nan")])
    with pytest.warns(RuntimeWarning, match="epoch 1 is kept"), pytest.warns(RuntimeWarning, match="run from 5 to 8"):
        finetune(cut, (data[0], data[1] + 5), trained, 3, evaluate=lambda model: next(scores), **QUICK)


def test_scalar_outputs_sparse_embeddings_and_recurrent_dropout(tmp_path, monkeypatch):
    # The feature loss is a damped regression, which is above 0 even for equal networks.
    monkeypatch.setattr("amc_env.tuning.student.last_feature_module", lambda *given: None)

    def forward(self, tokens):
        hidden = self.recurrent(self.table(tokens))[0][:, -1]
        return self.last(hidden), hidden.abs().mean()

    recurrent = nn.LSTM(8, 8, 2, batch_first=True, dropout=0.9)
    model = Net(forward, table=nn.Embedding(20, 8, sparse=True), recurrent=recurrent, last=nn.Linear(8, 3)).eval()
    options = {"learning_rate": 1e-9, "precision": "float32", "out": tmp_path, **QUICK}
    tuned = finetune(model, torch.randint(20, (64, 5)), model, 1, **options)
    assert log(tmp_path)[1]["loss"] < 1e-9 and tuned.table.sparse and tuned.recurrent.dropout == 0.9


@pytest.mark.parametrize("is_symmetric", [True, False])
def test_images_are_mirrored_only_if_that_keeps_their_class(is_symmetric):
    def teacher(x):
        halves = x.chunk(2, 2 if is_symmetric else 3)
        return torch.stack([half.mean((1, 2, 3)) for half in halves], 1)

    x = torch.randn(64, 1, 2, 2).repeat_interleave(8, 2).repeat_interleave(8, 3)
    validation = EvaluationSet.build(teacher, Batch((x,), target=teacher(x).argmax(1)), 64)
    assert choose_augmentation("auto", teacher, validation, False) == Augmentation(1 / 8, is_symmetric)
    table = EvaluationSet.build(torch.positive, Batch((torch.randn(8, 3),)), 8)
    assert choose_augmentation("auto", torch.positive, table, True) == Augmentation()


def test_gradual_pruning_shrinks_the_network_over_epochs_and_drops_blocks(tmp_path):
    model, x = deep_resnet(2), images(200)
    ratios = {group.name: 0.4 for group in analyze(model, x).groups} | {"2.conv1": 0}
    pruned = prune(model, x, ratios)
    tuned = finetune(pruned, x, model, 10, gradual=True, out=tmp_path, **QUICK)
    sizes = [row["params"] for row in log(tmp_path)]
    assert counted_params(model) > sizes[1] > sizes[2] > sizes[3] == sizes[-1] == counted_params(pruned)
    assert [row["final_size"] for row in log(tmp_path)[:4]] == [True, False, False, True]
    assert isinstance(tuned[2], nn.Identity) and error(tuned, model, x) < 0.5 * error(pruned, model, x)


@pytest.mark.parametrize("kind", ["one cut", "gradual", "sparse"])
def test_a_resumed_fine_tuning_ends_as_if_never_stopped(kind, cut, trained, data, tmp_path, monkeypatch):
    pruned = prune(trained, data[0], 0.2, data=data[0][:4], granularity="1x1") if kind == "sparse" else cut
    options, write = {"gradual": kind != "one cut", **QUICK}, TrainingCheckpoint.write
    uninterrupted = finetune(pruned, data, trained, 5, out=tmp_path / "uninterrupted", **options)

    def write_and_die(*arguments):
        write(*arguments)
        raise SystemExit

    with monkeypatch.context() as patch:
        patch.setattr(TrainingCheckpoint, "write", write_and_die)
        for _ in range(2):
            with pytest.raises(SystemExit):
                finetune(pruned, data, trained, 5, resume=tmp_path / "stopped", **options)
    with pytest.raises(InputError, match="other data"):
        finetune(pruned, blobs(400, seed=5), trained, 5, resume=tmp_path / "stopped", **options)
    with pytest.raises(InputError, match="batch_size 32, not 16"):
        finetune(pruned, data, trained, 5, resume=tmp_path / "stopped", **options | {"batch_size": 16})
    with pytest.raises(InputError, match="or the metric"):
        finetune(pruned, data, trained, 5, resume=tmp_path / "stopped", evaluate=lambda model: 9, **options)
    resumed = finetune(pruned, data, trained, 5, resume=tmp_path / "stopped", **options)
    assert log(tmp_path / "stopped") == log(tmp_path / "uninterrupted")
    torch.testing.assert_close(resumed.state_dict(), uninterrupted.state_dict(), atol=0, rtol=0)


def test_views_two_inputs_dense_outputs_and_half_precision():
    def forward(self, x, extra):
        features = self.second(self.first(x).relu())
        return {"map": features, "sum": self.last(features.view(x.shape[0], -1)) + extra}

    model = Net(forward, first=conv(3, 16), second=conv(16, 2), last=nn.Linear(128, 1)).eval()
    inputs = images(200), torch.randn(200, 1)
    pruned = prune(model, inputs, {"first": 0.5}).half().requires_grad_(False)
    tuned = finetune(pruned, (inputs,), model, 8, **QUICK)
    assert tuned.first.weight.dtype == torch.half and not tuned.first.weight.requires_grad
    before, after = ((m.float()(*inputs)["map"] - model(*inputs)["map"]).square().mean() for m in (pruned, tuned))
    assert after < 0.9 * before


def test_bad_input_is_refused(cut, trained, data):
    for arguments, keywords, message in (
        ((data[0], None), {}, "nothing to learn from"),
        (((data[0], data[1] + 5), None), {}, "labels run from 5 to 8"),
        ((data, nn.Flatten()), {}, "output shapes differ"),
        ((data[0][:, :2], trained), {}, "fails on its input"),
        ((data, deep_resnet(2)), {"gradual": True}, "not pruned from this teacher"),
        ((data, trained, 0), {}, "epochs is 0"),
        ((data, trained), {"learning_rat": 1}, "did you mean 'learning_rate'"),
    ):
        with pytest.raises(InputError, match=message):
            finetune(cut, *arguments, **keywords)
