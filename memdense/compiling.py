"""What the planner needs of `torch.compile`, without importing the compiler."""

from collections.abc import Callable
from typing import TypeVar

FunctionT = TypeVar("FunctionT", bound=Callable[..., object])


def runs_while_tracing(function: FunctionT) -> FunctionT:
    """Make `torch.compile` call `function` on constants, and take the result as a constant.

    This is `torch.compiler.assume_constant_result`, which would import the whole compiler.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
