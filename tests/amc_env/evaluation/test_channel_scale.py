import pytest
import torch

from amc_env.data.batch import Batch
from amc_env.evaluation.evaluation_set import EvaluationSet

LAYOUTS = {
    "channels first": lambda x: x,
    "channels last": lambda x: x.movedim(1, -1),
    "one anchor": lambda x: x.movedim(1, -1)[:, None],
    "a trailing axis": lambda x: x.flatten(2)[..., None],
    "anchors last": lambda x: x.flatten(2),
    "anchors first": lambda x: x.flatten(2).mT,
}


def detections(side=8):
    """Four box channels in pixels, and a score that is near 1 in one cell of each sample."""
    output = 100 * torch.arange(1.0, 5).view(4, 1, 1) + 20 * torch.randn(40, 4, side, side)
    scores = 0.02 * torch.rand(40, 1, side, side)
    scores[:, 0, 3, 3] = 0.9
    return torch.cat([output, scores], 1)


def divergence(original, changed, layout=lambda x: x, by_channel=True):
    samples = EvaluationSet.build(lambda i: layout(original[i]), Batch((torch.arange(40),)), 16, by_channel=by_channel)
    return samples.score_predictions(samples.predict(lambda i: layout(changed[i]))).divergence


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_missed_and_invented_objects_outweigh_boxes_that_move_in_empty_cells(layout):
    original = detections()
    missed, invented, moved = original.clone(), original.clone(), original.clone()
    missed[:, 4, 3, 3], invented[:, 4, 6, 6] = 0, 0.9
    moved[:, :4, 5:] += 5
    assert min(divergence(original, each, layout) for each in (missed, invented)) > 50 * divergence(
        original, moved, layout
    )
    assert divergence(original, missed, layout, by_channel=False) < divergence(
        original, moved, layout, by_channel=False
    )


def test_each_column_of_a_regression_counts_by_its_own_variance():
    original = torch.randn(40, 3) * torch.tensor([1000, 2, 2])
    for column in range(3):
        changed = original.clone()
        changed[:, column] += original[:, column].std(correction=0) / 2
        assert divergence(original, changed) == pytest.approx(1 / 4 / 3, rel=0.03)


def test_a_class_that_never_fires_and_a_constant_channel_add_no_noise():
    original = torch.cat([detections(), 1e-6 * torch.rand(40, 1, 8, 8), torch.full((40, 1, 8, 8), 7.0)], 1)
    changed = original.clone()
    changed[:, 5:] += 1e-5 * torch.rand(40, 2, 8, 8)
    assert divergence(original, changed) < 1e-4  # on its own scale, the silent class would give over 1


def test_a_channel_that_a_relu_keeps_at_zero_counts_on_the_other_channels_scale():
    original = 5 * torch.randn(40, 6).relu() * torch.tensor([0, 0, 0, 0, 1, 1])
    assert 0 < divergence(original, original + 0.1) < 0.2


def test_a_large_output_is_compared_at_a_sample_of_its_positions():
    original = torch.randn(40, 4, 64, 64)
    assert divergence(original, original - 0.5) == pytest.approx(0.25, rel=0.03)
