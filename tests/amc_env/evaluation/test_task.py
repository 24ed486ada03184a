import pytest
import torch

from amc_env import InputError
from amc_env.evaluation.task import COMPARED_VALUES, Classification, Task, infer_task

REFERENCE = torch.tensor([[3.0, 0.0, 0.0], [0.0, 3.0, 0.0]])


def test_the_divergence_is_the_squared_error_over_the_variance():
    # The reference has the mean 1, and squared deviations that add up to 12.
    assert Task().divergence([REFERENCE + 0.5], [REFERENCE]) == pytest.approx(6 * 0.25 / 12)
    assert Task().divergence([REFERENCE + 0.5, REFERENCE], [REFERENCE] * 2) == pytest.approx(6 * 0.25 / 12 / 2)


def test_a_constant_added_to_class_scores_is_no_error_but_it_is_in_another_output():
    task, shifted = Classification(3), REFERENCE + torch.tensor([[5.0], [-2.0]])
    assert task.divergence([shifted], [REFERENCE]) == 0 == task.distillation_loss([shifted], [REFERENCE])
    assert task.divergence([REFERENCE, shifted], [REFERENCE] * 2) == pytest.approx(3 * (25 + 4) / 12 / 2)
    assert task.metric([shifted], torch.tensor([0, 2])) == 0.5


@pytest.mark.parametrize("task", [Task(), Classification(5)])
def test_the_loss_is_the_divergence(task):
    ours, theirs = ([torch.randn(32, 5), torch.randn(32, 7)] for _ in range(2))
    assert float(task.distillation_loss(ours, theirs)) == pytest.approx(task.divergence(ours, theirs), rel=1e-3)


def test_only_float_outputs_with_a_row_for_each_sample_count_and_class_scores_are_never_sampled():
    large = torch.randn(2, COMPARED_VALUES + 10)
    output = {"scores": large, "classes": torch.zeros(2, dtype=torch.long), "loss": torch.ones(()), "map": large}
    assert [rows.shape[1] for rows in Task().predictions(output, 2)] == [COMPARED_VALUES] * 2
    assert [rows.shape[1] for rows in Classification(9).predictions(output, 2)] == [large.shape[1], COMPARED_VALUES]


def test_the_task_is_classification_only_if_the_labels_fit_the_scores():
    assert infer_task(REFERENCE, torch.tensor([0, 2])) == Classification(3)
    for output, labels in ((REFERENCE, None), (REFERENCE, torch.tensor([0, 3])), (REFERENCE[..., None], torch.ones(2))):
        assert infer_task(output, labels) == Task()
        with pytest.raises(InputError):
            infer_task(output, labels, needs_accuracy=True)
