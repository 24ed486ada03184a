import pytest
import torch
from torch import nn

from amc_env import analyze
from amc_env.base.devices import num_threads
from amc_env.recovery.activation import LEAK, Equations, Rows, refine
from amc_env.recovery.elimination import Consumer, eliminate_
from amc_env.recovery.least_squares import MIN_DAMPING, SCARCITY_DAMPING, RunningSums, damped_cholesky, solve
from amc_env.recovery.patches import as_matrix, as_weight, by_group, patches_at, rows_at, sample_positions
from amc_env.surgery.folding import swap_layout


def fit(sums, start):
    statistics = sums.statistics()
    return solve(statistics, start, damped_cholesky(statistics.gram, statistics.rows)[0])


def test_running_sums_solve_as_lstsq_does():
    x = torch.randn(20_000, 200) + 30  # wider than one block of the Gram matrix, and far from zero
    y = x @ torch.randn(200, 3) + torch.randn(20_000, 3)
    sums = RunningSums(centred=True)
    for rows, targets in zip(x.split(3000), y.split(3000), strict=True):
        sums.add(rows[None].clone(), targets[None])
    matrix, bias = fit(sums, torch.zeros(1, 200, 3))
    # Ridge regression is least squares with a row of sqrt(damping) for each weight.
    damping = len(x) * (MIN_DAMPING + SCARCITY_DAMPING * 200 / len(x)) * x.var(0).mean()
    design = torch.cat([torch.cat([x, torch.ones(len(x), 1)], 1), damping.sqrt() * torch.eye(200, 201)]).double()
    expected = torch.linalg.lstsq(design, torch.cat([y, torch.zeros(200, 3)]).double()).solution.float()
    torch.testing.assert_close(matrix[0], expected[:-1], atol=1e-4, rtol=0)
    torch.testing.assert_close(bias, expected[-1], atol=0.02, rtol=0)


def test_heads_of_many_channels_are_ranked_on_several_threads():
    x, matrix = torch.randn(1000, 384, dtype=torch.float64), torch.randn(384, 5, dtype=torch.float64)
    consumer, outputs = Consumer(torch.linalg.inv(x.T @ x), matrix, torch.arange(384).view(2, 192)), x @ matrix
    with num_threads(2):
        errors = consumer.errors(torch.arange(2))
    refitted = [kept @ torch.linalg.lstsq(kept, outputs).solution for kept in (x[:, 192:], x[:, :192])]
    torch.testing.assert_close(errors, torch.stack([(each - outputs).square().sum() for each in refitted]))


def test_an_input_that_is_always_zero_keeps_its_weight():
    x = torch.cat([torch.randn(1, 500, 1), torch.zeros(1, 500, 1)], 2)
    sums = RunningSums(centred=False)
    sums.add(x.clone(), 2 * x[:, :, :1])
    matrix, bias = fit(sums, torch.full((1, 2, 1), 7.0))
    torch.testing.assert_close(matrix.flatten(), torch.tensor([2.0, 7.0]), atol=0.01, rtol=0)
    assert bias == 0


@pytest.mark.parametrize("activation", [torch.relu, nn.functional.gelu])
def test_the_fit_through_an_activation_reaches_the_loss_of_lbfgs(activation):
    whole = torch.randn(1, 4000, 12)
    x, target, shortcut = (
        whole[..., :8] - whole[..., :8].mean(1),
        whole @ torch.randn(12, 3) - 1,
        torch.randn(1, 4000, 3),
    )
    target += shortcut

    def loss(matrix, mean):
        z = x @ matrix + mean + shortcut
        return (activation(z) - activation(target)).square().mean() + LEAK * (z - target).square().mean()

    sums = RunningSums(centred=True)
    sums.add(x, target - shortcut)
    statistics, start = sums.statistics(), torch.zeros(1, 8, 3)
    linear = fit(sums, start)[0], statistics.y_mean
    factor, damping = damped_cholesky(statistics.gram, statistics.rows)
    equations = Equations(
        lambda right: torch.cholesky_solve(right.double(), factor).float(), damping, start, has_offset=True
    )
    refined = refine(activation, [Rows(lambda: x, target, shortcut)], equations, *linear, rounds=12)
    best = [tensor.clone().requires_grad_() for tensor in linear]
    optimizer = torch.optim.LBFGS(best, max_iter=200, line_search_fn="strong_wolfe")
    optimizer.step(lambda: (optimizer.zero_grad(), (value := loss(*best)).backward(), value.detach())[2])
    assert loss(*best) < 0.95 * loss(*linear)
    assert loss(*refined) - loss(*best) < 0.02 * (loss(*linear) - loss(*best))


def test_elimination_equals_a_brute_force_refit_without_each_channel():
    width, taps = 7, 3
    problems = []
    for _ in range(2):
        x = (torch.randn(300, width * taps) @ torch.randn(width * taps, width * taps)).double()
        problems.append((x, torch.randn(width * taps, 5).double()))
    columns = torch.randperm(width * taps).view(width, taps)

    def error(channels):
        fits = [(x[:, columns[channels].flatten()], x @ w) for x, w in problems]
        return sum(float((a @ torch.linalg.lstsq(a, y).solution - y).square().sum()) for a, y in fits)

    order, errors = eliminate_([Consumer(torch.inverse(x.T @ x), w.clone(), columns) for x, w in problems], width)
    remaining = list(range(width))
    while len(remaining) > 1:
        remaining = min(([c for c in remaining if c != removed] for removed in remaining), key=error)
        assert sorted(order[: len(remaining)].tolist()) == remaining
        assert errors[len(remaining)] == pytest.approx(error(remaining), rel=1e-6)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("module", "shape"),
    [
        (lambda: nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 0), (1, 2), bias=False), (4, 19, 13)),
        (lambda: nn.Conv2d(4, 6, 4, padding="same", groups=2, bias=False), (4, 9, 9)),
        (lambda: nn.Conv2d(4, 4, 3, padding="valid", groups=4, bias=False), (4, 5, 5)),
        (lambda: nn.Conv1d(4, 6, 5, 2, 2, bias=False), (4, 150)),
        (lambda: nn.Conv3d(2, 3, 3, 1, 1, bias=False), (2, 4, 5, 6)),
        (lambda: nn.ConvTranspose2d(4, 6, (3, 4), 2, (1, 0), (1, 0), 2, False, (1, 2)), (4, 5, 6)),
        (lambda: nn.ConvTranspose1d(4, 6, 2, 3, 2, bias=False), (4, 9)),
        (lambda: nn.Linear(5, 3, bias=False), (70, 5)),
    ],
)
def test_patches_times_weights_are_the_layers_outputs(module, shape):
    module, x = module(), torch.randn(3, *shape)
    (layer,) = analyze(module, x).program.layers
    positions = sample_positions(layer, 1, 3, torch.Generator())
    weight = swap_layout(layer, module.weight, layer.groups)
    matrix = as_matrix(weight, layer.groups)
    products = by_group(patches_at(layer, x, positions), layer.groups) @ matrix
    torch.testing.assert_close(products.transpose(0, 1).flatten(1), rows_at(layer, module(x), positions))
    assert torch.equal(as_weight(matrix, weight.shape), weight)


def test_a_row_with_twice_the_weight_counts_as_two_rows():
    torch.manual_seed(0)
    x, y, counts = torch.randn(1, 30, 5) + 3, torch.randn(1, 30, 2), torch.randint(1, 4, (30,))
    weighted, repeated = RunningSums(centred=True), RunningSums(centred=True)
    weighted.add(x, y, counts[:, None].float())
    repeated.add(x.repeat_interleave(counts, 1), y.repeat_interleave(counts, 1))
    for name in ("gram", "cross", "x_mean", "y_mean"):
        torch.testing.assert_close(getattr(weighted.statistics(), name), getattr(repeated.statistics(), name))
