from types import SimpleNamespace

import pytest
import torch

from amc_env import InputError, PruningEnv
from amc_env.base.outputs import put_first_
from amc_env.data.batch import Batch
from amc_env.data.padding import PaddingMask
from amc_env.evaluation.evaluation_set import EvaluationSet
from amc_env.evaluation.output_layout import find_outputs
from tests.networks import Net

X = torch.randn(40, 6, 3, generator=torch.Generator().manual_seed(0))
LABELS = X[:, 0].argmax(1)


class ToyCache:
    def __init__(self, keys):
        self.keys = keys


def score(original, pruned, samples, output=None):
    original, pruned = (put_first_(Net(forward), output) for forward in (original, pruned))
    layout = find_outputs(original, samples, output is not None)
    evaluation = EvaluationSet.build(original, samples, 16, by_channel=False, layout=layout)
    return evaluation.score_predictions(evaluation.predict(pruned))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: x.transpose(0, 1),
        lambda x: x.permute(1, 2, 0),
        lambda x: x.flatten(0, 1),
        lambda x: SimpleNamespace(values=x, loss=x.sum((1, 2)) * 5, total=x.mean(), memory=ToyCache(x * 2)),
        lambda x: {"past_key_values": ((x * 2,),), "x": x, "again": x, "classes": x.argmax(2)},
    ],
)
def test_the_divergence_is_that_of_the_one_real_output_wherever_its_batch_axis_is(wrap):
    found = score(lambda s, x: wrap(x), lambda s, x: wrap(x + 0.5), Batch((X,)))
    assert found.divergence == pytest.approx(0.25 / float(X.var(correction=0)))


def test_a_time_first_output_counts_beside_another():
    found = score(
        lambda s, x: (x[:, 0], x.transpose(0, 1)), lambda s, x: (x[:, 0], x.transpose(0, 1) + 0.5), Batch((X,))
    )
    assert found.divergence == pytest.approx(0.25 / float(X.var(correction=0)) / 2)


@pytest.mark.parametrize(
    ("key", "output"), [("logits", None), ("mine", "mine"), ("mine", -1), ("mine", "1"), ("mine", lambda y: y["mine"])]
)
def test_the_scores_are_found_by_name_or_chosen(key, output):
    def forward(s, x):
        return {"first": -x[:, 0], key: x[:, 0]}

    assert score(forward, forward, Batch((X,), target=LABELS), output).accuracy == 1


def test_an_output_that_does_not_exist_is_refused_with_those_that_do():
    model = Net(lambda s, x: {"aux": s.a(x), "main": s.a(x)}, a=torch.nn.Linear(3, 3))
    with pytest.raises(InputError, match=r"no output 'logits'.* aux, main"):
        PruningEnv(model, X, output="logits")


def test_errors_at_padded_positions_count_for_nothing():
    mask = torch.arange(6) < torch.arange(40)[:, None] % 5 + 2
    samples = Batch((X, mask), masks=(PaddingMask(1, "valid"),))
    assert score(lambda s, x, m: x, lambda s, x, m: x + ~m[..., None], samples).divergence == 0
    found = score(lambda s, x, m: x + 9 * ~m[..., None], lambda s, x, m: x + 0.5, samples)
    assert found.divergence == pytest.approx(0.25 / float(X[mask].var()), rel=0.1)


def test_the_first_matrix_holds_the_scores_and_a_lone_output_counts_whatever_its_key():
    for forward in (lambda s, x: {"map": x, "pred": x[:, 0], "output": -x[:, 0]}, lambda s, x: {"pred_loss": x[:, 0]}):
        assert score(forward, forward, Batch((X,), target=LABELS)).accuracy == 1
