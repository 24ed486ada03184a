"""Kinds of network that `tests/awkward.py` cannot express: with state, with quantisers, and those that are refused."""

import pytest
import torch
from torch import nn
from torch.ao import quantization

from amc_env import InputError, UncountedWarning, analyze, load_pruned, prune
from amc_env.deploy.pt2 import load_program, program_bytes
from amc_env.deploy.weights import save_pruned
from tests.awkward import CASES
from tests.networks import Net, calibrate_norms_, conv, deep_resnet, head, images, unit

pytestmark = pytest.mark.filterwarnings("ignore:.*(reduce_range|quantized tensor|ao.quantization|torch.jit)")


@pytest.mark.parametrize("used_at", [None, 2, 5])
def test_a_grid_that_is_cached_by_the_inputs_shape_fixes_no_size(used_at, tmp_path):
    def forward(s, x):
        y = s.b(s.a(x))
        if s.seen != y.shape:
            s.seen, s.grid = y.shape, torch.arange(y.shape[3])
        return y + s.grid

    model = Net(forward, a=unit(3, 12), b=conv(12, 2), seen=None, grid=None).eval()
    if used_at:
        model(images(used_at))
    pruned = prune(model, images(1), 0.5, data=images())
    (tmp_path / "model.pt2").write_bytes(program_bytes(pruned, images(2), {}))
    program = torch.export.load(tmp_path / "model.pt2").module()
    assert pruned.b.in_channels == 6 and load_program(tmp_path / "model.pt2")[2]["axes"] == [
        {"2": "height", "3": "width"}
    ]
    for x in (images(1), images(5), images(2, side=11)):
        torch.testing.assert_close(program(x), pruned(x))


def test_layers_under_autocast_are_cut_and_refitted():
    def forward(s, x):
        with torch.autocast("cpu", torch.bfloat16):
            return s.b(s.a(x).relu()).float()

    model, x = Net(forward, a=nn.Linear(3, 32), b=nn.Linear(32, 4)), torch.randn(256, 3)
    errors = [(prune(model, x, 0.5, data=data)(x) - model(x)).norm() for data in (x, None)]
    assert errors[0] < errors[1] / 2


def prepared_for_quantisation(version):
    model = nn.Sequential(quantization.QuantStub(), unit(3, 16), unit(16, 16), head(16), quantization.DeQuantStub())
    quantization.fuse_modules_qat(calibrate_norms_(model, images()).train(), [["1.0", "1.1", "1.2"]], inplace=True)
    model.qconfig = quantization.get_default_qat_qconfig("x86", version)
    return quantization.prepare_qat(model).eval()


@pytest.mark.parametrize("version", [0, 1])
def test_a_quantisation_aware_network_is_cut_with_its_observers_and_still_converts(version, tmp_path):
    model, x = prepared_for_quantisation(version), images()
    model(x)
    model.apply(quantization.disable_observer)
    pruned = prune(model, x, 0.75, data=x)
    layer = pruned[2][0]
    assert layer.weight_fake_quant.scale.shape == (12,) == pruned[1][0].weight_fake_quant.scale.shape
    torch.testing.assert_close(layer.weight_fake_quant(layer.weight), layer.weight, rtol=0, atol=0.01)
    save_pruned(tmp_path / "pruned.safetensors", pruned, model, {})
    assert torch.equal(load_pruned(prepared_for_quantisation(version), tmp_path)(x), pruned(x))
    converted = quantization.convert(pruned)
    assert (converted(x) - model(x)).norm() < 0.2 * model(x).norm()
    with pytest.raises(InputError, match=r"int8: give the float, eager module"):
        analyze(converted, x)


def test_torchscript_is_refused_with_the_remedy():
    with pytest.raises(InputError, match=r"TorchScript.*give the float, eager module"):
        analyze(torch.jit.script(unit(3, 4)), images(2))


def test_an_operator_with_weights_and_no_formula_is_named():
    model = Net(lambda s, x: s.b(s.a(x), x), a=nn.Linear(3, 8), b=nn.Bilinear(8, 3, 2))
    with pytest.warns(UncountedWarning, match=r"bilinear at \w+.py:\d+, which applies b.weight"):
        analyze(model, torch.randn(2, 3))


def test_a_fixed_batch_size_is_refused_with_its_line():
    model = Net(lambda s, x: s.b(s.a(x).view(len(x), -1)), a=nn.Linear(3, 8), b=nn.Linear(8, 2))
    with pytest.raises(InputError, match=r"fixes its batch size at test_reported_kinds.py:\d+"):
        prune(model, torch.randn(2, 3), 0.5, data=torch.randn(9, 3))


def test_the_table_says_why_a_block_stays_and_gives_a_locked_groups_real_width():
    model = nn.Sequential(*deep_resnet(1)[:-1], conv(24, 12), nn.PixelShuffle(2))
    analysis = analyze(model, images(2))
    assert [(group.name, group.width) for group in analysis.locked] == [("3", 12)]
    assert ["2", "its output's shape differs from its input's"] in [
        row.split(None, 1) for row in str(analysis).splitlines()
    ]


def test_a_frozen_layer_that_loses_nothing_keeps_its_weights():
    fixed = conv(4, 1, 1, bias=False).requires_grad_(False)
    model = nn.Sequential(unit(3, 12), conv(12, 4), nn.Softmax(1), fixed).eval()
    assert torch.equal(prune(model, images(2), 0.5, data=images())[3].weight, fixed.weight)


def test_an_action_list_for_the_first_analysis_leaves_the_newer_groups_whole():
    case = CASES["recurrent_head"]()
    assert len(analyze(case.model, case.inputs(2)).groups) == 3
    pruned = prune(case.model, case.inputs(2), [0.5])
    assert (pruned.a.out_channels, pruned.b.out_channels, pruned.lstm.hidden_size) == (6, 8, 6)


def test_the_refit_restores_a_recurrent_layer_whose_units_are_duplicates():
    """Units 4 to 7 copy units 0 to 3, so half of them hold everything, and both weights can be refitted exactly."""
    model = Net(lambda s, x: s.head(s.lstm(x)[0]), lstm=nn.LSTM(3, 8, batch_first=True), head=nn.Linear(8, 2))
    for tensor in model.lstm.parameters():
        gates = tensor.data.mul_(3).unflatten(0, (4, 8))
        gates[:, 4:] = gates[:, :4]
    x = torch.randn(300, 6, 3)
    pruned = prune(model, x, 0.5, data=x)
    assert pruned.lstm.hidden_size == 4 and (pruned(x) - model(x)).norm() < 0.03 * (model(x) - model(x).mean()).norm()
