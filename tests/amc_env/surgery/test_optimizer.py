import copy
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.nn.utils import prune

from amc_env import InputError, shrink
from tests.networks import calibrate_norms_, conv, head, images, unit

X, REMOVED, KEPT = images(8), [1, 4, 5], [0, 2, 3, 6, 7]
OPTIMIZERS = {
    "SGD": partial(optim.SGD, momentum=0.9, weight_decay=0.01),
    "Adam": partial(optim.Adam, amsgrad=True),
    "AdamW": partial(optim.AdamW, fused=True),
    "RMSprop": partial(optim.RMSprop, momentum=0.5, centered=True),
    "Adagrad": optim.Adagrad,
}


def network():
    return calibrate_norms_(nn.Sequential(unit(3, 8), conv(8, 6), nn.Tanh(), head(6)), images()).train()


def training(model, name):
    optimizer = OPTIMIZERS[name](
        [{"params": model[0].parameters(), "lr": 0.02}, {"params": model[1:].parameters()}], 0.01
    )
    return optimizer, optim.lr_scheduler.StepLR(optimizer, 1, 0.5)


def step(model, optimizer, scheduler):
    optimizer.zero_grad()
    model(X).square().mean().backward()
    optimizer.step()
    scheduler.step()


def mask(model):
    for tensor in model[0][1].parameters():
        tensor.data[REMOVED] = 0


@pytest.mark.parametrize("earlier_steps", [0, 2])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_training_continues_as_it_would_for_the_masked_network(name, earlier_steps):
    model = network()
    pair = [(twin, *training(twin, name)) for twin in (model, copy.deepcopy(model))]
    for run in pair:
        for _ in range(earlier_steps):
            step(*run)
        mask(run[0])
    smaller = shrink(pair[1][0], X, optimizer=pair[1][1])
    for _ in range(2):
        step(*pair[0])
        mask(model)
        step(smaller, *pair[1][1:])
    torch.testing.assert_close(smaller[0][0].weight, model[0][0].weight[KEPT], atol=1e-4, rtol=1e-3)
    torch.testing.assert_close(smaller[1].weight, model[1].weight[:, KEPT], atol=1e-4, rtol=1e-3)
    torch.testing.assert_close(smaller(X), model(X), atol=1e-4, rtol=1e-3)
    assert set(pair[1][1].state) == set(smaller.parameters())


def test_the_move_handles_torch_prune_masks_pending_gradients_and_outside_parameters():
    model, scale = network(), nn.Parameter(torch.ones(()))
    for name in ("weight", "bias"):
        prune.custom_from_mask(model[0][1], name, torch.ones(8).index_fill(0, torch.tensor(REMOVED), 0))
    optimizer = optim.SGD([*model.parameters(), scale], 0.1)
    (scale * model(X)).square().mean().backward()
    expected = (model[0][1].weight_orig - 0.1 * model[0][1].weight_orig.grad)[KEPT]
    smaller = shrink(model, X, optimizer)
    optimizer.step()
    torch.testing.assert_close(smaller[0][1].weight, expected)
    assert set(optimizer.param_groups[0]["params"]) == {*smaller.parameters(), scale} and scale != 1


def test_state_that_cannot_be_cut_is_refused_by_name_and_nothing_is_changed():
    model = network()
    optimizer = optim.Adafactor(model.parameters())
    step(model, optimizer, optim.lr_scheduler.StepLR(optimizer, 1))
    mask(model)
    with pytest.raises(InputError, match=r"Adafactor's state 'row_var' for 0\.0\.weight"):
        shrink(model, X, optimizer=optimizer)
    assert set(optimizer.param_groups[0]["params"]) == set(optimizer.state) == set(model.parameters())
    with pytest.raises(InputError, match="holds no parameter of this network"):
        shrink(network(), X, optimizer=optimizer)
