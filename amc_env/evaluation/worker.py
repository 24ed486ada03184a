"""The code that runs in a Ray worker process.

It is in `amc_env` because a worker's current folder may hold a package of the user's that is also named `agents`.
"""

import pickle
from collections.abc import Callable

import torch
from cachetools import LRUCache, cached

from amc_env.evaluation.evaluator import ProxyScorer
from amc_env.evaluation.metrics import Score
from amc_env.surgery.plan import Plan


def warm_up() -> None:
    """Does nothing. Calling it makes a worker import this module, and PyTorch with it."""


def score_plan(key: str, fetch: Callable[[], bytes], plan: Plan) -> Score:
    """Score `plan` with the pickled scorer that `fetch` returns. A process fetches it only once for each `key`."""
    torch.set_num_threads(1)  # so that a score does not depend on the machine's number of cores
    return _load(key, fetch)(plan)


@cached(LRUCache(maxsize=1), key=lambda key, fetch: key)
def _load(key: str, fetch: Callable[[], bytes]) -> ProxyScorer:
    scorer: ProxyScorer = pickle.loads(fetch())  # written by this search's driver, and never read from a file
    return scorer
