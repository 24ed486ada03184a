import json
from types import SimpleNamespace

import pytest

from agents import search
from agents.loop import early_stopping
from agents.loop.early_stopping import EarlyStopping
from agents.loop.episode import Episode
from amc_env.reward import Reward

pytestmark = pytest.mark.usefixtures("one_size_programs")


def stop_after(own, unseen):
    """Episode n has the divergence `own(n)` on its samples, and `unseen(n)` on others. At most 80 run."""
    problem = SimpleNamespace(
        outcomes=SimpleNamespace(reward=Reward("divergence")),
        evaluate=lambda rows, split: [{"objective": -unseen(n), "divergence": unseen(n)} for (n,) in rows],
    )
    stopping, episodes = EarlyStopping(problem), []
    for n in range(80):
        episodes.append(Episode(n, [], [n], -own(n), -own(n), None, own(n), 1, 1, 0))
        if stopping.should_stop(episodes):
            break
    return len(episodes), stopping.has_gained


def test_only_a_gain_on_unseen_samples_keeps_the_search_going():
    def falling(n):
        return 0.99**n

    assert stop_after(falling, lambda n: 1.0) == (16, False)
    assert stop_after(falling, falling) == (80, True)
    assert stop_after(falling, lambda n: falling(min(n, 23))) == (40, True)


def test_a_search_that_stopped_early_is_finished_and_episodes_overrides_the_stop(trained, data, tmp_path, monkeypatch):
    monkeypatch.setattr(early_stopping, "MIN_GAIN", 1.0)  # no gain is large enough
    options = {"agent": "random", "calibration_images": 64, "validation_images": 96, "quiet": True}
    search(trained, data, out=tmp_path, **options)
    best = (tmp_path / "best.json").read_text()
    assert (json.loads(best)["episodes"], json.loads(best)["episode"]) == (16, 0)
    search(trained, data, resume=tmp_path, quiet=True)
    assert (tmp_path / "best.json").read_text() == best
    search(trained, data, resume=tmp_path, episodes=26, quiet=True)
    assert len((tmp_path / "episodes.jsonl").read_text().splitlines()) == 26
