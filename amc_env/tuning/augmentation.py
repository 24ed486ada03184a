"""Image augmentation by shifting, mirroring, cropping and blending, and the choice of which to use."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from amc_env.base.devices import to_device_of
from amc_env.data.batch import Batch
from amc_env.data.padding import is_additive_mask
from amc_env.data.sizes import at_usual_size
from amc_env.errors import InputError
from amc_env.evaluation.evaluation_set import EvaluationSet

# The largest shift is this share of the image's side: 3 pixels at 28, 4 at 32.
SHIFT = 1 / 8
MIN_SIDE = 8
PROBE_SAMPLES = 256
# An augmentation is used only if this share of the original's predictions stays the same under it. Digits and road
# signs, for example, must not be mirrored.
MIN_AGREEMENT = 0.85
SCARCE_REPEATS = 4
LARGE_SIDE = 128
ZOOM = 0.5


@dataclass(frozen=True)
class Augmentation:
    """`shift` is the largest translation and `zoom` the most that a crop removes, as shares of the image's side.

    `blend` is mixup. It invalidates the labels, so it needs a teacher. The student then sees the teacher's outputs on
    images that the teacher has not memorised (Beyer et al., 2022).
    """

    shift: float = 0.0
    mirror: bool = False
    blend: bool = False
    zoom: float = 0.0

    def __call__(self, batch: Batch) -> Batch:
        """Augment each sample independently, drawing from the global generator."""
        return batch if self == Augmentation() else batch.map(self._augment)

    def _augment(self, x: Tensor) -> Tensor:
        if self.shift or self.mirror:
            x = self._move(x)
        if self.zoom:
            x = self._crop(x)
        if not self.blend:
            return x
        return torch.lerp(x, x.roll(1, 0), to_device_of(torch.rand(len(x), *[1] * (x.ndim - 1)) / 2, x))

    def _move(self, x: Tensor) -> Tensor:
        count, _, height, width = x.shape
        max_shift = int(min(height, width) * self.shift)
        if self.mirror:
            x = torch.where(to_device_of(torch.rand(count, 1, 1, 1) < 0.5, x), x.flip(3), x)
        top, left = to_device_of(torch.randint(2 * max_shift + 1, (2, count)), x)
        windows = F.pad(x, (max_shift,) * 4, mode="replicate").unfold(2, height, 1).unfold(3, width, 1)
        return windows[to_device_of(torch.arange(count), x), :, top, left]

    def _crop(self, x: Tensor) -> Tensor:
        """A random part of each image, enlarged to the full size."""
        sides = 1 - self.zoom * torch.rand(len(x), 1, 1)
        transforms = torch.cat([sides * torch.eye(2), (1 - sides) * (2 * torch.rand(len(x), 2, 1) - 1)], 2)
        grid = F.affine_grid(to_device_of(transforms, x), list(x.shape), align_corners=False)
        return F.grid_sample(x, grid, padding_mode="border", align_corners=False)

    def __str__(self) -> str:
        changes = {"shifted": self.shift, "mirrored": self.mirror, "blended": self.blend}
        return ", ".join(name for name, is_made in changes.items() if is_made) or "not augmented"


def choose_augmentation(
    name: str, teacher: Callable[..., Any], validation: EvaluationSet, may_blend: bool
) -> Augmentation:
    """The augmentation for `--augment name`. "auto" tests shifts and mirroring on the teacher's predictions."""
    x, *others = validation.samples.tensors
    is_image = not others and x.ndim == 4 and x.is_floating_point() and min(x.shape[2:]) >= MIN_SIDE
    if name == "none" or (name == "auto" and not is_image):
        return Augmentation()
    if not is_image:
        raise InputError(f"the augmentation {name!r} needs a network whose only input is images: use auto or none")
    if name != "auto":
        return Augmentation(SHIFT, name == "mirror", may_blend)
    probe = validation[:PROBE_SAMPLES]
    if probe.classes is None:  # no classes to test, but the teacher sees the same image, so the targets stay right
        return Augmentation(SHIFT / 2, blend=may_blend)
    if probe.samples.sizes is not None:
        probe = replace(probe, samples=at_usual_size(probe.samples))
        probe = replace(probe, reference=probe.predict(teacher))

    def keeps_predictions(change: Callable[[Batch], Batch]) -> bool:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            changed = replace(probe, samples=change(probe.samples))
        predicted = changed.predict(teacher)[0].argmax(1)
        return float(predicted.eq(probe.reference[0].argmax(1)).float().mean()) >= MIN_AGREEMENT

    shift = next((shift for shift in (SHIFT, SHIFT / 2) if keeps_predictions(Augmentation(shift))), 0.0)
    return Augmentation(shift, keeps_predictions(lambda batch: batch.map(lambda images: images.flip(3))), may_blend)


def distillation_augmentation(teacher: Callable[..., Any], validation: EvaluationSet, repeats: float) -> Augmentation:
    """The augmentation for a short distillation that sees each sample `repeats` times.

    Small shifts and mirroring suit small images best. If samples are scarce, large images are also cropped and blended,
    and other float inputs are blended.
    """
    chosen, inputs = choose_augmentation("auto", teacher, validation, may_blend=False), validation.samples.tensors
    chosen = replace(chosen, shift=min(chosen.shift, SHIFT / 2))
    if repeats <= SCARCE_REPEATS:
        return chosen
    if chosen == Augmentation():
        are_numbers = all(tensor.is_floating_point() and not is_additive_mask(tensor) for tensor in inputs)
        return Augmentation(blend=are_numbers and not validation.samples.masks)
    return replace(chosen, shift=0.0, zoom=ZOOM, blend=True) if min(inputs[0].shape[2:]) >= LARGE_SIDE else chosen
