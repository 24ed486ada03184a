import io
import json
import pickle
import re
import shutil
import subprocess
import sys
import zipfile
from html.parser import HTMLParser

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

from agents import search
from amc_env import InputError, load_pruned
from amc_env.data.batch import Batch
from amc_env.deploy import onnx_export
from amc_env.latency.timing import Timing
from amc_env.scheduling.scheduler import Scheduler
from models.loading.zoo import ARCHITECTURES
from tests.experiments.test_commands import ROOT, SMALL, amc, best
from tests.networks import Net, calibrate_norms_, conv, head, images, siblings, unit

IN_A_NEW_PROCESS = """
import sys, torch
from amc_env import load_pruned
from models.loading.zoo import ARCHITECTURES
model, x = load_pruned(ARCHITECTURES["resnet"].build(1, 10), sys.argv[1]), torch.randn(8, 1, 28, 28)
torch.testing.assert_close(model.eval()(x), torch.export.load(sys.argv[1] + "/model.pt2").module()(x))
optimizer, losses = torch.optim.SGD(model.train().parameters(), 0.01), []
for _ in range(5):
    optimizer.zero_grad()
    losses.append(torch.nn.functional.cross_entropy(model(x), torch.arange(8)))
    losses[-1].backward()
    optimizer.step()
assert losses[-1] < losses[0] and type(model.layer1[1]) is torch.nn.Identity
"""
ODD_NAME = "<img src=x onerror=alert(1)>" + "long" * 30


@pytest.fixture(scope="module")
def run(tmp_path_factory, few_images):
    """The embedded ResNet, with a block dropped."""
    folder = tmp_path_factory.mktemp("onnx_export")
    (folder / "mine.txt").write_text("layer1.1.conv1: 0\nlayer2.0.conv1: 0.5")
    sources = ["--model", "resnet", "--data", few_images, *SMALL]
    assert amc("apply", "--actions", folder / "mine.txt", *sources, "--out", folder / "run") == 0
    return folder / "run"


@pytest.fixture(scope="module")
def branched(tmp_path_factory):
    """A search from Python, with no labels."""
    torch.manual_seed(0)
    model, out = nn.Sequential(unit(3, 16), siblings()), tmp_path_factory.mktemp("branched")
    model.add_module(ODD_NAME, head(16))
    search(calibrate_norms_(model, images()), images(200), 0.7, reward="divergence", episodes=5, out=out, quiet=True)
    return out


def outputs_of(file, x):
    return torch.from_numpy(onnxruntime.InferenceSession(file).run(None, {"input": x.numpy()})[0])


def expected_of(run, x):
    return torch.export.load(run / "model.pt2").module()(x)


def test_onnx_is_one_file_with_a_dynamic_batch_and_its_preprocessing(run, tmp_path):
    assert amc("export", run, "--out", tmp_path / "net.onnx") == 0
    (file,) = tmp_path.iterdir()
    for x in (torch.randn(1, 1, 28, 28), torch.randn(7, 1, 28, 28)):
        torch.testing.assert_close(outputs_of(file, x), expected_of(run, x), atol=1e-3, rtol=1e-3)
    metadata = {entry.key: json.loads(entry.value) for entry in onnx.load(file).metadata_props}
    assert (metadata["mean"], metadata["std"], metadata["amc_prune"]["format"]) == ([0.286], [0.353], 1)
    assert str(ROOT).encode() not in file.read_bytes()


def test_the_pt2_file_contains_no_local_paths(run):
    assert str(ROOT).encode() not in (run / "model.pt2").read_bytes()


def test_the_opset_and_the_batch_size_can_be_fixed(run, tmp_path):
    assert amc("export", run, "--opset", 11, "--batch", 3, "--out", tmp_path / "net.onnx") == 0
    model, x = onnx.load(tmp_path / "net.onnx"), torch.randn(3, 1, 28, 28)
    assert model.opset_import[0].version == 11 and model.graph.input[0].type.tensor_type.shape.dim[0].dim_value == 3
    assert str(ROOT).encode() not in (tmp_path / "net.onnx").read_bytes()
    torch.testing.assert_close(outputs_of(tmp_path / "net.onnx", x), expected_of(run, x), atol=1e-3, rtol=1e-3)


def test_int8_with_an_old_opset_a_dynamic_batch_and_two_inputs_that_must_be_positive(tmp_path, capfd):
    def forward(s, x, y):
        return s.b(s.a(x.log()).relu().view(x.size(0), -1)) + y

    model, inputs = Net(forward, a=conv(3, 8), b=nn.Linear(8 * 64, 4)).eval(), (images().exp(), torch.rand(64, 4))
    search(model, (inputs,), reward="divergence", agent="uniform", out=tmp_path / "run", quiet=True)
    np.savez(tmp_path / "data.npz", x_0=inputs[0], x_1=inputs[1])
    assert (
        amc("export", tmp_path / "run", "--format", "onnx", "--opset", 13, "--int8", "--data", tmp_path / "data.npz")
        == 0
    )
    assert float(re.search(r"divergence +0 +([\d.]+)", capfd.readouterr().out)[1]) < 0.5


def test_a_failed_export_prints_no_graph(capfd):
    with pytest.raises(InputError, match="cannot be written as ONNX"):
        onnx_export.checked_onnx(Net(lambda s, x: torch.special.bessel_j0(x)), Batch((images(2),)), 13, None)
    assert capfd.readouterr().out == ""


def test_an_onnx_file_with_wrong_outputs_is_not_written(run, tmp_path, monkeypatch, capsys):
    export = onnx_export.to_onnx
    monkeypatch.setattr(
        onnx_export, "to_onnx", lambda _, *a, **k: export(ARCHITECTURES["resnet"].build(1, 10).eval(), *a, **k)
    )
    assert amc("export", run, "--opset", 17, "--out", tmp_path / "net.onnx") == 2
    assert "its outputs differ" in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_int8_reports_the_files_actual_accuracy(run, few_images, tmp_path, capsys):
    file, test = tmp_path / "small.onnx", np.load(few_images / "test.npz")
    assert amc("export", run, "--int8", "--opset", 17, "--out", file) == 0
    out = capsys.readouterr().out
    whole, small = map(float, re.search(r"test accuracy +([\d.]+)% +([\d.]+)%", out).groups())
    predictions = outputs_of(file, (torch.tensor(test["x"])[:, None] / 255 - 0.286) / 0.353).argmax(1).numpy()
    assert small == pytest.approx(100 * (predictions == test["y"]).mean(), abs=0.1) and small > whole - 2
    assert "latency" in out and "QuantizeLinear" in {node.op_type for node in onnx.load(file).graph.node}


def test_int8_after_a_search_from_python_asks_for_data(branched, tmp_path, capsys):
    flags = ["export", branched, "--int8", "--opset", 17, "--batch", 3, "--out", tmp_path / "small.onnx"]
    assert amc(*flags) == 2 and "give --data" in capsys.readouterr().err
    np.savez(tmp_path / "data.npz", x=images(50).numpy())
    assert amc(*flags, "--data", tmp_path / "data.npz") == 0 and "divergence" in capsys.readouterr().out


@pytest.mark.parametrize("kind", ["onnx", "pt2"])
def test_scheduled_exports_contain_the_merged_layers(kind, branched, tmp_path, monkeypatch):
    monkeypatch.setattr(Scheduler, "_measure", lambda self, window, stages, values: [1.0] * len(stages))
    monkeypatch.setattr(Scheduler, "_is_faster", lambda *_: True)
    monkeypatch.setattr("experiments.jobs.export_network.compare", lambda *_: Timing(0.5, 1.0, 0.0))
    file, x = tmp_path / f"net.{kind}", images(3)
    assert amc("export", branched, "--schedule", "--out", file) == 0
    if kind == "onnx":
        found, convolutions = outputs_of(file, x), sum(node.op_type == "Conv" for node in onnx.load(file).graph.node)
    else:
        program = torch.export.load(file)
        found, convolutions = program.module()(x), sum("conv2d" in str(node.target) for node in program.graph.nodes)
    assert convolutions == 2
    torch.testing.assert_close(found, expected_of(branched, x), atol=1e-4, rtol=1e-4)


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.mark.parametrize(
    "entry", ["data/sample_inputs/model.pt", "data/weights/model.pt", "data/constants/opaque_obj_0"]
)
def test_a_pt2_file_that_holds_a_pickle_is_refused_without_unpickling(entry, run, tmp_path, capsys):
    changed, payload = shutil.copytree(run, tmp_path / "run"), io.BytesIO()
    torch.save(Touch(tmp_path / "opened"), payload, pickle_module=pickle)
    with zipfile.ZipFile(run / "model.pt2") as old, zipfile.ZipFile(changed / "model.pt2", "w") as new:
        for name, content in (
            {n: old.read(n) for n in old.namelist()} | {f"archive/{entry}": payload.getvalue()}
        ).items():
            new.writestr(name, content)
    assert amc("export", changed, "--format", "onnx") == 2
    assert capsys.readouterr().err.count("\n") == 1 and not (tmp_path / "opened").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--int8", "give --format onnx"),
        ("--format csv --schedule", "onnx or pt2"),
        ("--format onnx --batch 0", "whole number"),
        ("--format onnx --int8 --opset 11", "13 or more"),
        ("--format onnx --int8 --data nowhere", "does not exist"),
        ("--format onnx --opset 99", "cannot write opset 99"),
    ],
)
def test_bad_flags(flags, message, run, capsys):
    before = set(run.iterdir())
    assert amc("export", run, *flags.split()) == 2
    assert message in capsys.readouterr().err and set(run.iterdir()) == before


def test_a_twice_pruned_network_loads_into_the_original_class_in_a_new_process(run, few_images, tmp_path):
    flags = ["--model", "resnet", "--weights", run / "pruned.safetensors", "--budget", 0.7, "--agent", "sensitivity"]
    assert amc("search", *flags, "--data", few_images, *SMALL, "--out", tmp_path) == 0
    assert best(tmp_path)["before"]["macs"] == best(run)["after"]["macs"] and best(run)["dropped"] == ["layer1.1"]
    assert best(tmp_path)["before"]["test_accuracy"] == pytest.approx(best(run)["after"]["test_accuracy"], abs=0.001)
    subprocess.run([sys.executable, "-c", IN_A_NEW_PROCESS, tmp_path], cwd=ROOT, check=True)


def test_a_dropped_block_stays_dropped_through_export_and_apply(run, tmp_path):
    assert amc("export", run, "--out", tmp_path / "list.csv") == 0
    assert amc("apply", "--actions", tmp_path / "list.csv", "--out", tmp_path / "again") == 0
    models = [load_pruned(ARCHITECTURES["resnet"].build(1, 10), folder) for folder in (run, tmp_path / "again")]
    torch.testing.assert_close(*(model.state_dict() for model in models))


def test_the_report_is_complete_and_self_contained_and_escapes_names(branched):
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, pairs: tags.append((tag, dict(pairs))), texts.append
    parser.feed((branched / "report.html").read_text())
    text = " ".join(texts)
    assert not any(tag in ("script", "img", "image", "link") or "src" in attributes for tag, attributes in tags)
    assert all(value.startswith("#") for _, pairs in tags for name, value in pairs.items() if name.endswith("href"))
    assert sum(tag == "use" and "var(--kept)" in attributes["style"] for tag, attributes in tags) == 2 * 5
    assert all(f"{g['width']} of {g['original_width']}" in text and g["name"] in text for g in best(branched)["groups"])
    assert ODD_NAME in text and best(branched)["locked"][0]["reason"] in text and "load_pruned(Sequential" in text


BROWSER = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")


@pytest.mark.skipif(BROWSER is None, reason="Chromium is not installed")
def test_the_report_fits_a_phone(branched, tmp_path):
    sync_api = pytest.importorskip("playwright.sync_api")
    with sync_api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=BROWSER)
        page, requests = browser.new_page(viewport={"width": 360, "height": 640}), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto((branched / "report.html").as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") <= 360 and len(requests) == 1
        assert [chart.bounding_box()["width"] > 300 for chart in page.locator("svg").all()] == [True, True]
        bars = zip(page.locator(".kept").all(), page.locator(".whole").all(), strict=True)
        shares = [kept.bounding_box()["width"] / whole.bounding_box()["width"] for kept, whole in bars]
        assert shares == pytest.approx(best(branched)["action_list"], abs=0.02)
        browser.close()
