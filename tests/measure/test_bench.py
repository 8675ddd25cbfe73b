"""The benchmarks compare like with like, and the docs show what was measured."""

import json

import pytest
import torch
from torch import nn

import memdense
from bench import report, tables
from bench.contenders import CONTENDERS, MEMDENSE, TIMM, TORCHVISION
from bench.counting import count
from bench.results import ResultRow, load_results, missed_memory_targets, missed_speed_targets
from bench.run import measure
from bench.uses import USES, backward
from bench.workloads import Workload
from memdense.measure.step import Batch
from memdense.models import ModelSpec
from support import CPU, distance, run_python


@pytest.mark.parametrize("network", [ModelSpec.parse("121", 4), ModelSpec.parse("bc-16")], ids=str)
def test_every_contender_is_the_same_network(network):
    batch = Batch(CPU.images(2, 3, 64, 64), torch.tensor([0, 1]))
    reference = CONTENDERS[TORCHVISION](network).double()
    expected = torch.cat([grad.flatten() for grad in batch.gradients(reference)[1]])
    for name, build in CONTENDERS.items():
        if name == TIMM:  # It has neither of these stems.
            continue
        model = build(network).double()
        for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
            ours.data.copy_(theirs)
        grads = torch.cat([grad.flatten() for grad in batch.gradients(model)[1]])
        assert distance(grads, expected) < 1e-9, name


@pytest.mark.parametrize("name", ["121", "161"])
def test_timms_network_has_the_same_weights(name):
    with torch.device("meta"):
        ours, theirs = (CONTENDERS[each](ModelSpec.parse(name)) for each in (MEMDENSE, TIMM))
    assert [p.shape for p in ours.parameters()] == [p.shape for p in theirs.parameters()]


@pytest.mark.parametrize(
    ("suite", "total"),
    [
        ("training", 8),
        ("inference", 8),
        ("depth", 4),
        ("training speed", 4),
        ("training loop speed", 4),
    ],
)
def test_measures_every_contender(device, suite, total):
    rows = measure(Workload(suite, "bc-10", 8, 2), device)
    assert len(rows) == total
    assert all(row.peak_mb > 0 and bool(row.step_ms) == ("speed" in suite) for row in rows)


def test_missed_targets_are_reported():
    def row(suite, batch, contender, peak_mb):
        return ResultRow(
            suite, "121", 224, batch, "float32", contender, "contiguous", "eager", peak_mb, 1.0
        )

    met = [row("training", 16, MEMDENSE, 200), row("training", 32, MEMDENSE, 340)]
    assert missed_memory_targets(met) == []
    assert "above 340" in missed_memory_targets([row("training", 32, MEMDENSE, 341)])[0]
    assert (
        "each further image"
        in missed_memory_targets([row("training", 16, MEMDENSE, 190), met[1]])[0]
    )
    inference = [row("inference", 1, TORCHVISION, 9), row("inference", 1, MEMDENSE, 10)]
    assert "above 9" in missed_memory_targets(inference)[0]


def test_missed_targets_of_edited_and_converted_models_are_reported():
    from bench.drop_in import missed_targets  # It needs MONAI, and this file's CUDA tests do not.

    row = {"label": "3-D", "target_mb": 450, "target_ratio": 1.1}
    met = {"peak_mb": {"Converted": 450}, "step_ms": {"Original": 10, "Converted": 11}}
    missed = {"peak_mb": {"Converted": 451}, "step_ms": {"Original": 10, "Converted": 12}}
    assert [len(missed_targets([row | each])) for each in (met, missed)] == [0, 2]


@pytest.mark.filterwarnings("ignore::memdense.FallbackWarning")
@pytest.mark.parametrize("use", USES, ids=lambda use: use.action)
def test_each_use_runs_as_the_docs_say(use):
    model = memdense.DenseNet121()
    other = use.edit(model)
    routes = {
        row.route for row in memdense.explain(other if isinstance(other, nn.Module) else model)
    }
    said = {route for route in ("recomputed", "ordinary") if route in use.runs.lower()}
    # `explain` sees the model, and not how it is called.
    expected = set() if use.step is not backward or "stem is ordinary" in use.runs else said
    assert routes - {"fused"} == expected


def test_speed_is_held_against_the_fastest_peer_in_any_mode():
    def row(contender, mode, step_ms):
        workload = ("training speed", "121", 224, 64, "bfloat16")
        return ResultRow(*workload, contender, "channels_last", mode, None, step_ms)

    rows = [row(TORCHVISION, "eager", 40), row(MEMDENSE, "eager", 30), row(MEMDENSE, "graphed", 9)]
    assert missed_speed_targets(rows, "cuda") == []
    assert "0.60" in missed_speed_targets([*rows, row(TIMM, "compiled", 15)], "cuda")[0]


@pytest.mark.cuda
@pytest.mark.parametrize("suite", ["training speed", "inference speed"])
def test_measures_cuda_graphs(suite):
    workload = Workload(suite, "bc-10", 8, 2, "bfloat16", (TORCHVISION, MEMDENSE))
    rows = measure(workload, torch.device("cuda"), "graphed")
    assert [row.step_ms > 0 for row in rows] == [True, True]


def test_counting_takes_each_operand_once_and_runs_nothing():
    x, row = torch.ones(10, 4), torch.ones(4, dtype=torch.float16)

    def call():
        x.t().relu_()
        torch.empty(10, 4).copy_(x)
        x.add_(row.expand(10, 4))
        return x.sum(0)

    assert count(call, []) == [("relu_", 320), ("copy_", 320), ("add_", 328), ("sum", 176)]
    assert (x == 1).all()


def test_the_stored_counts_are_those_of_this_code():
    script = """
import json
from bench.count import count_step
counted, *others = count_step("memdense", 256)
print(json.dumps([sum(each.bytes for each in counted) / 256e6, len(counted), *others]))
"""
    megabytes, launches, binaries, peak = json.loads(run_python("-c", script))
    rows = load_results()["counts"]["rows"]
    (stored,) = (row for row in rows if (row["contender"], row["batch"]) == (MEMDENSE, 256))
    # Torch's versions differ by a few operators around the loss.
    assert (megabytes, launches) == pytest.approx(
        (stored["mb_per_image"], stored["launches"]), rel=0.01
    )
    assert (megabytes <= 230, launches <= 850, binaries <= 50) == (True, True, True)
    # torch 2.11 also holds the first block's output gradient, of 51 MB.
    assert stored["peak_mb"] - 5 <= peak / 1e6 <= stored["peak_mb"] + 55


def test_the_docs_hold_the_data_files_figures():
    results = load_results()
    page = "".join(path.read_text() for path in report.PAGES)
    assert tables.with_tables(page, results) == page
    assert all(block in page for block in tables.tables(results).values())


def test_a_gpus_figures_can_be_drawn_and_tabled(tmp_path):
    results = load_results()
    race = {
        "suite": "training speed",
        "model": "121",
        "size": 224,
        "batch": 64,
        "precision": "bfloat16",
        "layout": "channels_last",
        "peak_mb": None,
    }
    times = [(TORCHVISION, "eager", 40.0), (MEMDENSE, "eager", 30.0), (MEMDENSE, "graphed", 10.0)]
    rows = [race | dict(zip(("contender", "mode", "step_ms"), each, strict=True)) for each in times]
    rows += [row | {"suite": "training loop speed"} for row in rows[:2]]
    results["cuda"] = results["cpu"] | {"device": "cuda", "rows": results["cpu"]["rows"] + rows}
    assert "each at its best |  |  |  |  | 0.25 |" in tables.tables(results)["cuda"]
    assert "bfloat16 | 40.0 | 30.0 | 0.75 |" in tables.tables(results)["cuda"]
    report.draw(results, tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
