"""Measures text generation beside eager and, if it is installed, llama.cpp: speed, size and quality."""

import argparse
import importlib
import inspect
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch

import spotweld
from benchmarks import generation_report, llama_cpp_peer, machine
from benchmarks.generation_report import Entry, Run
from benchmarks.timing import take_turn

ROOT = Path(__file__).parents[1]
MODELS = {"smol_135m": "HuggingFaceTB/SmolLM2-135M-Instruct", "smol_360m": "HuggingFaceTB/SmolLM2-360M-Instruct"}
OWN_CONTENDERS = ("eager:float32", "spotweld:float32", "spotweld:int8", "spotweld:int4")
PEERS = ("llama.cpp:Q8_0", "llama.cpp:Q4_0")
MAX_LENGTH = 4096
STEPS = 48
# Each column's sequences, the length of their prompts, and whether it times the prompt or the steps after it.
COLUMNS = {"prompt": (1, 512, True), "generating": (1, 8, False), "deep": (1, 2048, False), "batch": (8, 8, False)}
# Quality is measured on these modules' documentation, which is English that needs no download.
PROSE_MODULES = ("_pydecimal", "doctest", "difflib", "configparser", "typing", "logging")
PASSAGE_TOKENS = 384
CONTEXT_TOKENS = 128  # Predictions from less context than this do not count.


class Contender(Protocol):
    file_bytes: int

    def seconds(self, prompts: torch.Tensor, steps: int) -> tuple[float, float]:
        """For reading the prompts, and for so many steps after them."""

    def logits(self, tokens: torch.Tensor) -> torch.Tensor:
        """For each position of one sequence."""


class _Stopwatch:
    """A streamer that notes when the prompt, and then each token, arrives."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _tokens: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


class Generator:
    """A model with transformers' `generate`, which both eager and Spotweld have."""

    def __init__(self, model: Any, file_bytes: int) -> None:
        self._model, self.file_bytes = model, file_bytes

    def seconds(self, prompts: torch.Tensor, steps: int) -> tuple[float, float]:
        watch, start = _Stopwatch(), time.perf_counter()
        lengths = {"min_new_tokens": steps + 1, "max_new_tokens": steps + 1}
        mask = torch.ones_like(prompts)
        self._model.generate(prompts, attention_mask=mask, do_sample=False, streamer=watch, **lengths)
        _, first, *later = watch.times
        if len(later) != steps:
            raise RuntimeError(f"{steps} steps were asked for, and {len(later)} were taken")
        return first - start, watch.times[-1] - first

    def logits(self, tokens: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self._model(tokens[None]).logits[0]
        return logits.float()


def enter(name: str, model: Any, folder: Path) -> Contender:
    engine, weights = name.split(":")
    if engine == "llama.cpp":
        return llama_cpp_peer.Peer(model, weights, MAX_LENGTH, folder)
    if engine == "eager":
        return Generator(model, sum(parameter.nbytes for parameter in model.parameters()))
    quantize: Any = None if weights == "float32" else weights
    compiled = spotweld.for_generation(model, max_length=MAX_LENGTH, quantize=quantize, fallback=False)
    compiled.save(path := folder / f"{weights}.weld")
    return Generator(compiled, path.stat().st_size)


def passages(tokenize: Callable[[str], list[int]]) -> list[torch.Tensor]:
    def prose(name: str) -> str:
        module = importlib.import_module(name)
        members = [module, *(member for _, member in inspect.getmembers(module, inspect.isclass))]
        lines = (line for member in members for line in (inspect.getdoc(member) or "").splitlines())
        return " ".join(" ".join(line for line in lines if not line.lstrip().startswith(">>>")).split())

    return [torch.tensor(tokenize(prose(name)[: 12 * PASSAGE_TOKENS])[:PASSAGE_TOKENS]) for name in PROSE_MODULES]


def divergence(exact: torch.Tensor, logits: torch.Tensor) -> float:
    """The mean Kullback-Leibler divergence of predictions from exact ones, in nats."""
    log_p, log_q = (x[CONTEXT_TOKENS:].double().log_softmax(-1) for x in (exact, logits))
    return float(torch.nn.functional.kl_div(log_q, log_p, reduction="batchmean", log_target=True))


def tokens_a_second(contender: Contender, column: str, vocabulary: int) -> float:
    """On new prompts, so that nothing that was cached helps."""
    sequences, length, times_prompt = COLUMNS[column]
    reading, stepping = contender.seconds(torch.randint(vocabulary, (sequences, length)), 0 if times_prompt else STEPS)
    return sequences * (length / reading if times_prompt else STEPS / stepping)


def read_bandwidth() -> float:
    """Bytes a second, from summing a tensor that is far larger than any cache."""
    data = torch.ones(1 << 27)
    return data.nbytes / take_turn(data.sum)


def measure(model: Any, names: Sequence[str], texts: Sequence[torch.Tensor], rounds: int) -> dict[str, Entry]:
    """Contenders take turns at each column, so that a busy machine slows all of them alike."""
    vocabulary = model.config.vocab_size
    with tempfile.TemporaryDirectory() as folder:
        contenders = {name: enter(name, model, Path(folder)) for name in names}
        rates: dict[str, dict[str, list[float]]] = {name: {} for name in names}
        for column, (sequences, _, _) in COLUMNS.items():
            taking_part = [name for name in names if sequences == 1 or name not in PEERS]
            for name in taking_part:
                contenders[name].seconds(torch.randint(vocabulary, (sequences, 16)), 2)
            for name in taking_part * rounds:
                rates[name].setdefault(column, []).append(tokens_a_second(contenders[name], column, vocabulary))
        divergences: dict[str, list[float]] = {name: [] for name in names}
        for text in texts:
            exact = model(text[None]).logits[0]
            for name, contender in contenders.items():
                divergences[name].append(divergence(exact, contender.logits(text)))
    return {
        name: Entry(
            {column: statistics.median(samples) for column, samples in rates[name].items()},
            contenders[name].file_bytes,
            statistics.mean(divergences[name]),
        )
        for name in names
    }


def parse_arguments(words: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./dev bench generation", description=__doc__)
    add, known = parser.add_argument, (*OWN_CONTENDERS, *PEERS)
    add("models", nargs="*", metavar="MODEL", help=f"some of {', '.join(MODELS)} (default: the first)")
    add("--with", dest="contenders", metavar="LIST", help=f"some of {','.join(known)}")
    add("--rounds", type=int, default=3, help="how many times each figure is measured (default: %(default)s)")
    add("--results", type=Path, default=ROOT / "build" / "bench-generation.json", metavar="FILE")
    add("--report", action="store_true", help=f"rewrite docs/{generation_report.PAGE.name}; alone, measure nothing")
    options = parser.parse_args(words)
    available = known if llama_cpp_peer.is_installed() else OWN_CONTENDERS
    options.contenders = options.contenders.split(",") if options.contenders else list(available)
    for name in options.contenders:
        if name not in known:
            parser.error(f"unknown contender {name!r}; the contenders are {', '.join(known)}")
        if name not in available:
            parser.error(f"{name} needs `pip install llama-cpp-python gguf`")
    if unknown := [name for name in options.models if name not in MODELS]:
        parser.error(f"unknown model {unknown[0]!r}; the models are {', '.join(MODELS)}")
    if options.rounds < 1:
        parser.error(f"--rounds must be at least 1, not {options.rounds}")
    options.models = options.models or ([] if options.report else list(MODELS)[:1])
    return options


@torch.no_grad()
def main(words: Sequence[str]) -> None:
    options = parse_arguments(words)
    runs = generation_report.load(options.results)
    described = machine.describe() + (f", {llama_cpp_peer.version()}" if set(PEERS) & set(options.contenders) else "")
    for name in options.models:
        transformers: Any = importlib.import_module("transformers")
        model = transformers.AutoModelForCausalLM.from_pretrained(MODELS[name], dtype=torch.float32).eval()
        texts = passages(transformers.AutoTokenizer.from_pretrained(MODELS[name]).encode)
        torch.manual_seed(0)
        entries = measure(model, options.contenders, texts, options.rounds)
        command = f"./dev bench generation {name} --rounds {options.rounds} --with {','.join(options.contenders)}"
        runs[name] = Run(MODELS[name].partition("/")[2], entries, read_bandwidth(), described, command)
        generation_report.store(options.results, runs)
        print(generation_report.table(runs[name]), flush=True)
    if options.report:
        if not runs:
            raise SystemExit(f"{options.results} holds no results; run ./dev bench generation first")
        generation_report.write_page(list(runs.values()))


if __name__ == "__main__":
    main(sys.argv[1:])
