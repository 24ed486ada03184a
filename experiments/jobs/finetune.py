"""`amc finetune`."""

import os
import shlex
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from agents.run.finetuning import finetune_run
from agents.run.folder import has_programs, write_programs
from agents.run.layout import BEST
from agents.run.reading import Run, read_config, read_run
from amc_env.base.folders import check_unused, is_unused
from amc_env.base.progress import Progress
from amc_env.data.fingerprints import digest_samples, digest_weights
from amc_env.data.samples import draw_split
from amc_env.deploy.weights import load_pruned
from amc_env.errors import InputError, UnusedLabelsWarning
from amc_env.evaluation.metrics import check_labels
from amc_env.parts.scope import Scope
from amc_env.settings import WHEN_NOT_STORED, TuningSettings, check_output
from amc_env.tuning.checkpoint import method_of
from amc_env.tuning.preparation import TuningSetup
from amc_env.tuning.trainer import INTERRUPTED, Trainer
from experiments.cli.command import fill, flags_for
from experiments.cli.flags import Source, Text, Trust
from experiments.cli.loaded import Loaded, absolute_reference
from experiments.cli.source import analysis_version, load_source_network, with_data
from experiments.cli.summary import command, print_metrics
from experiments.finetune import Finetune
from experiments.jobs.common import with_stored_sources
from models.errors import LoadError
from models.loading.sources import Network
from models.loading.user_code import load_function

ALL_IMAGES = 2**31


def run(given: dict[str, Any]) -> None:
    flags, typed = fill(Finetune, given), flags_for(TuningSettings, given)
    config = None
    if flags.resume and not is_unused(flags.resume):
        config = read_config(flags.resume)
        if "finetune" not in config:
            raise InputError(f"{flags.resume} is not a fine-tuning: to fine-tune it, give it without --resume")
        if (best := _finished(flags.resume)) and has_programs(flags.resume, best):
            print(f"{flags.resume} is finished; for more epochs, start a new fine-tuning from it")
            return
        stored = dict(config["finetune"])
        flags, typed = (
            replace(flags, run=flags.run or Path(stored.pop("run"))),
            flags_for(TuningSettings, stored) | typed,
        )
    if flags.run is None:
        raise InputError("there is no run to fine-tune: give its folder, as in `amc finetune runs/resnet-1`")
    if flags.resume and flags.out and flags.out.resolve() != flags.resume.resolve():
        raise InputError("a resumed fine-tuning writes into its own folder: omit --out")
    out = flags.resume or flags.out or Path(os.path.relpath(f"{flags.run.resolve()}-tuned"))
    if config is None:
        check_unused(out)
    settings, searched = TuningSettings.from_keywords(**typed), read_run(flags.run)
    if searched.best is None:
        raise InputError(f"{flags.run} has no pruned network yet: finish it with --resume")
    sources = {name: getattr(flags, name) for name in ("model", "weights", "data", "metric")}
    sources |= flags_for(Text, given) | flags_for(Trust, given)
    _finetune(flags, sources, settings, searched, config, out)


def _finished(folder: Path) -> Mapping[str, Any] | None:
    """The content of `best.json`, if the fine-tuning ran to its end."""
    best = read_run(folder).best if (folder / BEST).exists() else None
    return best if best and not best["interrupted"] else None


def _finetune(
    flags: Finetune,
    given_sources: dict[str, Any],
    settings: TuningSettings,
    searched: Run,
    resumed_config: dict[str, Any] | None,
    out: Path,
) -> None:
    config = resumed_config or searched.config
    sources = with_stored_sources(searched.path, config | {"timer": None}, given_sources)
    has_new_data = bool(flags.data or flags_for(Text, given_sources))
    loaded = _load(fill(Source, sources), searched.path, config, check_data=not (has_new_data or resumed_config))
    metric = sources.get("metric")
    if config.get("metric") and not metric:
        raise InputError(f"{searched.path} was scored by your metric: give it again with --metric FILE.py:FUNCTION")
    pruned, evaluate = load_pruned(loaded.model, searched.path), load_function(metric) if metric else None
    is_classifier = searched.episodes[0].accuracy is not None and not config.get("metric")
    with warnings.catch_warnings(action="ignore", category=UnusedLabelsWarning):
        optimizer, version = method_of(out)
        check_output(config.get("output"))
        method = (
            optimizer,
            Scope(version, config.get("output")),
            config.get("divergence", WHEN_NOT_STORED["divergence"]),
        )
        setup = TuningSetup(pruned, loaded.train, loaded.model, settings, loaded.validation, evaluate, *method)
    if best := _finished(out):
        write_programs(out, best, load_pruned(loaded.model, out), setup.example)
        print(f"{out} is finished, and its damaged programs are written again")
        return
    for labels in loaded.label_ranges if is_classifier else ():
        check_labels(labels, setup.validation.reference[0].shape[1])
    if loaded.test is not None:
        setup.validation.check_test(loaded.test, loaded.model)
    fingerprints = {"weights": digest_weights(loaded.model)}
    if not has_new_data and "data" in config.get("fingerprints", {}):
        fingerprints["data"] = config["fingerprints"]["data"]
    metric_reference = metric and absolute_reference(metric)
    config = config | loaded.describe() | {"metric": metric_reference, "fingerprints": fingerprints}
    settings = replace(settings, learning_rate=setup.settings.learning_rate)
    config["finetune"] = {"run": str(searched.path.resolve()), **settings.describe()}
    print(
        f"Network  {searched.path}, distilled from {loaded.source.model}\n"
        f"Device   {setup.device}, in {setup.settings.precision}\n"
        f"Input    {loaded.normalisation}; {setup.augmentation}\n"
        f"{loaded.noun:<9}{len(setup.training_set):,} for training, {len(setup.validation):,} for validation\n"
        + "".join(f"{label:<9}{line}\n" for label, line in loaded.notices)
        + f"Run      {out}",
        flush=True,
    )
    resume, progress = bool(flags.resume), Progress(flags.quiet)
    result, tuned = finetune_run(searched, config, Trainer(setup), loaded.model, loaded.test, out, resume, progress)
    kept = f"epoch {tuned.best_epoch}" if tuned.best_epoch else "the starting weights"
    if tuned.stopped not in (None, INTERRUPTED):
        raise InputError(f"{tuned.stopped}, and {out} keeps {kept}: lower --learning-rate, and check the data for NaN")
    print(f"\nSaved {kept}, which scored best on the validation data")
    if tuned.stopped:
        print(f"To continue, run: {command('finetune')} --resume {shlex.quote(str(out))}")
    print_metrics(result, evaluate is not None)


def _load(source: Source, run: Path, config: Mapping[str, Any], check_data: bool) -> Loaded:
    known = config.get("fingerprints", {})
    try:
        network = load_source_network(source)
    except LoadError as error:
        raise InputError(f"the original network of {run} cannot be loaded, because {error}") from error
    if known.get("weights") not in (None, digest_weights(network.model)):
        raise InputError(
            f"the weights of {source.weights or source.model} are not those that {run} was pruned from: "
            "give the original weights with --weights"
        )
    data_digest = _digest_search_samples(source, network, config) if check_data and known else None
    if check_data and known.get("data") not in (None, data_digest):
        raise InputError(
            f"the data in {source.data or network.data} has changed since {run} was searched: give --data the "
            "location of the original data, or give --data this same path to train on the changed data"
        )
    return with_data(source, network, ALL_IMAGES, 0, version=analysis_version(config))


def _digest_search_samples(source: Source, network: Network, config: Mapping[str, Any]) -> str:
    """Redraw the search's calibration and validation samples from `source`, and return their fingerprint."""
    counts = config["calibration_images"], config["validation_images"]
    seed, balanced = config["seed"], not config.get("max_drop")
    loaded = with_data(source, network, sum(counts), seed, balanced, analysis_version(config))
    return digest_samples(*draw_split(loaded.train, loaded.validation, *counts, seed, balanced)[:2])
