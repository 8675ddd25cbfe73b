"""The warning that part of a model trains in more memory than it could."""

import warnings
from typing import Any

import torch

from .compiling import runs_while_tracing
from .engine.obstacle import Obstacle
from .engine.ops.backends import FallbackWarning
from .engine.runner import Report, Route

_COSTS = {
    "recomputed": "runs that part as ordinary modules, twice, which takes more time and memory",
    "ordinary": "runs that part as ordinary modules, which takes the plain model's memory",
}


class Warned:
    """The causes that one model has warned of. Its containers share it; a copy starts afresh."""

    def __init__(self) -> None:
        self._complaints: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return Warned, ()

    def reporter(self) -> Report:
        # A compiled graph would be guarded on the set, so it warns once per compilation.
        complaints: set[str] = set() if torch.compiler.is_compiling() else self._complaints

        def report(obstacle: Obstacle, route: Route) -> None:
            if obstacle.complaint not in complaints:
                _warn(*obstacle, route)
                complaints.add(obstacle.complaint)

        return report


@runs_while_tracing
def _warn(name: str, complaint: str, remedy: str, route: Route) -> None:
    warnings.warn(
        f"{name} {complaint}, so memdense {_COSTS[route]}. The results are the same. To fuse it, "
        f"{remedy}. print(memdense.explain(model)) lists every such part.",
        FallbackWarning,
        stacklevel=2,
    )
