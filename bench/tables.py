"""The tables in docs/, from the data file."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from .contenders import (
    CHECKPOINTED,
    CONTENDERS,
    CONVERTED,
    KEEPING,
    MEMDENSE,
    MEMORY_EFFICIENT,
    NO_GRAPHS,
    ORIGINAL,
    TORCHVISION,
    TWIN,
    VERSIONS,
)
from .results import DEVICES, ResultRow, best, per_further_image, rows_of, time_ratio
from .workloads import HEADLINE, workloads_for

_HEADINGS = {
    MEMORY_EFFICIENT: "`memory_efficient`",
    CHECKPOINTED: "Checkpointed",
    NO_GRAPHS: '`graphs="never"`',
    KEEPING: '`recompute="never"`',
}


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.{1 if value < 100 else 0}f}"
    return "not run" if value is None else f"{value:,}" if isinstance(value, int) else str(value)


def _markdown(
    title: str, columns: Iterable[str], lines: Iterable[Sequence[object]], words: int = 1
) -> str:
    """The first `words` columns hold text, and the others figures."""
    headings = [title, *(_HEADINGS.get(column, column) for column in columns)]
    rule = ["---"] * words + ["---:"] * (len(headings) - words)
    return "\n".join(f"| {' | '.join(map(_cell, line))} |" for line in (headings, rule, *lines))


def _ratio(value: float | None) -> str | None:
    return None if value is None else f"{value:.2f}"


def _suite(run: dict[str, Any], suite: str, title: str) -> str:
    rows = rows_of(run, suite)
    names = [name for name in CONTENDERS if any(row.contender == name for row in rows)]
    workloads = [each for each in workloads_for(run["device"]) if each.suite == suite]
    if not workloads[0].races:
        lines: list[list[object]] = [
            [each.label, *(best(rows, each, name, "peak_mb") for name in names)]
            for each in workloads
        ]
        if suite == "training":
            each_image = (per_further_image(rows, name) for name in names)
            lines.append(["DenseNet-121, 224 px, each further image", *each_image])
        return _markdown(title, names, lines)

    modes = list(dict.fromkeys(row.mode for row in rows))
    lines = []
    for each in workloads:
        own = [row for row in rows if row[:5] == each[:5]]
        for mode in dict.fromkeys(row.mode for row in own):
            same = [row for row in own if row.mode == mode]
            label = each.label if len(modes) == 1 else f"{each.label}, {mode}"
            times = (best(same, each, name, "step_ms") for name in names)
            lines.append([label, *times, _ratio(time_ratio(same, each))])
        if len(modes) > 1:
            ratio = _ratio(time_ratio(own, each))
            lines.append([f"{each.label}, each at its best", *[""] * len(names), ratio])
    return _markdown(title, [*names, "Ratio"], lines)


def _headline_times(rows: Sequence[ResultRow]) -> str:
    times = [best(rows, HEADLINE, name, "step_ms") for name in HEADLINE.contenders]
    return _markdown("Training, ms per step", HEADLINE.contenders, [[HEADLINE.label, *times]])


def _keeping(rows: Sequence[ResultRow], device: str) -> str:
    workloads = [each for each in workloads_for(device) if each.suite == "training speed"][:2]
    lines = ([each.label, best(rows, each, KEEPING, "peak_mb")] for each in workloads)
    return _markdown("Training, peak MB", [KEEPING], lines)


def _versions(run: dict[str, Any]) -> str:
    return ", ".join(f"{package} {number}" for package, number in run["versions"].items())


def _device_tables(results: dict[str, Any], device: str) -> str:
    if not (run := results.get(device)):
        return f"This version has not been measured on a {DEVICES[device]}."
    tables = [
        _hardware(run),
        _suite(run, "training", "Training, peak MB"),
        _headline_times(rows_of(run, "training")),
        _suite(run, "inference", "Inference, peak MB"),
        _suite(run, "depth", "Training by depth, peak MB"),
        _suite(run, "training speed", "Training, ms per step"),
        _keeping(rows_of(run, "training speed"), device),
        _suite(run, "inference speed", "Inference, ms"),
    ]
    for task in ("training", "inference"):
        if rows_of(run, f"{task} loop speed"):
            tables.append(
                _suite(run, f"{task} loop speed", f"{task.capitalize()} in a plain loop, ms")
            )
    return "\n\n".join(tables)


def _by_contender(title: str, rows: Sequence[dict[str, Any]], fields: dict[str, str]) -> str:
    lines = ([label, *(row[field] for row in rows)] for field, label in fields.items())
    return _markdown(title, [row["contender"] for row in rows], lines)


def _uses(run: dict[str, Any]) -> str:
    def line(row: dict[str, Any]) -> list[object]:
        if "peak_mb" not in row:
            return [row["label"], row["runs"], *[""] * 4]
        peaks, times = row["peak_mb"], row["step_ms"]
        ratio = _ratio(times[MEMDENSE] / times[TORCHVISION])
        figures = [peaks[MEMDENSE], peaks[TORCHVISION], peaks.get(MEMORY_EFFICIENT, ""), ratio]
        return [row["label"], row["runs"], *figures]

    columns = ["It runs", "Peak MB", TORCHVISION, MEMORY_EFFICIENT, "Time"]
    return _markdown("What you do", columns, map(line, run["rows"]), words=2)


def _recognised(run: dict[str, Any]) -> str:
    def line(row: dict[str, Any]) -> list[object]:
        peaks, seconds = row["peak_mb"], row["convert_201_s"] or ""
        twin = [peaks[TWIN], _ratio(peaks[CONVERTED] / peaks[TWIN])] if TWIN in peaks else ["", ""]
        return [row["label"], peaks[ORIGINAL], peaks[CONVERTED], *twin, seconds]

    columns = [ORIGINAL, CONVERTED, TWIN, "Over the twin", "`convert` at 201, s"]
    return _markdown("Training, peak MB", columns, map(line, run["rows"]))


def _libraries(run: dict[str, Any]) -> str:
    def table(
        title: str, field: str, columns: list[str], extra: Callable[[Any], list[object]]
    ) -> str:
        lines = (
            [row["label"], *(row[field].get(name, "") for name in VERSIONS), *extra(row)]
            for row in run["rows"]
        )
        return _markdown(title, [*VERSIONS, *columns], lines)

    def ratios(row: dict[str, Any]) -> list[object]:
        ratio = row["step_ms"][CONVERTED] / row["step_ms"][ORIGINAL]
        return [_ratio(ratio)]

    peaks = table("Training, peak MB", "peak_mb", [], lambda row: [])
    times = table("Training, ms per step", "step_ms", ["Ratio"], ratios)
    return f"{peaks}\n\n{times}"


def _fashion(run: dict[str, Any]) -> str:
    def row(kind: str, figures: dict[str, Any]) -> dict[str, Any]:
        return figures | {"contender": kind.capitalize(), "accuracy": f"{figures['accuracy']:.2%}"}

    fields = {
        "accuracy": "Test accuracy",
        "seconds": "Seconds, with validation",
        "step_peak_mb": "Peak MB of a step, with weights and AdamW",
        "peak_memory_mb": "Peak MB of the whole process",
    }
    return _by_contender("Two epochs", [row(*each) for each in run["runs"].items()], fields)


def _host(run: dict[str, Any]) -> str:
    lines = ([name[0].upper() + name[1:], f"{ms:.2f}"] for name, ms in run["ms"].items())
    return _markdown("The host's time", ["ms"], lines)


def _hardware(run: dict[str, Any]) -> str:
    return f"{run['hardware']}; {_versions(run)}."


def tables(results: dict[str, Any]) -> dict[str, str]:
    """Each block of the pages, by the name in its marker."""
    counts, compiled = results["counts"], results["compile"]
    counted = {
        "mb_per_image": "MB moved per image",
        "launches": "Launches and operators",
        "peak_mb": "Peak MB",
        "binaries": "Triton binaries for a first step",
    }
    costs = {"compile_s": "Seconds to compile", "step_ms": "ms per step", "peak_mb": "Peak MB"}
    resident, left = results["resident"], {"left_mb": "MB left by a new shape"}
    by_batch = (
        _by_contender(
            f"Counted at batch {batch}", [r for r in counts["rows"] if r["batch"] == batch], counted
        )
        for batch in dict.fromkeys(row["batch"] for row in counts["rows"])
    )
    return {
        **{device: _device_tables(results, device) for device in DEVICES},
        "counts": "\n\n".join([f"With {_versions(counts)}.", *by_batch]),
        "compile": f"{_hardware(compiled)}\n\n{_by_contender('Compiled', compiled['rows'], costs)}",
        "resident": f"{_hardware(resident)}\n\n{_by_contender('Resident', resident['rows'], left)}",
        "host": f"{_hardware(results['host'])}\n\n{_host(results['host'])}",
        "fashion": f"{_hardware(results['fashion'])}\n\n{_fashion(results['fashion'])}",
        "uses": f"{_uses(results['uses'])}\n\n{_hardware(results['uses'])}",
        "recognised": f"{_hardware(results['recognised'])}\n\n{_recognised(results['recognised'])}",
        "libraries": f"{_hardware(results['libraries'])}\n\n{_libraries(results['libraries'])}",
    }


def with_tables(page: str, results: dict[str, Any]) -> str:
    """`page` with fresh tables between each `<!-- name -->` and the next `<!-- end -->`."""
    blocks = tables(results)
    between = rf"(?s)<!-- ({'|'.join(blocks)}) -->.*?<!-- end -->"
    return re.sub(between, lambda m: f"<!-- {m[1]} -->\n\n{blocks[m[1]]}\n\n<!-- end -->", page)
