import gc

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import settings

from amc_env.base.telemetry import turn_telemetry_off_
from amc_env.data.fingerprints import digest_weights
from amc_env.latency import profiler, timing
from amc_env.parts import choosing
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
def brief_run_folders(request):
    """Loading each program back and drawing TensorBoard's charts are slow.

    So in this process, only the modules that set `COMPLETE_RUN_FOLDERS` do them.
    """
    with pytest.MonkeyPatch.context() as patch:
        if not getattr(request.module, "COMPLETE_RUN_FOLDERS", False):
            patch.setattr("agents.run.folder.check_opens", lambda content: None)
            patch.setattr("agents.run.tensorboard_logger.TensorBoardLogger.draw", lambda *given: None)
        yield


@pytest.fixture
def one_size_programs(monkeypatch):
    """Halves the time of an export, for tests that do not run the program at other sizes."""
    monkeypatch.setattr("amc_env.deploy.free_axes._other_lengths", lambda *given: {})


@pytest.fixture(scope="session", autouse=True)
def cached_traces():
    """Hundreds of tests analyse the same few networks. Those that their `repr` describes in full are traced once."""
    traces, trace_network = {}, choosing.trace_network

    def cached(model, example, version):
        modules = list(model.modules())
        is_standard = all(type(each).__module__.startswith(("torch.nn.modules", "models.networks")) for each in modules)
        hooks = sum(len(each._forward_hooks) + len(each._forward_pre_hooks) for each in modules)
        if not is_standard or hooks > 1 or any("forward" in vars(each) for each in modules):  # a working copy has one
            return trace_network(model, example, version)
        inputs = str((example.structure, [(x.shape, x.dtype) for x in example.tensors]))
        if (key := (repr(model), digest_weights(model), inputs, version)) not in traces:
            traces[key] = trace_network(model, example, version)
        return traces[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(choosing, "trace_network", cached)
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
