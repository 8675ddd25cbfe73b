"""The benchmarks compare like with like, and the docs show what was measured."""

import json

import pytest
import torch

from bench import report
from bench.contenders import CONTENDERS, MEMDENSE, TORCHVISION
from bench.results import RESULTS, Row, missed_targets
from bench.run import measure
from bench.workloads import Workload
from memdense.catalog import Network
from memdense.step import Batch
from support import CPU, distance


@pytest.mark.parametrize("network", [Network.parse("121", 4), Network.parse("bc-16")], ids=str)
def test_every_contender_is_the_same_network(network):
    batch = Batch(CPU.images(2, 3, 64, 64), torch.tensor([0, 1]))
    reference = CONTENDERS[TORCHVISION](network).double()
    expected = torch.cat([grad.flatten() for grad in batch.gradients(reference)[1]])
    for name, build in CONTENDERS.items():
        model = build(network).double()
        for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
            ours.data.copy_(theirs)
        grads = torch.cat([grad.flatten() for grad in batch.gradients(model)[1]])
        assert distance(grads, expected) < 1e-9, name


@pytest.mark.parametrize(("suite", "count"), [("training", 8), ("inference", 8), ("depth", 4)])
def test_measures_every_contender(device, suite, count):
    rows = measure(Workload(suite, "bc-10", 8, 2), device)
    assert len(rows) == count
    assert all(row.peak_mb > 0 and (row.step_ms is None) == (suite == "depth") for row in rows)


def test_missed_targets_are_reported():
    def row(suite, batch, contender, peak_mb):
        return Row(suite, "121", 224, batch, "float32", contender, "contiguous", peak_mb, 1.0)

    met = [row("training", 16, MEMDENSE, 240), row("training", 32, MEMDENSE, 410)]
    assert missed_targets(met) == []
    assert "above 410" in missed_targets([row("training", 32, MEMDENSE, 411)])[0]
    assert "each further image" in missed_targets([row("training", 16, MEMDENSE, 200), met[1]])[0]
    inference = [row("inference", 1, TORCHVISION, 9), row("inference", 1, MEMDENSE, 10)]
    assert "above 9" in missed_targets(inference)[0]


def test_the_docs_hold_the_data_files_figures(tmp_path):
    results = json.loads(RESULTS.read_text())
    page = (report.DOCS / "performance.md").read_text()
    assert report.with_tables(page, results) == page
    assert report.tables(results) in page

    report.draw(results | {"cuda": results["cpu"]}, tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
