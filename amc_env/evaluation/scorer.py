"""`Scorer`: scores a recovered network on one evaluation set."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import nn

from amc_env.evaluation.evaluation_set import EvaluationSet
from amc_env.evaluation.metrics import Score
from amc_env.recovery.recovered import Recovered
from amc_env.surgery.plan import Plan


@dataclass(frozen=True)
class Scorer:
    """`original` is the module that pruned copies are made from.

    It is None if only the trace is run, so that a module that cannot be pickled does not stop the workers.
    """

    samples: EvaluationSet
    original: nn.Module | None

    def __call__(self, recovered: Recovered) -> Score:
        def as_module() -> nn.Module:
            assert self.original is not None
            return recovered.as_module(self.original)

        return self.samples.score(recovered.network.outputs, as_module)

    def after(self, recover: Callable[[Plan], Recovered], plan: Plan) -> Score:
        return self(recover(plan))
