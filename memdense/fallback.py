"""The warning that part of a model trains in more memory or time than it could."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from weakref import WeakValueDictionary

from ._utils.compiler import assume_constant_result

_COSTS = {
    "recomputed": "runs that part as ordinary modules, twice, which takes more time and memory",
    "ordinary": "runs that part as ordinary modules, which takes the plain model's memory",
}
_BY_KEY: "WeakValueDictionary[str, Warned]" = WeakValueDictionary()
_MUTED = ContextVar("muted", default=False)


class FallbackWarning(UserWarning):
    """Results are unchanged, but memdense is using more memory or time than it could."""


class Warned:
    """The causes that one model has warned of. Its containers share it; a copy starts afresh."""

    def __init__(self) -> None:
        self.causes: set[str] = set()
        # torch 2.11 cannot hand the object itself to a function that runs while tracing.
        self._key = str(id(self))
        _BY_KEY[self._key] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return Warned, ()

    def report(self, name: str, cause: str, remedy: str, route: str) -> None:
        """Warn, once for each `cause`, that the module `name` is "recomputed" or "ordinary"."""
        _warn_once(self._key, name, cause, remedy, route)


@contextmanager
def muted() -> Iterator[None]:
    """Give no warning for now, and keep each for the first real step that earns it."""
    token = _MUTED.set(True)
    try:
        yield
    finally:
        _MUTED.reset(token)


@assume_constant_result
def _warn_once(key: str, name: str, cause: str, remedy: str, route: str) -> None:
    warned = _BY_KEY[key]
    if cause not in warned.causes and not _MUTED.get():
        warnings.warn(
            f"{name or 'the model'} {cause}, so memdense {_COSTS[route]}. The results are the "
            f"same. To fuse it, {remedy}. print(memdense.explain(model)) lists every such part.",
            FallbackWarning,
            stacklevel=2,
        )
        warned.causes.add(cause)
