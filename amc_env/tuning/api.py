"""`finetune`: recover a pruned network's accuracy by training it."""

import os
import warnings
from contextlib import nullcontext
from pathlib import Path
from typing import Any, cast

from torch import nn

from amc_env.base.copying import Module
from amc_env.base.folders import check_unused, locked
from amc_env.base.outputs import OutputChoice
from amc_env.base.progress import Progress
from amc_env.data.reading import Data
from amc_env.deploy.weights import FILE_NAME, save_pruned
from amc_env.errors import InputError
from amc_env.evaluation.metrics import Metric
from amc_env.parts.scope import Scope
from amc_env.settings import TuningSettings, check_output
from amc_env.tuning.checkpoint import EPOCHS, method_of
from amc_env.tuning.preparation import TuningSetup
from amc_env.tuning.trainer import Trainer


def finetune(
    pruned: Module,
    data: Data,
    teacher: nn.Module | None = None,
    epochs: int = TuningSettings.epochs,
    *,
    validation: Data | None = None,
    evaluate: Metric | None = None,
    out: str | os.PathLike[str] | None = None,
    resume: str | os.PathLike[str] | None = None,
    quiet: bool = False,
    output: OutputChoice = None,
    **settings: Any,
) -> Module:
    """Train a copy of `pruned` to match the `teacher`'s outputs, and return it with the weights of its best epoch.

    With a teacher, `data` needs no labels. Without one, the loss is the cross-entropy with `data`'s class labels.
    `output` is as in `search`. Of a detector, the parts that a search prunes are trained.

    If no epoch improves on `pruned`, the copy keeps its weights. Without `validation`, part of `data` is held out. The
    folder `out` receives the training curves and `pruned.safetensors`, and `resume` continues in such a folder. The
    other keywords are `gradual`, `batch_size`, `learning_rate`, `augment`, `precision`, `validation_samples`, `device`
    and `seed`. After Ctrl-C or a NaN loss, it warns and returns the best epoch so far.
    """
    checked = TuningSettings.from_keywords(epochs=epochs, **settings)
    if resume is not None and out is not None and Path(out) != Path(resume):
        raise InputError("a resumed fine-tuning writes into its own folder: omit out=")
    folder = Path(location) if (location := out if resume is None else resume) is not None else None
    if folder and (resume is None or not (folder / EPOCHS).exists() or (folder / "config.json").exists()):
        check_unused(folder)
    check_output(output)
    optimizer, version = method_of(folder)
    trainer = Trainer(
        TuningSetup(pruned, data, teacher, checked, validation, evaluate, optimizer, Scope(version, output))
    )
    with locked(folder) if folder else nullcontext():
        tuned = trainer.run(Progress(quiet), trainer.checkpoint(folder) if folder else None)
        if folder:
            save_pruned(folder / FILE_NAME, tuned.model, pruned, {})
    if tuned.stopped:
        warnings.warn(f"fine-tuning stopped ({tuned.stopped}): epoch {tuned.best_epoch} is kept", RuntimeWarning, 2)
    return cast(Module, tuned.model)
