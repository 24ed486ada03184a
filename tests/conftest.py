import gc

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import settings

from amc_env.base.telemetry import turn_telemetry_off_
from amc_env.latency import profiler, timing
from amc_env.problem import defaults
from models.loading.zoo import EMBEDDED_DATA
from tests.networks import blobs, small_resnet

turn_telemetry_off_()
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    """Imported libraries hold about a million permanent objects. Freezing them makes garbage collection faster."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def latency_cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("AMC_CACHE", str(folder))
    return folder


@pytest.fixture(scope="session", autouse=True)
def brief_timings():
    """Use the minimum number of rounds for a latency that is only reported. Budgets still get a full measurement."""

    def compare(reference, subject, seconds, until_stable):
        return timing.compare(reference, subject, seconds if until_stable else 0, until_stable)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(profiler, "compare", compare)
        yield


@pytest.fixture(scope="session", autouse=True)
def brief_distillations():
    """Every search distils, but for only two steps unless it gives `distill_samples`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(defaults, "DISTILL_SAMPLES", (64, 64))
        yield


@pytest.fixture(scope="module", autouse=True)
def unopened_programs(request):
    """Loading each program back is slow, so only the modules that set `OPENS_PROGRAMS` do it in this process."""
    with pytest.MonkeyPatch.context() as patch:
        if not getattr(request.module, "OPENS_PROGRAMS", False):
            patch.setattr("agents.run.folder.check_opens", lambda content: None)
        yield


@pytest.fixture(scope="session")
def data():
    return blobs(400, seed=1)


@pytest.fixture(scope="session")
def few_images(tmp_path_factory):
    """A data folder with the first few hundred of the embedded images."""
    folder = tmp_path_factory.mktemp("few-images")
    for split, count in (("train", 400), ("test", 250)):
        with np.load(EMBEDDED_DATA / f"{split}.npz") as arrays:
            np.savez(folder / f"{split}.npz", x=arrays["x"][:count], y=arrays["y"][:count])
    return folder


@pytest.fixture(scope="session")
def trained():
    torch.manual_seed(0)
    model, (x, y) = small_resnet(), blobs(1024, seed=2)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for batch in torch.arange(3 * 1024).remainder(1024).split(64):
        optimizer.zero_grad()
        F.cross_entropy(model(x[batch]), y[batch]).backward()
        optimizer.step()
    optimizer.zero_grad()
    return model.eval()
