import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from amc_env import InputError
from amc_env.recovery.sparse import sparsify
from amc_env.sparsity.admm import solve_masked
from amc_env.sparsity.masks import best_blocks, block_scores, cubic_count, gradual_mask
from amc_env.sparsity.pattern import Pattern
from amc_env.sparsity.storage import as_compressed, pack, unpack


def blocks_of(matrix, rows, columns):
    return [
        matrix[top : top + rows, left : left + columns]
        for top in range(0, matrix.shape[0], rows)
        for left in range(0, matrix.shape[1], columns)
    ]


@settings(max_examples=60)
@given(st.integers(1, 9), st.integers(1, 4), st.integers(1, 6), st.integers(1, 6), st.floats(0, 1), st.booleans())
def test_the_best_blocks_are_kept_whole_including_partial_blocks_at_the_edges(
    outputs, inputs, rows, columns, share, by_mean
):
    weight, pattern = torch.randn(outputs, inputs, 3), Pattern(rows, columns, pooling="mean" if by_mean else "max")
    blocks = blocks_of(weight.flatten(1).abs(), rows, columns)
    scores = torch.stack([block.mean() if by_mean else block.max() for block in blocks])
    torch.testing.assert_close(block_scores(weight, pattern).flatten(), scores)

    max_nonzero = int(share * weight.numel())
    masks = blocks_of(best_blocks(weight, pattern, max_nonzero).flatten(1), rows, columns)
    assert all(mask.all() or not mask.any() for mask in masks)
    order = scores.argsort(descending=True).tolist()
    fitting = sum(total <= max_nonzero for total in itertools.accumulate(blocks[index].numel() for index in order))
    assert {index for index, mask in enumerate(masks) if mask.all()} == set(order[:fitting])


def test_two_of_four_keeps_the_two_largest_even_in_a_partial_last_four():
    weight = torch.tensor([[1.0, -4, 3, 2, 9, 8, 7], [0.1, 0.2, 0.4, 0.3, 1, 3, 2]])
    assert best_blocks(weight, Pattern(is_two_of_four=True), 8).int().tolist() == [
        [0, 1, 1, 0, 1, 1, 0],
        [0, 0, 1, 1, 0, 1, 1],
    ]


def test_the_schedule_is_cubic_and_the_threshold_is_a_moving_average():
    assert [cubic_count(1000, 200, progress) for progress in (0, 0.5, 1, 2)] == [1000, 300, 200, 200]
    weight, threshold, left = torch.arange(1.0, 101).view(10, 10), torch.zeros(()), []
    for _ in range(3):
        mask, threshold = gradual_mask(weight, Pattern(), 20, threshold)
        left.append(int(mask.sum()))
    assert left == [60, 40, 30]


def correlated_gram(fan_in):
    x = torch.randn(500, fan_in) @ (torch.eye(fan_in) + torch.randn(fan_in, fan_in) / 3)
    return (x.T @ x / 500)[None]


def exact_masked_solution(gram, dense, mask):
    solution = torch.zeros_like(dense)
    for output in range(dense.shape[2]):
        kept = mask[0, :, output]
        solution[0, kept, output] = torch.linalg.solve(gram[0][kept][:, kept], (gram @ dense)[0, kept, output])
    return solution


def test_surviving_weights_get_their_least_squares_values():
    gram, dense, mask = correlated_gram(12) + 0.1 * torch.eye(12), torch.randn(1, 12, 5), torch.rand(1, 12, 5) < 0.5
    mask[..., 0] = False
    ours = solve_masked(gram - 0.1 * torch.eye(12), torch.full((1, 1, 1), 0.1), mask, gram @ dense, 24)
    torch.testing.assert_close(ours, exact_masked_solution(gram, dense, mask), atol=1e-3, rtol=1e-3)


def test_admm_has_a_lower_error_than_magnitude_pruning_with_an_exact_refit():
    gram, weight = correlated_gram(48), torch.randn(16, 48)
    dense = weight.T[None]
    matrix, mask = sparsify(gram, torch.full((1, 1, 1), 1e-4), dense, weight, Pattern(), 200)
    largest = exact_masked_solution(gram, dense, dense.abs() >= dense.abs().flatten().topk(200).values[-1])
    ours, theirs = (((some - dense) * (gram @ (some - dense))).sum() for some in (matrix, largest))
    assert mask.sum() == 200 == matrix.count_nonzero() and ours < 0.9 * theirs


def test_packing_and_compression_are_lossless():
    weight = torch.randn(6, 3, 3).half() * (torch.rand(6, 3, 3) < 0.3)
    packed = pack({"w": weight, "b": weight[0, 0]}, ["w"])
    assert sum(tensor.nbytes for tensor in packed.values()) == 2 * weight.count_nonzero() + 7 + 6
    assert torch.equal(unpack(packed, {"w": [6, 3, 3]})["w"], weight)
    for blocks in (None, Pattern(4, 4)):
        assert torch.equal(as_compressed(weight.float(), blocks).to_dense()[:6, :9], weight.float().flatten(1))


@pytest.mark.parametrize(("text", "read"), [("4X1", "4x1"), (" 2 \u00d7 8", "2x8"), ("02:04:00", "2:4")])
def test_other_spellings_of_a_granularity_are_parsed(text, read):
    assert str(Pattern.parse(text)) == read


@pytest.mark.parametrize("text", ["0x4", "4x", "-1x2", "1:4", "block", "2.5x2", None])
def test_an_invalid_granularity_is_refused(text):
    with pytest.raises(InputError, match="is not valid"):
        Pattern.parse(text)
