import itertools

import pytest
import torch
from torch.nn import functional

from benchmarks import contenders, many_cores, peaks, results, tables, timing
from benchmarks.live_set import live_peak
from benchmarks.results import Memory, Row
from benchmarks.work import Work, count_work
from benchmarks.workloads import Workload

PLAN = """plan (b0) -> (b6)
  b0: tensor f32[1000] strides [1] "x: arena b9"
  b1: arena f32[100] at 0
  b2: arena bf16[30] at 448
  b3: arena bool[7] at 512
  b4: arena i64[20] at 0
  b5: prepared f32[5000] at 0
  b6: tensor f32[1000] strides [1]
  b10: arena f32[9000] at 0
  k0: "map" tasks 1, cycles 10, scratch 0, code 64
prepare 20000 bytes, arena 36000
  launch k0(b10, b5)
steps, arena 576
  launch k0(b0, b1, b2)
  launch k0(b1, b5, b3)
  launch k0(b3, b4) fault "b1 is \\"out\\" of range"
  allocate b6
  launch k0(b2, b4, b6)
"""


def test_live_peak_counts_the_intermediates_between_their_first_and_last_steps():
    assert live_peak(PLAN) == 400 + 60 + 7
    assert live_peak(PLAN.replace("i64[20]", "i64[60]")) == 60 + 7 + 480
    assert live_peak("plan () -> ()\nsteps, arena 0\n") == 0
    with pytest.raises(ValueError, match="cannot be read"):
        live_peak(PLAN.replace("f32[100]", "f32[s0]"))


def test_memory_is_read_from_a_real_plan():
    torch.manual_seed(0)
    workload = Workload(lambda a, b: a @ b @ b, (torch.randn(64, 64), torch.randn(64, 64)))
    memory = contenders.enter("spotweld", workload, contenders.outcome(workload.program, workload)).memory
    assert 64 * 64 * 4 <= memory.live_peak <= memory.arena


def test_work_leaves_out_rows_not_gathered_and_scores_that_are_masked():
    lookup = Workload(lambda table, rows: table[rows], (torch.ones(100, 8), torch.tensor([3, 5])))
    assert count_work(lookup) == Work(traffic_bytes=64 + 16 + 64, flops=0)
    causal = Workload(
        lambda x: functional.scaled_dot_product_attention(x, x, x, is_causal=True), (torch.ones(1, 3, 4, 8),)
    )
    assert count_work(causal).flops == 3 * (1 + 2 + 3 + 4) * 2 * (8 + 8)


@pytest.mark.parametrize(
    "wrong", [[torch.full((4,), 1.01)], [torch.full((4,), torch.nan)], [torch.ones(4).double()], [torch.ones(1)], []]
)
def test_a_wrong_result_is_refused(wrong):
    contenders.check([torch.full((4,), 1.0001)], [torch.ones(4)])
    with pytest.raises(ValueError):
        contenders.check(wrong, [torch.ones(4)])


def test_tables_mark_losses_and_explain_failures():
    won = Row("models", "won", {"copy": 1e-3, "fma": 2e-3, "eager": 0.2, "inductor": 0.032, "spotweld": 4e-3})
    lost = Row("models", "lost", {"copy": 1e-3, "eager": 3e-3, "inductor": 2e-3, "spotweld": 4e-3})
    lost.failures["onnxruntime"] = "no export"
    lost.memory["spotweld-frozen"] = Memory(arena=3_000_000, live_peak=2_000_000, prepared=900_000, weights=1_000_000)
    scaled = {"spotweld 1": 1e-3, "spotweld 10": 0.03, "copy 1": 1, "copy 10": 20, "clone 1": 1, "clone 10": 40}
    threaded = {"spotweld 1": 0.018, "spotweld 2": 0.01, "fma 1": 2, "fma 2": 1}
    broken = Row("threads", "broken", failures={"the whole row": "no memory"})
    text = tables.render([won, lost, Row("scaling", "grown", scaled), Row("threads", "shared", threaded), broken])
    assert {
        "| `won` | 200 | 32.0 | 4.00 | - | 2.00 FMA | 8.00 |",
        "| `lost` | 3.00 | 2.00 | 4.00 | failed | 1.00 copy | **0.50 loss** |",
        "- `lost`, ONNX Runtime: `no export`",
        "| `lost` frozen | 3.00 | 2.00 | 1.50 | 0.900 | 1.00 | 0.90 |",
        "| `grown` | 1.00 | 30.0 | 30.0 | 20.0 | 40.0 | 1.50 |",
        "| `shared` | 18.0 | 10.0 | 1.80 | 2.00 |",
        "- `broken`, the whole row: `no memory`",
    } <= set(text.splitlines())


def test_rows_in_int8_give_each_error_and_both_peaks():
    seconds = {"copy": 1e-3, "peak": 2e-3, "spotweld-frozen": 6e-3, "openvino-int8": 3e-3, "spotweld-int8": 4e-3}
    errors = {"spotweld-frozen": 1e-6, "openvino-int8": 0.05, "spotweld-int8": 0.01}
    text = tables.render([Row("int8", "net", seconds, errors=errors, peak_flops=1e11, peak_operations=2e11)])
    assert "| `net` | OpenVINO int8 | 3.00 | 0.05 | 2.00 peak | **0.75 loss** |" in text
    assert "| `net` | Spotweld frozen | 6.00 | 1e-06 | 2.00 peak | 1.50 |" in text
    assert "The int8 peak was 200 G operations a second, and the FMA peak 100." in text


@pytest.mark.parametrize("numbers", ["float32", "bfloat16", "int8"])
def test_the_loop_for_a_peak_runs(numbers, monkeypatch):
    monkeypatch.setattr(peaks, "ITERATIONS", 1000)
    assert peaks.peak(1, numbers) > 0


def test_a_mean_comes_with_the_median_and_the_worst_row():
    inductor = {"outlier": 64.0, "usual": 2.0, "lost": 0.5, "tiny": 0.1}
    rows = [Row("kernels", name, {"copy": 1, "inductor": time, "spotweld": 1}) for name, time in inductor.items()]
    assert "| Spotweld over Inductor | 3 | 4.00 | 2.00 | **0.50 loss** | `lost` |" in tables.render(rows).splitlines()


def test_splicing_replaces_only_the_generated_part():
    page = f"before\n{tables.BEGIN}\nold\n{tables.END}\nafter"
    assert tables.splice(page, r"new \1") == f"before\n{tables.BEGIN}\n\nnew \\1\n\n{tables.END}\nafter"
    with pytest.raises(ValueError, match="markers"):
        tables.splice("before", "new")


def test_a_stored_row_replaces_the_whole_of_its_earlier_one(tmp_path):
    path = tmp_path / "new" / "results.json"
    other = Row("scaling", "a", memory={"spotweld": Memory(1, 2, 3, 4)})
    latest = Row("kernels", "a", {"eager": 2.0})
    for row in (Row("kernels", "a", {"eager": 1.0, "inductor": 1.0}), other, latest):
        results.store(path, row)
    assert results.load(path) == [latest, other]
    path.write_text("[1]")
    with pytest.raises(SystemExit, match="not a file of benchmark results"):
        results.store(path, latest)
    assert path.read_text() == "[1]"


def test_rounds_go_on_until_the_ratios_settle_and_ignore_the_machines_drift():
    def measure(noise):
        calls, wobble = itertools.count(), itertools.cycle(noise)

        def turn(seconds):
            return lambda: seconds * (1 + next(calls) // 2 % 3) * next(wobble)

        times = timing.interleave({"a": turn(2), "b": turn(1)}, 0)
        return times["a"] / times["b"], next(calls) // 2

    assert measure([1]) == (pytest.approx(2), timing.MIN_ROUNDS)
    assert measure([1, 1, 2]) == (pytest.approx(2), timing.PATIENCE * timing.MIN_ROUNDS)


def test_a_prediction_is_labelled_as_one():
    row = Row("cores", "product")
    many_cores.predict(row, Workload(torch.mm, (torch.randn(64, 64), torch.randn(64, 64))))
    assert (list(row.seconds), row.traffic_bytes) == (["1 cores", "16 cores", "64 cores"], 3 * 64 * 64 * 4)
    row.seconds, row.traffic_bytes = {"1 cores": 0.12, "16 cores": 0.01, "64 cores": 0.004}, 10**8
    assert "| `product` | 120 | 12.0 | 10.0 | 30.0 | 25.0 |" in (text := tables.render([row]))
    assert "Predicted speed-up, 16 cores" in text
