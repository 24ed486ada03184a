"""The interface of the released commit c06362d. A release may add to these lists, and never removes from them."""

import inspect
import re
from dataclasses import fields
from importlib import import_module

import pytest
import torch

import agents
import amc_env
import models
from agents.settings import SearchSettings
from amc_env.settings import ProblemSettings, TuningSettings
from tests.networks import deep_resnet, images

SIGNATURES = {
    "amc_env.Budget": lambda macs=None, params=None, latency=None: ...,
    "amc_env.PruningEnv": (
        lambda model, data, budget=0.5, *, validation=None, evaluate=None, timer=None, render_mode=None, **settings: ...
    ),
    "amc_env.ResidualAction": lambda env: ...,
    "models.load_example": lambda name="resnet": ...,
    "amc_env.analyze": lambda model, example: ...,
    "amc_env.finetune": (
        lambda pruned, data, teacher=None, epochs=10, *, validation=None, evaluate=None, out=None, resume=None,
        quiet=False, **settings: ...
    ),
    "amc_env.load_pruned": lambda model, path: ...,
    "amc_env.prune": (
        lambda model, example, keep, *, data=None, criterion=None, calibration_images=2000, seed=0,
        granularity="channel", pooling="fit": ...
    ),
    "amc_env.schedule": lambda model, example: ...,
    "amc_env.shrink": lambda model, example, optimizer=None, *, masks=None: ...,
    "agents.search": (
        lambda model, data, budget=None, *, validation=None, test=None, evaluate=None, timer=None, out=None,
        resume=None, quiet=False, **settings: ...
    ),
}  # fmt: skip
BASE_CLASSES = {
    "InputError": ValueError,
    **dict.fromkeys(("EmptyMaskError", "MaskShapeError", "UnbalancedMaskError"), amc_env.InputError),
    **dict.fromkeys(
        ("NearChanceWarning", "NotDistilledWarning", "NotPromisedWarning", "UncountedWarning"), UserWarning
    ),
}
RESULT_FIELDS = "model action_list groups before after out dropped floor sweep"

ENV_KEYWORDS = """budget reward episode_images exclude bounds round_to keep_blocks granularity pooling criterion
    calibration_images validation_images seed runtime latency_batch latency_threads device"""
KEYWORDS = {
    ProblemSettings: ENV_KEYWORDS,
    SearchSettings: ENV_KEYWORDS + " max_drop sweep agent episodes finalists start_from workers ray_address",
    TuningSettings: "device epochs gradual batch_size learning_rate augment precision validation_images seed",
}
VALUES = {
    (SearchSettings, "agent"): "ddpg sac evolution random sensitivity uniform",
    (SearchSettings, "reward"): "accuracy flops divergence",
    (SearchSettings, "prior"): "sensitivity none",
    (SearchSettings, "criterion"): "elimination l1 bn",
    (SearchSettings, "granularity"): "channel 1x1 4x4 2:4",
    (SearchSettings, "runtime"): "torch onnx",
    (SearchSettings, "device"): "auto cpu cuda mps",
    (TuningSettings, "augment"): "auto none shift mirror",
    (TuningSettings, "precision"): "auto float32 bfloat16",
}

SOURCE_FLAGS = "model weights data mean std input-size num-classes"
FLAGS = {
    "search": f"""{SOURCE_FLAGS} metric timer budget reward episode-images exclude bounds round-to keep-blocks
        granularity pooling criterion calibration-images validation-images seed runtime latency-batch latency-threads
        device max-drop sweep agent episodes finalists start-from workers ray-address out allow-chance quiet resume""",
    "inspect": f"{SOURCE_FLAGS} exclude bounds round-to keep-blocks granularity pooling",
    "export": "format top out opset batch int8 data schedule",
    "apply": f"""{SOURCE_FLAGS} actions rank metric timer granularity pooling criterion calibration-images
        validation-images seed runtime latency-batch latency-threads device out allow-chance quiet""",
    "finetune": """out resume model weights data metric quiet device epochs gradual batch-size learning-rate augment
        precision validation-images seed""",
    "train": "device model data out epochs batch-size learning-rate mean std seed",
    "benchmark": "only data seeds docs",
}


def public(name):
    package, attribute = name.split(".")
    assert attribute in import_module(package).__all__
    return getattr(import_module(package), attribute)


@pytest.mark.parametrize("name", SIGNATURES)
def test_parameters_keep_their_names_positions_and_defaults(name):
    released, now = (inspect.signature(f).parameters for f in (SIGNATURES[name], public(name)))
    for position, old in enumerate(released.values()):
        assert (now[old.name].kind, now[old.name].default) == (old.kind, old.default)
        assert old.kind != old.POSITIONAL_OR_KEYWORD or list(now)[position] == old.name
    assert all(new.default is not new.empty for new in now.values() if new.name not in released)


@pytest.mark.parametrize("name", BASE_CLASSES)
def test_errors_and_warnings_keep_their_base_classes(name):
    assert issubclass(public(f"amc_env.{name}"), BASE_CLASSES[name])


@pytest.mark.parametrize("settings", KEYWORDS)
def test_every_keyword_is_still_a_setting(settings):
    assert set(KEYWORDS[settings].split()) <= {field.name for field in fields(settings)}


@pytest.mark.parametrize(("settings", "keyword"), VALUES)
def test_every_value_is_still_accepted(settings, keyword):
    for value in VALUES[settings, keyword].split():
        assert getattr(settings.from_keywords(**{keyword: value}), keyword) == value


@pytest.mark.parametrize("command", FLAGS)
def test_every_flag_is_still_in_the_help(command, capsys):
    with pytest.raises(SystemExit):
        import_module(f"experiments.{command}").main(["--help"])
    assert set(FLAGS[command].split()) <= set(re.findall(r"--([\w-]+)", capsys.readouterr().out))


def test_returned_objects_keep_their_attributes():
    assert [field.name for field in fields(public("agents.Result"))][:9] == RESULT_FIELDS.split()
    model = deep_resnet(1)
    analysis = amc_env.analyze(model, images(2))
    assert analysis.params == sum(map(torch.numel, model.parameters())) and analysis.macs > 0
    assert (analysis.blocks[0].name, analysis.blocks[0].groups) == ("1", ("1.conv1",))
    assert analysis.locked[0].name == "3.2" and analysis.locked[0].lock
    channels, sparse = (
        amc_env.PruningEnv(model, images(16), 0.9, reward="divergence", granularity=granularity).groups
        for granularity in ("channel", "1x1")
    )
    assert channels == analysis.groups
    described = [(g.name, g.width, g.producers, g.layers, g.lock, g.step) for g in (channels[1], sparse[1])]
    assert described == [
        ("1.conv1", 16, ("1.conv1",), ("1.conv1", "1.bn1", "1.conv2"), None, 1),
        ("1.conv1", 100, ("1.conv1",), ("1.conv1",), None, 1),
    ]


def test_nothing_is_public_that_these_lists_do_not_hold():
    listed = {*SIGNATURES, "agents.Result", *(f"amc_env.{name}" for name in BASE_CLASSES)}
    assert {f"{package.__name__}.{name}" for package in (amc_env, agents, models) for name in package.__all__} == listed


@pytest.mark.parametrize("path", ["scheduling.scheduled.Scheduled", "scheduling.lanes.Lanes", "errors.InputError"])
def test_classes_that_users_may_have_pickled_keep_their_paths(path):
    module, _, name = f"amc_env.{path}".rpartition(".")
    assert getattr(import_module(module), name).__module__ == module
