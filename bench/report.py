"""Draw the README's plot and write the tables of docs/performance.md from the data file."""

import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from memdense.catalog import Network

from .contenders import CHECKPOINTED, CONTENDERS, MEMDENSE, MEMORY_EFFICIENT, TORCHVISION
from .results import RESULTS, Row, best, per_further_image

DOCS = Path(__file__).parents[1] / "docs"
_COLOURS = {
    TORCHVISION: "#8c8c8c",
    MEMORY_EFFICIENT: "#e69f00",
    CHECKPOINTED: "#56b4e9",
    MEMDENSE: "#00785a",
}
_HEADINGS = {
    TORCHVISION: "torchvision",
    MEMORY_EFFICIENT: "`memory_efficient`",
    CHECKPOINTED: "Checkpointed",
    MEMDENSE: "memdense",
}
_DEVICES = {"cpu": "CPU", "cuda": "GPU"}


def _rows(run: dict[str, Any], suite: str) -> list[Row]:
    return [Row(**row) for row in run["rows"] if row["suite"] == suite]


def _workloads(rows: Iterable[Row]) -> list[Row]:
    """One row of each workload, in the order they were measured."""
    return list({row[:5]: row for row in rows}.values())


def _label(row: Row) -> str:
    precision = "" if row.precision == "float32" else f", {row.precision}"
    return f"{Network.parse(row.model).title}, {row.size} px, batch {row.batch}{precision}"


def _table(rows: Sequence[Row], field: str, title: str, *, per_image: bool = False) -> str:
    names = [name for name in CONTENDERS if any(row.contender == name for row in rows)]
    figures = {
        _label(workload): [best(rows, workload, name, field) for name in names]
        for workload in _workloads(rows)
    }
    lines = [[title, *map(_HEADINGS.__getitem__, names)], ["---", *["---:"] * len(names)]]
    lines += [[label, *map(_cell, values)] for label, values in figures.items()]
    if per_image:
        each = (_cell(per_further_image(rows, name)) for name in names)
        lines.append(["DenseNet-121, 224 px, each further image", *each])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cell(value: float | None) -> str:
    return "not run" if value is None else f"{value:,.{1 if value < 100 else 0}f}"


def tables(results: dict[str, Any]) -> str:
    parts = []
    for device, name in _DEVICES.items():
        parts.append(f"## Measured on a {name}")
        if not (run := results.get(device)):
            parts.append(f"Nothing has been measured on a {name} yet.")
            continue
        versions = ", ".join(f"{package} {number}" for package, number in run["versions"].items())
        training, inference, depth = (_rows(run, s) for s in ("training", "inference", "depth"))
        parts += [
            f"{run['hardware']}; {versions}.",
            _table(training, "peak_mb", "Training, peak MB", per_image=True),
            _table(training, "step_ms", "Training, ms per step"),
            _table(inference, "peak_mb", "Inference, peak MB"),
            _table(inference, "step_ms", "Inference, ms"),
            _table(depth, "peak_mb", "Training by depth, peak MB"),
        ]
    return "\n\n".join(parts)


def with_tables(page: str, results: dict[str, Any]) -> str:
    """`page` with fresh tables between its two markers."""
    between = r"(?s)(?<=<!-- tables -->\n).*(?=<!-- end of tables -->)"
    return re.sub(between, lambda _: f"\n{tables(results)}\n\n", page)


def _draw_bars(axes: Axes, rows: Sequence[Row], field: str, title: str) -> None:
    workload = ("training", "121", 224, 32, "float32")
    values = [best(rows, workload, name, field) or 0 for name in CONTENDERS]
    bars = axes.barh(range(len(values)), values, color=[_COLOURS[name] for name in CONTENDERS])
    axes.bar_label(bars, [f"{value:,.0f}" for value in values], padding=3)
    axes.set(title=title, yticks=[], xticks=[], xlim=(0, 1.25 * max(values)))
    axes.invert_yaxis()
    axes.spines["bottom"].set_visible(False)


def _draw_depth(axes: Axes, rows: Sequence[Row]) -> None:
    for name in CONTENDERS:
        own = [row for row in rows if row.contender == name]
        depths = [Network.parse(row.model).depth for row in own]
        axes.plot(depths, [row.peak_mb for row in own], "o-", color=_COLOURS[name], label=name)
    title = f"DenseNet-BC, batch {rows[0].batch}\nPeak memory (MB) by depth"
    axes.set(title=title, ylim=(0, None))


def draw(results: dict[str, Any], path: Path) -> None:
    """One strip of charts for each kind of device that has been measured."""
    figure = Figure(figsize=(10, 3.4 * len(results)), layout="constrained")
    strips = figure.subfigures(len(results), squeeze=False).flat
    for strip, (device, run) in zip(strips, results.items(), strict=True):
        memory, time, depth = strip.subplots(1, 3)
        strip.suptitle(f"Training in float32 on a {_DEVICES[device]} ({run['hardware']})")
        training = _rows(run, "training")
        _draw_bars(memory, training, "peak_mb", "DenseNet-121, batch 32\nPeak memory (MB)")
        _draw_bars(time, training, "step_ms", "DenseNet-121, batch 32\nStep time (ms)")
        _draw_depth(depth, _rows(run, "depth"))
        for axes in (memory, time, depth):
            axes.spines[["top", "right"]].set_visible(False)
    handles, labels = depth.get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=len(labels), frameon=False)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    data = json.loads(RESULTS.read_text())
    draw(data, DOCS / "benchmark.png")
    manual = DOCS / "performance.md"
    manual.write_text(with_tables(manual.read_text(), data))
