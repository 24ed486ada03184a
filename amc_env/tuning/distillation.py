"""The short distillation that follows a refit: gradient steps towards the original's outputs and last features."""

import json
import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save
from torch import Tensor

from amc_env.base.files import FORMAT, atomic_write, check_format, read_tensors
from amc_env.base.progress import Progress
from amc_env.data.batch import Batch
from amc_env.data.padding import real_rows
from amc_env.data.sizes import resized
from amc_env.data.training_set import TrainingSet
from amc_env.evaluation.language import LanguageModel
from amc_env.evaluation.task import Task, relative_error
from amc_env.recovery.recovered import Recovered
from amc_env.surgery.folded import FoldedNetwork, ForwardPass
from amc_env.tuning.augmentation import Augmentation
from amc_env.tuning.checkpoint import optimizer_state, restore_optimizer_, tensors_under
from amc_env.tuning.features import last_features
from amc_env.tuning.learning_rate import is_mostly_linear
from amc_env.tuning.loop import TrainingLoop
from amc_env.tuning.muon import Muon
from amc_env.tuning.standardised import StandardisedNetwork

BATCH_SIZE = 32
# The weight of the features' error in the loss, where that of the outputs' is 1.
FEATURE_WEIGHT = 4.0
# The peak learning rate is RATE * sqrt(the first loss), within these limits: a small error needs small steps.
RATE, MIN_RATE, MAX_RATE = 0.006, 1e-4, 0.01
# With more weights than this for each training sample, the rate falls as the square root, but by at most MIN_SHARE.
WEIGHTS_PER_SAMPLE, MIN_SHARE = 500, 0.3
# At the usual rate, a transformer ends further from the original than its refit.
TRANSFORMER_SHARE, TRANSFORMER_MAX_RATE = 0.2, 8e-4
# A transformer uses each weight only once for each token, so Muon's usual blocks would cost as much as the gradients.
TRANSFORMER_MAX_SIDE = 128
# The tokens in one step of a language model.
STEP_TOKENS = 1024
WARM_UP_STEPS = 20
# A checkpoint is written after about this many samples, which the training loop sees as an epoch.
EPOCH_SAMPLES = 4096
# A batch is run in parts whose activations, which the backward pass needs, take at most this much memory.
MAX_ACTIVATION_BYTES = 2**30
METADATA_KEY = "amc_distillation"


class Stopped(Exception):
    """The caller asked a distillation to stop."""


class Distillation(TrainingLoop):
    """Trains a copy of `start` on `count` samples of `training_set`, repeats included. It uses no labels.

    `probe` is a few samples on which the layers' moments and the first loss are measured. `must_stop` is asked after
    every step.
    """

    decays_linearly = True

    def __init__(
        self,
        start: FoldedNetwork,
        task: Task,
        training_set: TrainingSet,
        augmentation: Augmentation,
        probe: Batch,
        count: int,
        seed: int,
        must_stop: Callable[[], bool],
    ) -> None:
        epochs = math.ceil(count / EPOCH_SAMPLES)
        self._epoch_sets = training_set.repeated(epochs, math.ceil(count / epochs), seed)
        size = min(max(STEP_TOKENS // task.length, 2), BATCH_SIZE) if isinstance(task, LanguageModel) else BATCH_SIZE
        super().__init__(next(self._epoch_sets), epochs, size, seed)
        self._task, self._augmentation, self._must_stop = task, augmentation, must_stop
        self._teacher, self._features = FoldedNetwork(start.program), last_features(start)
        self._student, self._plan = StandardisedNetwork(start, probe), start.plan
        self._shapes = probe.sample_shapes
        # The trace runs a single sample twice, so a part of two costs no more.
        self._micro_batch = min(max(MAX_ACTIVATION_BYTES // start.program.total_sample_bytes(), 2), size)
        self.warm_up = min(WARM_UP_STEPS / (epochs * self._steps), 0.3)
        with torch.no_grad():
            first_loss = float(self._loss(probe[:size]))
        rate = min(max(RATE * math.sqrt(first_loss), MIN_RATE), MAX_RATE)
        if start.program.has_attention and is_mostly_linear(affine.weight for affine in start.weights.values()):
            self.rate = min(TRANSFORMER_SHARE * rate, TRANSFORMER_MAX_RATE)
            self.optimizer = Muon(self._student.parameter_groups(self.rate), TRANSFORMER_MAX_SIDE)
        else:
            weights = sum(tensor.numel() for tensor in self._student.parameters.values())
            share = math.sqrt(WEIGHTS_PER_SAMPLE * len(training_set) / max(weights, 1))
            self.rate = min(max(share, MIN_SHARE), 1) * rate
            self.optimizer = Muon(self._student.parameter_groups(self.rate))

    def run(self, progress: Progress, checkpoint: Path | None = None) -> Recovered:
        """Train to the end, or raise `Stopped`. If `checkpoint` is from this distillation, training goes on from it."""
        done = self._restore(checkpoint) if checkpoint and checkpoint.exists() else 0
        with progress.bar("Distilling", self.epochs * self._steps) as bar:
            bar.update(done * self._steps)
            for epoch in range(1, self.epochs + 1):
                if epoch > done:
                    self._run_epoch(epoch, bar)
                    if checkpoint:
                        self._save(checkpoint, epoch)
                self.training_set = next(self._epoch_sets, self.training_set)
        return self._student.recovered()

    def loss(self, batch: Batch) -> Tensor:
        return self._loss(self._augmentation(batch.to(self._teacher.program.device)))

    def split(self, batch: Batch, max_count: int) -> list[Batch]:
        return super().split(resized(batch, self._shapes), max_count)

    def after_step(self, progress: float) -> None:
        if self._must_stop():
            raise Stopped

    def _loss(self, batch: Batch) -> Tensor:
        student, batch = self._student.folded(), batch.at_least_two()
        with torch.no_grad():
            targets, target_features = _run(self._teacher, batch, self._features)
        outputs, features = _run(student, batch, self._features)
        ours, theirs = (self._task.outputs(each, len(batch)) for each in (outputs, targets))
        loss = self._task.distillation_loss(ours, theirs, masks := batch.valid())
        return self._with_features(loss, student, zip(self._features, features, target_features, strict=True), masks)

    def _with_features(
        self, loss: Tensor, student: FoldedNetwork, features: Iterable[tuple[str, Tensor, Tensor]], masks: list[Tensor]
    ) -> Tensor:
        for name, ours, theirs in features:
            if channels := student.program.channels.values.get(name):
                theirs = student.selection.take(channels.ids, theirs, channels.axis)
            if masks:
                batch_axis, axis = student.program.trace.batched[name], channels.axis if channels else -1
                ours, theirs = (real_rows(each.transpose(0, batch_axis), axis, masks) for each in (ours, theirs))
            loss = loss + FEATURE_WEIGHT / len(self._features) * relative_error(ours.float(), theirs.float())
        return loss

    @property
    def _identity(self) -> list[object]:
        """A run folder's other settings cannot change, so these identify a distillation."""
        return [self._plan.digest().hex(), self.epochs, self._steps]

    def _save(self, file: Path, epoch: int) -> None:
        named = self._student.parameters
        tensors = {f"now/{name}": tensor.detach().cpu().contiguous() for name, tensor in named.items()}
        tensors |= optimizer_state(self.optimizer, named.items())
        record = {"format": FORMAT, "identity": self._identity, "epoch": epoch}
        atomic_write(file, save(tensors, {METADATA_KEY: json.dumps(record)}))

    @torch.no_grad()
    def _restore(self, file: Path) -> int:
        """Returns the number of epochs done. That is 0 if the file is damaged or is from another distillation."""
        try:
            tensors, record = read_tensors(file, METADATA_KEY)
        except (SafetensorError, KeyError, ValueError):
            return 0
        check_format(record.get("format"), file)
        if record["identity"] != self._identity:
            return 0
        for name, values in tensors_under("now", tensors).items():
            self._student.parameters[name].copy_(values)
        restore_optimizer_(self.optimizer, self._student.parameters.items(), tensors)
        return int(record["epoch"])


def _run(network: FoldedNetwork, batch: Batch, features: Sequence[str]) -> tuple[list[Tensor], list[Tensor]]:
    """The network's outputs, and the values named in `features`."""
    forward, found = ForwardPass(network, batch), []
    for step in network.steps:
        value = forward.advance(step)
        found += [value] * (step.output in features)
    return [forward[name] for name in network.program.trace.outputs], found
