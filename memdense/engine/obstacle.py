"""Why some modules are not fused, in words for the user."""

from typing import NamedTuple

from torch import nn

from ..stock import has_hooks


class Obstacle(NamedTuple):
    name: str  # Of a module, or a phrase that starts with "the".
    complaint: str
    remedy: str = "undo that"

    def under(self, prefix: str) -> "Obstacle":
        name = self.name if self.name.startswith("the ") else (prefix + self.name).rstrip(".")
        return Obstacle(name, self.complaint, self.remedy)


class Unfusable(Exception):
    """The engine cannot prove that it gives what these modules give. It holds an `Obstacle`."""


def require(condition: bool, name: str, complaint: str, remedy: str = "undo that") -> None:
    if not condition:
        raise Unfusable(Obstacle(name, complaint, remedy))


def wrong_kind(name: str, module: nn.Module | None, wanted: str) -> Obstacle:
    found, wanted = with_article(type(module).__name__), with_article(wanted)
    return Obstacle(name, f"is {found}, not {wanted}", f"use {wanted} there")


def with_article(noun: str) -> str:
    return f"{'an' if noun[0] in 'AEIO' else 'a'} {noun}"


def reached_into(name: str, module: nn.Module) -> Obstacle:
    """For a module that is not stock."""
    if has_hooks(module):
        return Obstacle(name, "has a hook", "remove the hook, or put it on the whole block")
    return Obstacle(name, "has a replaced forward")
