import math

import pytest
import torch

from benchmarks import generation, generation_report
from benchmarks.generation_report import Entry, Run

RUN = Run(
    "Tiny",
    {
        "eager:float32": Entry({"generating": 12.2}, 538_000_000, 1e-9),
        "spotweld:int8": Entry({"prompt": 1200, "generating": 150, "batch": 600}, 142_000_000, 0.00123),
        "llama.cpp:Q8_0": Entry({"prompt": 300, "generating": 200}, 145_000_000, 0.002),
    },
    2e10,
    "A machine",
    "./dev bench generation",
)


def test_the_table_compares_each_format_with_its_rival():
    assert generation_report.table(RUN).splitlines()[2:] == [
        "| Eager, float32 |  | 12 |  |  | 538 | 0 |",
        "| Spotweld, int8 | 1,200 (4.00x) | 150 (0.75x) |  | 600 | 142 | 0.0012 |",
        "| llama.cpp, Q8_0 | 300 | 200 |  |  | 145 | 0.002 |",
    ]


def test_results_are_read_back_and_a_damaged_file_is_refused(tmp_path):
    generation_report.store(path := tmp_path / "results.json", {"tiny": RUN})
    assert generation_report.load(path) == {"tiny": RUN}
    path.write_text('{"tiny": {}}')
    with pytest.raises(SystemExit, match="not a file of generation results"):
        generation_report.load(path)


def test_divergence_is_from_the_exact_predictions_and_skips_the_first_tokens():
    exact = torch.tensor([0.5, 0.5]).log().repeat(generation.CONTEXT_TOKENS + 3, 1)
    logits = torch.tensor([0.9, 0.1]).log().repeat(len(exact), 1) + 7
    logits[: generation.CONTEXT_TOKENS, 0] = 100
    assert generation.divergence(exact, logits) == pytest.approx(0.5 * math.log(0.5 / 0.9) + 0.5 * math.log(0.5 / 0.1))


def test_a_batch_counts_the_tokens_of_all_its_sequences():
    class Fixed:
        def seconds(self, prompts, steps):
            return prompts.shape[1] / 1000, steps / 50

    rates = [generation.tokens_a_second(Fixed(), column, 10) for column in generation.COLUMNS]
    assert rates == pytest.approx([1000, 50, 50, 400])
