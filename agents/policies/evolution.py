"""A (1+1) evolution: small exchanges that keep the budget, raced against the incumbent on growing samples."""

from collections.abc import Callable, Sequence

import numpy as np

from agents.policies.agent import FixedActions, Policy
from amc_env.constraints.widths import nearest
from amc_env.wall import Wall, vary
from amc_env.wrappers import MAX_REACH, MIN_REACH, Env, Transition

# A mutation changes a preserve ratio by a share of its reach from this interval. No partner changes by more than the
# interval's upper end.
STEPS = 0.1, 0.6
# The share of the mutations that drop a block or bring one back, if any may be dropped.
FLIP_SHARE = 0.25
# After this many mutations that were all tried before, one is tried again.
MAX_ATTEMPTS = 30

# One later round of a race: its number of samples, and a function that gives each plan's objective on them.
Round = tuple[int, Callable[[Sequence[Sequence[int]]], list[float]]]


class EvolutionAgent:
    """A challenger that beats the incumbent on the episodes' `samples` must keep its lead through the later `rounds`.

    The lead is that in the mean over all samples so far. An exchange that wins is tried once more.
    """

    def __init__(
        self,
        env: Env,
        wall: Wall,
        sizes: Sequence[int],
        start: Sequence[int],
        samples: int,
        rounds: Sequence[Round],
        seed: int,
    ) -> None:
        self.env, self._wall, self._sizes, self._samples, self._rounds = env, wall, np.array(sizes), samples, rounds
        self._incumbent, self._objective = np.array(start), -np.inf
        self._generator, self._tried = np.random.default_rng(seed), set[tuple[int, ...]]()
        self._next: np.ndarray | None = self._incumbent

    def policy(self) -> Policy:
        for _ in range(MAX_ATTEMPTS):
            levels = self._wall.project((self._mutate() if self._next is None else self._next).tolist())
            self._next = None
            if tuple(levels) not in self._tried:
                break
        self._tried.add(tuple(levels))
        return FixedActions.asking_for(levels / self._sizes)

    def learn(self, transitions: Sequence[Transition]) -> dict[str, float]:
        levels, objective = np.array(transitions[-1].info["widths"]), transitions[-1].info["objective"]
        if self._objective == -np.inf:
            self._incumbent, self._objective = levels, objective
        elif self._wins(levels, objective):
            again = [nearest(*pair) for pair in zip(self._wall.choices, 2 * levels - self._incumbent, strict=True)]
            self._next = self._rebalance(self._wall.apply_gates(np.where(levels > 0, again, 0)), fixed=-1)
            self._incumbent, self._objective = levels, objective
        return {"train/incumbent": self._objective}

    def _wins(self, challenger: np.ndarray, objective: float) -> bool:
        lead = objective - self._objective
        for samples, objectives in self._rounds:
            if lead > 0:
                ours, theirs = objectives([challenger.tolist(), self._incumbent.tolist()])
                lead += (ours - theirs) * samples / self._samples
        return lead > 0

    def _mutate(self) -> np.ndarray:
        """Change one decision of the incumbent, and let others pay for it or use what it frees."""
        wall, levels, generator = self._wall, self._incumbent.copy(), self._generator
        gates, free = np.flatnonzero(wall.min_levels == 0), self._free(levels)
        if len(gates) and (generator.random() < FLIP_SHARE or not len(free)):
            index = generator.choice(gates)
            ratio = 0 if levels[index] else (levels / self._sizes).sum() / max(np.count_nonzero(levels), 1)
            for inner in np.flatnonzero(wall.gates == index):
                levels[inner] = nearest(self._options(inner), ratio * self._sizes[inner]) if ratio else 0
        elif len(free):
            options = self._options(index := generator.choice(free))
            wanted = levels[index] + generator.choice([-1, 1]) * generator.uniform(*STEPS) * self._reach(index)
            levels[index] = nearest(options[options != levels[index]], wanted)
        else:
            return levels
        return self._rebalance(levels, fixed=index)

    def _rebalance(self, levels: np.ndarray, fixed: int) -> np.ndarray:
        """Lower decisions in a random order until the plan fits, then raise them as far as it still does."""
        order = [index for index in self._generator.permutation(self._free(levels)) if index != fixed]
        for index in order * 2:
            options = self._options(index)
            position, distances = options.searchsorted(levels[index]), np.abs(options - levels[index])
            is_near = (distances <= STEPS[1] * self._reach(index)) | (np.abs(np.arange(len(options)) - position) <= 1)
            fitting = options[is_near][self._wall.fits(vary(levels, index, options[is_near]))]
            levels[index] = fitting[-1] if len(fitting) else options[is_near][0]
        return levels

    def _free(self, levels: np.ndarray) -> np.ndarray:
        return np.array([index for index in np.flatnonzero(levels) if len(self._options(index)) > 1], dtype=np.int64)

    def _options(self, index: int | np.integer) -> np.ndarray:
        return np.asarray(self._wall.choices[index][self._wall.choices[index] > 0])

    def _reach(self, index: int) -> float:
        return float(np.clip(self._incumbent[index] / self._sizes[index], MIN_REACH, MAX_REACH) * self._sizes[index])
