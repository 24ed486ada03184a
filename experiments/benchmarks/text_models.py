"""Trained text models, searched by `amc search` and evaluated as the folder that `export --format hf` writes."""

import json
import math
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from amc_env.errors import InputError
from experiments.benchmarks.peer_heads import torch_pruning_transformer
from experiments.benchmarks.searches import run_search
from experiments.benchmarks.tables import mean_and_std

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
# Perplexity is measured on the start of the test text, in blocks of this many tokens.
BLOCK, TEST_BLOCKS = 256, 128
HEADER = [
    "benchmark",
    "MACs, %",
    "before",
    "after",
    "Torch-Pruning",
    "times as fast",
    "seeds",
    "threads",
    "minutes",
    "peak GB",
]


@dataclass(frozen=True)
class Case:
    model: str
    folder: str
    budget: float
    flags: tuple[str, ...] = ()


CASES = {
    "distilbert-50": Case(DISTILBERT, "sst2", 0.5, ("--runtime", "onnx")),
    "distilbert-20": Case(DISTILBERT, "sst2", 0.2),
    "distilbert-25-refit": Case(DISTILBERT, "sst2", 0.25, ("--recovery", "refit")),
    "distilgpt2": Case("distilbert/distilgpt2", "wikitext2", 0.75),
    "distilgpt2-refit": Case(
        "distilbert/distilgpt2", "wikitext2", 0.75, ("--agent", "sensitivity", "--recovery", "refit")
    ),
    "smollm2": Case(SMOLLM2, "wikitext2", 0.8),
    "smollm2-refit": Case(SMOLLM2, "wikitext2", 0.8, ("--recovery", "refit")),
    "smollm2-uniform": Case(
        SMOLLM2, "wikitext2", 0.8, ("--agent", "uniform", "--prior", "none", "--recovery", "refit")
    ),
}


def find_files(name: str, data: Path | None) -> tuple[Path, Path]:
    folder = CASES[name].folder
    files = [next((data / folder).glob(f"{split}.*"), None) if data else None for split in ("train", "test")]
    if files[0] is None or files[1] is None:
        raise InputError(
            f"the {name} benchmark needs its data: give --data a folder with {folder}/train and test files"
        )
    return files[0], files[1]


def row(name: str, data: Path | None, seeds: int) -> list[str]:
    """The scores are accuracies in per cent, or perplexities. The search is not given the test file."""
    import transformers

    transformers.logging.disable_progress_bar()
    case, (train, test) = CASES[name], find_files(name, data)
    is_text, tokenizer = train.suffix == ".txt", transformers.AutoTokenizer.from_pretrained(case.model)
    auto: Any = transformers.AutoModelForCausalLM if is_text else transformers.AutoModelForSequenceClassification
    score, runs = (_perplexity if is_text else _accuracy)(tokenizer, test), []
    for seed in range(seeds):
        with tempfile.TemporaryDirectory() as scratch:
            run, folder = Path(scratch, "run"), Path(scratch, "exported")
            flags = ["--model", f"hf:{case.model}", "--data", str(train), "--budget", str(case.budget), *case.flags]
            seconds, gigabytes = run_search([*flags, "--seed", str(seed), "--out", str(run)])
            export = [sys.executable, "-m", "experiments.export", str(run), "--format", "hf", "--out", str(folder)]
            subprocess.run(export, check=True, stdout=subprocess.DEVNULL)
            after = score(auto.from_pretrained(folder, trust_remote_code=True))
            best = json.loads((run / "best.json").read_text())
        times = [best[side]["latencies"][0]["ms"] for side in ("before", "after")]
        runs.append(
            (best["after"]["macs"] / best["before"]["macs"], after, times[0] / times[1], seconds / 60, gigabytes)
        )
        print(f"{name}, seed {seed}: {after:.2f} in {seconds:.0f} s, {best['after']}", file=sys.stderr, flush=True)
    shares, scores, speeds, minutes, memories = zip(*runs, strict=True)
    original, ids = auto.from_pretrained(case.model, dtype=torch.float32), torch.ones(2, best["input"]["shapes"][0][0])
    peer, label = torch_pruning_transformer(original, {"input_ids": ids.long()}, case.budget)
    return [
        name,
        f"{100 * statistics.mean(shares):.1f}",
        f"{score(original):.2f}",
        mean_and_std(scores, 2),
        f"{score(peer):.2f} ({label})",
        mean_and_std(speeds, 2),
        str(seeds),
        str(torch.get_num_threads()),
        mean_and_std(minutes, 1),
        f"{max(memories):.1f}",
    ]


def _accuracy(tokenizer: Any, file: Path) -> Callable[[Any], float]:
    rows = sorted((line.split("\t") for line in file.read_text().splitlines()[1:]), key=lambda row: len(row[0]))

    @torch.no_grad()
    def is_right(model: Any) -> Iterator[Tensor]:
        for start in range(0, len(rows), 32):
            sentences, labels = zip(*rows[start : start + 32], strict=True)
            logits = model(**tokenizer(list(sentences), padding=True, return_tensors="pt")).logits
            yield logits.argmax(1) == torch.tensor(list(map(int, labels)))

    return lambda model: 100 * float(torch.cat(list(is_right(model))).float().mean())


def _perplexity(tokenizer: Any, file: Path) -> Callable[[Any], float]:
    ids = tokenizer(file.read_text(), verbose=False)["input_ids"]
    blocks = torch.tensor(ids[: BLOCK * min(TEST_BLOCKS, len(ids) // BLOCK)]).view(-1, 1, BLOCK)

    @torch.no_grad()
    def perplexity(model: Any) -> float:
        return math.exp(statistics.mean(float(model(block, labels=block).loss) for block in blocks))

    return perplexity
