"""Shifted, mirrored and blended images, and which of these a network's data allows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from amc_env.base.devices import to_device_of
from amc_env.data.batch import Batch
from amc_env.errors import InputError
from amc_env.evaluation.evaluation_set import EvaluationSet

# The largest shift is this share of the image's side: 3 pixels at 28, 4 at 32.
SHIFT = 1 / 8
MIN_SIDE = 8
TRIED_SAMPLES = 256
# A change suits the data if the original keeps this share of its answers: digits and signs cannot be mirrored.
MIN_AGREEMENT = 0.85


@dataclass(frozen=True)
class Augmentation:
    """`shift` is the largest, as a share of the side.

    To `blend` images leaves their labels behind, but shows a teacher's answers where it has not learnt them by heart
    (Beyer et al., 2022).
    """

    shift: float = 0.0
    mirror: bool = False
    blend: bool = False

    def __call__(self, batch: Batch) -> Batch:
        """Augment each image independently, drawing from the global generator."""
        return batch if self == Augmentation() else batch.map(self._augment)

    def _augment(self, x: Tensor) -> Tensor:
        count, _, height, width = x.shape
        reach = int(min(height, width) * self.shift)
        if self.mirror:
            x = torch.where(to_device_of(torch.rand(count, 1, 1, 1) < 0.5, x), x.flip(3), x)
        top, left = to_device_of(torch.randint(2 * reach + 1, (2, count)), x)
        windows = F.pad(x, (reach,) * 4, mode="replicate").unfold(2, height, 1).unfold(3, width, 1)
        x = windows[to_device_of(torch.arange(count), x), :, top, left]
        return torch.lerp(x, x.roll(1, 0), to_device_of(torch.rand(count, 1, 1, 1) / 2, x)) if self.blend else x

    def __str__(self) -> str:
        changes = {"shifted": self.shift, "mirrored": self.mirror, "blended": self.blend}
        return ", ".join(name for name, is_made in changes.items() if is_made) or "not augmented"


def choose_augmentation(
    name: str, teacher: Callable[..., Any], validation: EvaluationSet, may_blend: bool
) -> Augmentation:
    x, *others = validation.samples.tensors
    is_image = not others and x.ndim == 4 and x.is_floating_point() and min(x.shape[2:]) >= MIN_SIDE
    if name == "none" or (name == "auto" and not is_image):
        return Augmentation()
    if not is_image:
        raise InputError(f"only a single input of images can be augmented by {name!r}: use auto or none")
    if name != "auto":
        return Augmentation(SHIFT, name == "mirror", may_blend)
    tried = validation[:TRIED_SAMPLES]
    if tried.classes is None:  # the teacher sees the same image, so no change can make a target wrong
        return Augmentation(SHIFT / 2, blend=may_blend)

    def suits(change: Callable[[Batch], Batch]) -> bool:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            changed = replace(tried, samples=change(tried.samples))
        predicted = changed.predict(teacher)[0].argmax(1)
        return float(predicted.eq(tried.reference[0].argmax(1)).float().mean()) >= MIN_AGREEMENT

    shift = next((shift for shift in (SHIFT, SHIFT / 2) if suits(Augmentation(shift))), 0.0)
    return Augmentation(shift, suits(lambda batch: batch.map(lambda images: images.flip(3))), may_blend)
