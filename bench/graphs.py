"""Replaying a call as a CUDA graph."""

from collections.abc import Callable
from typing import TypeVar

import torch

T = TypeVar("T")


def graphed(call: Callable[[], T]) -> Callable[[], T]:
    """Capture `call`, whose inputs stay where they are. Every replay fills the same results."""
    # Capture forbids building kernels and trying algorithms, and wants that done on a side stream.
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            call()
    torch.cuda.current_stream().wait_stream(stream)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = call()

    def replay() -> T:
        graph.replay()
        return results

    # The graph holds only addresses. This keeps the weights and inputs behind them alive.
    replay.captured = call  # type: ignore[attr-defined]
    return replay
