"""The warning that part of a model trains in more memory than it could."""

import warnings
from typing import Any
from weakref import WeakValueDictionary

from .compiling import runs_while_tracing
from .engine.obstacle import Obstacle
from .engine.ops.backends import FallbackWarning
from .engine.runner import Route

_COSTS = {
    "recomputed": "runs that part as ordinary modules, twice, which takes more time and memory",
    "ordinary": "runs that part as ordinary modules, which takes the plain model's memory",
}
_BY_KEY: "WeakValueDictionary[str, Warned]" = WeakValueDictionary()


class Warned:
    """The causes that one model has warned of. Its containers share it; a copy starts afresh."""

    def __init__(self) -> None:
        self.complaints: set[str] = set()
        # torch 2.11 cannot hand the object itself to a function that runs while tracing.
        self._key = str(id(self))
        _BY_KEY[self._key] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return Warned, ()

    def report(self, obstacle: Obstacle, route: Route) -> None:
        _warn_once(self._key, *obstacle, route)


@runs_while_tracing
def _warn_once(key: str, name: str, complaint: str, remedy: str, route: Route) -> None:
    warned = _BY_KEY[key]
    if complaint not in warned.complaints:
        warnings.warn(
            f"{name} {complaint}, so memdense {_COSTS[route]}. The results are the same. To fuse "
            f"it, {remedy}. print(memdense.explain(model)) lists every such part.",
            FallbackWarning,
            stacklevel=2,
        )
        warned.complaints.add(complaint)
