"""The speed-up of `schedule` at batch 1, split into BatchNorm folding, the channels-last layout and the stages."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

from amc_env import prune
from amc_env.base.devices import num_threads
from amc_env.scheduling.scheduler import Scheduler
from experiments.benchmarks.latency import relative_times
from experiments.benchmarks.zoo import init_untrained_

HEADER = [
    "network and threads",
    "norms folded",
    "and channels last",
    "`schedule`",
    "from the stages alone",
    "merges",
    "concurrent stages",
]


class Siblings(nn.Module):
    """Four narrow convolutions with BatchNorm that read the same input: two are 1 x 1 and two are 3 x 3."""

    def __init__(self, channels: int = 16) -> None:
        super().__init__()
        self.branches = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(channels, channels // 4, size, padding=size // 2, bias=False),
                nn.BatchNorm2d(channels // 4),
                nn.ReLU(),
            )
            for size in (1, 3, 1, 3)
        )

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([branch(x) for branch in self.branches], 1)


def rows() -> Iterator[list[str]]:
    """Speed-ups over eager PyTorch, for untrained networks."""
    from torchvision.models import googlenet, squeezenet1_1

    torch.manual_seed(0)
    photo, small = torch.randn(4, 3, 224, 224), torch.randn(4, 16, 16, 16)
    inception = init_untrained_(googlenet(aux_logits=False, init_weights=False), photo)
    cases = {
        "GoogLeNet": (prune(inception, photo, 0.25), photo),
        "SqueezeNet": (prune(init_untrained_(squeezenet1_1(), photo), photo, 0.25), photo),
        "narrow siblings": (init_untrained_(nn.Sequential(*(Siblings() for _ in range(8))), small), small),
    }
    for name, (model, x) in cases.items():
        for threads in sorted({1, torch.get_num_threads()}):
            with num_threads(threads):
                scheduler = Scheduler(model, x[:1])
                found = scheduler.schedule()
                best = scheduler.fastest(found)
                variants = model, found.folded or model, found.channels_last or found.folded or model, best
                _, folded, channels_last, final = relative_times(*(partial(module, x[:1]) for module in variants))
            counts = (found.merges, found.concurrent) if best is found.staged else (0, 0)
            speed_ups = (f"{ratio:.2f}" for ratio in (1 / folded, 1 / channels_last, 1 / final, channels_last / final))
            yield [f"{name}, {threads}", *speed_ups, *map(str, counts)]
