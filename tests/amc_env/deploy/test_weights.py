import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from amc_env import InputError, load_pruned, prune
from amc_env.deploy.weights import save_pruned
from tests.networks import images, random_network, small_resnet


@pytest.mark.parametrize("seed", range(4))
def test_a_pruned_network_is_rebuilt_from_a_blank_instance(seed, tmp_path):
    model, blank, x = random_network(seed), random_network(seed), images(3)
    for parameter in blank.parameters():
        nn.init.zeros_(parameter)
    pruned = prune(model, x, 0.5)
    save_pruned(tmp_path / "pruned.safetensors", pruned, model, {})
    loaded = load_pruned(blank, tmp_path)
    assert repr(loaded) == repr(pruned) and repr(blank) == repr(model)
    assert torch.equal(loaded(x), pruned(x))


def test_a_missing_foreign_or_newer_file_is_refused(tmp_path):
    model, path = small_resnet(), tmp_path / "pruned.safetensors"
    with pytest.raises(InputError, match="missing"):
        load_pruned(model, path)
    save_file(model.state_dict(), path)
    with pytest.raises(InputError, match="holds no pruned network"):
        load_pruned(model, path)
    save_pruned(path, prune(model, images(1), 0.5), model, {})
    with pytest.raises(InputError, match=r"another network \(0.0.weight"):
        load_pruned(prune(model, images(1), 0.75), path)
    save_pruned(path, model, model, {"format": 99})
    with pytest.raises(InputError, match="upgrade"):
        load_pruned(model, path)
