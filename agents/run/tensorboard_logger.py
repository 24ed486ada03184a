"""Logging a run's scalars, and bar charts of its preserve ratios, to TensorBoard."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from numpy import asarray

from agents.loop.episode import Episode
from amc_env.base.event_file import EventFile

MAX_LABELS = 60


class TensorBoardLogger:
    def __init__(self, run: Path, decision_names: Sequence[str]) -> None:
        self._events = EventFile(run)
        self._names = decision_names
        self._best: Episode | None = None

    def record(self, episode: Episode, metrics: Mapping[str, float]) -> None:
        if self._best is None or episode.sort_key > self._best.sort_key:
            self._best = episode
            self.draw("ratios/best", episode.action_list, episode.episode)
        scalars = {
            "objective/episode": episode.objective,
            "objective/best": self._best.objective,
            "reward/episode": episode.reward,
            "reward/best": self._best.reward,
            # TensorBoard sorts its sections by name, and opens only the first two. The tags below are named to sort
            # after these, so that the learning curves are visible when the page loads.
            "score/accuracy": episode.accuracy,
            "score/divergence": episode.divergence,
            "size/cost_macs": episode.macs,
            "size/cost_params": episode.params,
            "size/cost_latency": episode.latency,
            "wall/hits": episode.wall_hits,
            **metrics,
        }
        self._events.add(scalars, episode.episode)

    def draw(self, tag: str, action_list: Sequence[float], step: int) -> None:
        # A bare canvas, since pyplot would touch the user's own figures and backend.
        figure = Figure(figsize=(8, 3.5), dpi=90, layout="tight")
        axes = figure.subplots()
        axes.bar(range(len(action_list)), action_list)
        axes.set(ylim=(0, 1.02), ylabel="preserve ratio")
        stride = -(-len(self._names) // MAX_LABELS)
        axes.set_xticks(
            range(0, len(self._names), stride), self._names[::stride], rotation=90, size=8, parse_math=False
        )
        canvas = FigureCanvasAgg(figure)
        canvas.draw()
        self._events.add_image(tag, asarray(canvas.buffer_rgba())[..., :3], step)
