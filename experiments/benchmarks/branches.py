"""What `schedule` gains at batch 1, apart from what folding the norms and the layout do."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

from amc_env import prune
from amc_env.base.devices import num_threads
from amc_env.scheduling.scheduler import Scheduler
from experiments.benchmarks.latency import race
from experiments.benchmarks.zoo import enliven

HEADER = [
    "network and threads",
    "norms folded",
    "and channels last",
    "`schedule`",
    "by its stages",
    "merges",
    "concurrent stages",
    "target",
]


class Siblings(nn.Module):
    """Four thin convolutions with norms, two of them 1 x 1 and two 3 x 3, side by side."""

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
    """Untrained networks; each figure is how many times as fast as eager."""
    from torchvision.models import googlenet, squeezenet1_1

    torch.manual_seed(0)
    photo, small = torch.randn(4, 3, 224, 224), torch.randn(4, 16, 16, 16)
    cases = {
        "GoogLeNet": (prune(enliven(googlenet(aux_logits=False, init_weights=False), photo), photo, 0.25), photo, "1"),
        "SqueezeNet": (prune(enliven(squeezenet1_1(), photo), photo, 0.25), photo, "1"),
        "thin siblings": (enliven(nn.Sequential(*(Siblings() for _ in range(8))), small), small, "3"),
    }
    for name, (model, x, target) in cases.items():
        for threads in sorted({1, torch.get_num_threads()}):
            with num_threads(threads):
                scheduler = Scheduler(model, x[:1])
                found = scheduler.schedule()
                best = scheduler.fastest(found)
                rivals = model, found.folded or model, found.arranged or found.folded or model, best
                _, folded, arranged, final = race(*(partial(module, x[:1]) for module in rivals))
            counts = (found.merges, found.concurrent) if best is found.staged else (0, 0)
            gains = (f"{gain:.2f}" for gain in (1 / folded, 1 / arranged, 1 / final, arranged / final))
            yield [f"{name}, {threads}", *gains, *map(str, counts), target]
