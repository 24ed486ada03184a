"""Checks that a resumed search has the same settings, network, data and metric as the stored run."""

import json
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from agents.policies.registry import read_policy
from agents.run.layout import CONFIG, to_json
from agents.run.reading import read_config
from agents.settings import SearchSettings
from amc_env.base.copying import copy_module
from amc_env.base.folders import is_unused
from amc_env.base.options import with_stored_names
from amc_env.data.fingerprints import digest_tensors, digest_weights, has_changed
from amc_env.errors import InputError
from amc_env.evaluation.metrics import call_user_metric_
from amc_env.problem.setup import Setup
from amc_env.settings import A_FUNCTION, WHEN_NOT_STORED

# These settings may differ on resuming: they only extend the run, or say where the work runs or where a file is.
MAY_CHANGE = ("episodes", "device", "ray_address", "start_from")
# A change in the network's code is detected by comparing this many output values of this many samples.
COMPARED_OUTPUTS = 4
MISMATCH_MESSAGES = {
    "weights": "the network's weights are not those that {} began with: give the same --weights",
    "data": "the data, or its normalisation, is not what {} began with: give the same --data",
    "start_from": "the agent is not the one that {} began with: give the same --start-from",
}


def fingerprints(setup: Setup) -> dict[str, Any]:
    policy = read_policy(setup.settings) if isinstance(setup.settings, SearchSettings) else None
    return {
        "weights": digest_weights(setup.model),
        "data": setup.data_digest,
        "start_from": digest_tensors(policy.stored[name] for name in sorted(policy.stored)) if policy else None,
        "outputs": _output_fingerprint(setup),
        "metric": setup.original_metric,
    }


def check_episodes(path: Path, logged: int, wanted: int) -> None:
    if logged > wanted:
        raise InputError(f"{path} has {logged} episodes already: raise --episodes, or leave it out")


def settings_to_resume(path: Path, given: Mapping[str, Any]) -> SearchSettings:
    """The stored settings, updated by those `given`. If the folder holds no run yet, only the `given` ones."""
    if is_unused(path):
        return SearchSettings.from_keywords(**given)
    config, given = read_config(path), with_stored_names(given)
    if "finetune" in config or "agent" not in config:
        remedy = "use `amc finetune --resume`" if "finetune" in config else "apply its action list again"
        raise InputError(f"{path} is not a search: {remedy}")
    stored = WHEN_NOT_STORED | {
        field.name: config[field.name] for field in fields(SearchSettings) if field.name in config
    }
    stored |= {name: value for name, value in given.items() if callable(value) and stored.get(name) == A_FUNCTION}
    goals = {"budget": None, "max_drop": None, "sweep": None} if {"budget", "max_drop", "sweep"} & set(given) else {}
    before, now = (SearchSettings.from_keywords(**keywords) for keywords in (stored, stored | goals | dict(given)))
    old, new = (json.loads(to_json(settings.describe())) for settings in (before, now))
    for name in old:
        if name not in MAY_CHANGE and old[name] != new[name]:
            raise InputError(
                f"{path} began with {name} {old[name]}, not {new[name]}: leave it out, or search into a new folder"
            )
    return now


def check_same(path: Path, stored: Mapping[str, Any], now: Mapping[str, Any], setup: Setup) -> None:
    """Raise if the config `now` conflicts with the `stored` one. An old run has no fingerprints to compare."""
    for name, message in MISMATCH_MESSAGES.items():
        if stored.get("fingerprints", now["fingerprints"]).get(name) != now["fingerprints"][name]:
            raise InputError(message.format(path) + ", or search into a new folder")
    if stored["groups"] != now["groups"]:
        raise InputError(f"the network's groups differ from those in {path / CONFIG}: search into a new folder")
    if "metric" in stored and bool(stored["metric"]) != bool(now.get("metric")):
        began = "with" if stored["metric"] else "without"
        raise InputError(f"{path} began {began} a metric of yours: resume it {began} one")
    recorded, remedy = stored.get("fingerprints", {}), "restore the code that the run used, or search into a new folder"
    if "outputs" in recorded and has_changed(recorded["outputs"], lambda: _output_fingerprint(setup)):
        raise InputError(f"the network's code gives different outputs than when {path} began: {remedy}")
    metric, score = setup.user_metric, recorded.get("metric")
    if (
        metric
        and score is not None
        and has_changed([score], lambda: [call_user_metric_(metric, copy_module(setup.model))])
    ):
        raise InputError(f"the metric scores the original differently than when {path} began: {remedy}")


def _output_fingerprint(setup: Setup) -> list[float]:
    return list(setup.splits.validation.reference[0][:COMPARED_OUTPUTS, :COMPARED_OUTPUTS].flatten().tolist())
