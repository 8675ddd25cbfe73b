"""Watching Python code run, and stopping it before it does anything that a trace would miss.

A graph records neither side effects nor inputs such as a global or a random number. So each line is
checked before it runs: it may store only to locals, and load only globals that are harmless.
"""

import builtins
import dis
import functools
import math
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import pairwise, takewhile
from types import BuiltinFunctionType, CellType, CodeType, FrameType, FunctionType, NoneType
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

MISSING: Any = object()
CONSTANTS = (NoneType, int, float, str, type(...), torch.dtype, torch.memory_format, torch.device)

_BUILTINS = (
    *(abs, all, any, bool, dict, enumerate, float, getattr, hasattr, int, isinstance, iter, len),
    *(list, max, min, next, range, reversed, round, slice, sorted, str, sum, super, tuple, zip),
)
_HARMLESS = (*_BUILTINS, OrderedDict, Tensor, torch.jit.is_scripting)
_STORES = ("STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL", "DELETE_GLOBAL")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")


class Untraceable(BaseException):
    """Its argument follows a module's name in a sentence. No `except Exception` swallows it."""


class Pin(NamedTuple):
    """A global, a class's attribute or a closure's variable, and the value that the code saw."""

    owner: Mapping[str, Any] | type | CellType
    name: str
    value: object

    def holds(self) -> bool:
        if isinstance(self.owner, CellType):
            return self.owner.cell_contents is self.value
        members = vars(self.owner) if isinstance(self.owner, type) else self.owner
        return members.get(self.name, MISSING) is self.value

    def is_guardable(self) -> bool:
        """Whether `torch.compile` can trace `holds_when_compiled`."""
        simple = is_constant(self.value) or isinstance(self.value, FunctionType)
        if isinstance(self.owner, type):
            return simple and not self.owner.__module__.startswith(("torch.", "memdense."))
        return isinstance(self.owner, dict) and simple and id(self.value) not in _operators()

    def holds_when_compiled(self) -> bool:
        owner: Any = self.owner
        live = getattr(owner, self.name) if isinstance(owner, type) else owner[self.name]
        return live is self.value if callable(self.value) else bool(live == self.value)


class Line(NamedTuple):
    """What one line of code mentions."""

    locals: set[str]
    opnames: list[str]


def is_constant(value: object) -> bool:
    return isinstance(value, CONSTANTS) or (type(value) is tuple and all(map(is_constant, value)))


@functools.cache
def _operators() -> set[int]:
    """torch's functions of tensors, which a proxy records. Factories and switches are left out."""
    groups = torch.overrides.get_overridable_functions().values()
    return {id(each) for group in groups for each in group if _home(each).startswith("torch")}


def _home(function: object) -> str:
    """The module that a function was written in, which `functools.wraps` cannot disguise."""
    return str(getattr(function, "__globals__", {}).get("__name__", "torch"))


class Watcher:
    """It follows every Python function that the code can reach: each has to be admitted first."""

    def __init__(self) -> None:
        self._attributes: set[str] = set()  # Their names, whichever object they were read from.
        self._by_string = False  # Whether `getattr` or `hasattr` may have read any other.
        self._pins: dict[tuple[int, str], Pin] = {}
        self._classes: set[type] = set()
        # Attributes that could hold state, and that code could reach without a stand-in's knowing.
        self._stateful = {"_parameters", "_buffers"}
        self._functions: dict[CodeType, set[FunctionType]] = {}
        self._code: dict[CodeType, dict[int | None, list[dis.Instruction]]] = {}
        self._lines: dict[tuple[CodeType, int], Line] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        previous = sys.gettrace()
        self.resume()
        try:
            yield
        finally:
            sys.settrace(previous)

    def resume(self) -> None:
        """Python removes a trace function that has raised."""
        sys.settrace(self._on_call)

    def is_testing_type(self, frame: FrameType) -> bool:
        """Whether `frame` is watched, and the function that it is calling is `isinstance`."""
        instructions = self._code.get(frame.f_code, {}).get(frame.f_lineno, [])
        loads = [i for i in instructions if (i.opname, i.argval) == ("LOAD_GLOBAL", "isinstance")]
        if not loads:
            return False
        # A call's source text starts where its function's name does.
        call = [each for each in instructions if each.offset <= frame.f_lasti][-1]
        column = call.positions and call.positions.col_offset
        if column is None:
            raise Untraceable("tests the type of a result")
        return any(load.positions and load.positions.col_offset == column for load in loads)

    def members(self) -> set[str]:
        """The names of the classes' attributes that the code may have read."""
        ours = [kind for kind in self._classes if not _is_torchs(kind)]
        every = {name for kind in ours for name in vars(kind) if not name.startswith("__")}
        return (every if self._by_string else self._attributes) - vars(nn.Module).keys()

    def pins(self) -> list[Pin]:
        """Those of the globals, and of the classes' attributes."""
        names = {"forward", "__call__", *self._attributes, *self.members()}
        members = [
            Pin(kind, name, vars(kind).get(name, MISSING))
            for kind in self._classes
            for name in ({"forward"} if _is_torchs(kind) else names)
        ]
        return [*self._pins.values(), *members]

    def admit(self, value: object) -> bool:
        """Whether watched code may have `value`."""
        if is_constant(value) or id(value) in _operators() or any(value is v for v in _HARMLESS):
            return True
        if isinstance(value, FunctionType):
            self._follow(value.__code__).add(value)
            return True
        if isinstance(value, type) and (value in self._classes or issubclass(value, nn.Module)):
            self._admit_class(value)
            return True
        return isinstance(value, BuiltinFunctionType) and value.__self__ is math

    def _admit_class(self, kind: type) -> None:
        if kind in self._classes:
            return
        for owner in set(kind.__mro__) - {nn.Module, object} - self._classes:
            self._classes.add(owner)
            for name, member in vars(owner).items():
                function = function_of(member)
                # The rest of torch's methods only index its containers.
                if function and (name == "forward" or not _home(function).startswith("torch.nn.")):
                    self.admit(function)
                elif not (function or is_constant(member) or _is_torchs(owner)):
                    self._stateful.add(name)

    def _follow(self, code: CodeType) -> set[FunctionType]:
        if code not in self._functions:
            self._functions[code] = set()
            for inner in code.co_consts:
                if isinstance(inner, CodeType):
                    self._follow(inner)
        return self._functions[code]

    def _on_call(self, frame: FrameType, _event: str, _argument: object) -> Any:
        code = frame.f_code
        if code not in self._functions or self._is_torchs_own_call(frame):
            return None
        if code not in self._code:
            for function in list(self._functions[code]):
                self._check_captured(function)
            by_line = defaultdict(list)
            for each in dis.get_instructions(code):
                if each.opname == "PUSH_EXC_INFO":
                    raise Untraceable("has a `with` or a `try` in its forward")
                if each.opname != "EXTENDED_ARG":
                    by_line[each.positions and each.positions.lineno].append(each)
            self._code[code] = by_line
        return self._on_line

    def _is_torchs_own_call(self, frame: FrameType) -> bool:
        """A decorator's wrappers share their code, so torch's dispatch may run a followed one."""
        caller = frame.f_back
        if caller is None or caller.f_code in self._functions:
            return False
        home = caller.f_globals.get("__name__", "")
        return bool(home.startswith("torch.") and not home.startswith("torch.nn.modules."))

    def _check_captured(self, function: FunctionType) -> None:
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        if not all(map(self.admit, defaults)):
            raise Untraceable(f"has a default argument in {function.__name__} that can hold state")
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for name, cell in cells:
            if not self.admit(cell.cell_contents):
                raise Untraceable(f"uses `{name}`, which a trace cannot follow")
            self._pins[id(cell), name] = Pin(cell, name, cell.cell_contents)

    def _on_line(self, frame: FrameType, event: str, _argument: object) -> Any:
        if event == "line":
            line = self._lines.get((frame.f_code, frame.f_lineno)) or self._read_line(frame)
            _check_identity_tests(line, frame)
        return self._on_line

    def _read_line(self, frame: FrameType) -> Line:
        code = frame.f_code
        instructions = self._code[code][frame.f_lineno]
        # From Python 3.14, `all(x for ...)` and the like test whether they call the builtin.
        pairs = pairwise(["", *(each.opname for each in instructions)])
        line = Line(set(), [opname for before, opname in pairs if before != "LOAD_COMMON_CONSTANT"])
        operations = [(each.opname, each.argval) for each in instructions]
        # Stores first, or a counter would be pinned, and each of its ticks would cost a trace.
        for opname, name in operations:
            if opname in _STORES or (opname == "STORE_DEREF" and name in code.co_freevars):
                raise Untraceable(f"sets `{name}` in its forward")
        for index, (opname, name) in enumerate(operations):
            if opname.startswith(("IMPORT_", "MATCH_")):
                raise Untraceable("has an `import` or a `match` in its forward")
            if opname in _ATTRIBUTE_LOADS:
                if name.startswith("__") or name in self._stateful:
                    raise Untraceable(f"uses `{name}`, which a trace cannot follow")
                self._attributes.add(name)
            elif opname == "LOAD_GLOBAL":
                dotted = takewhile(
                    lambda i: i.opname in _ATTRIBUTE_LOADS, instructions[index + 1 :]
                )
                self._check_global(frame, name, [each.argval for each in dotted])
                self._by_string |= name in ("getattr", "hasattr")
            elif "LOAD_FAST" in opname or opname == "LOAD_DEREF":
                line.locals.update(name if isinstance(name, tuple) else [name])
        self._lines[code, frame.f_lineno] = line
        return line

    def _check_global(self, frame: FrameType, name: str, attributes: list[str]) -> None:
        """Follow a dotted name, such as `F.relu` or `args.drop_rate`, as far as it is stored."""
        pins = [Pin(frame.f_globals, name, frame.f_globals.get(name, MISSING))]
        value = frame.f_globals.get(name, vars(builtins).get(name, MISSING))
        for attribute in attributes:
            if attribute not in getattr(value, "__dict__", ()):
                break
            owner = value if isinstance(value, type) else vars(value)
            pins.append(Pin(owner, attribute, vars(value)[attribute]))
            value, name = pins[-1].value, f"{name}.{attribute}"
        # memdense's own layers ask whether they are traced, and compute the same either way.
        own = value is fx.Proxy and frame.f_globals["__name__"].startswith("memdense.")
        if not (own or self.admit(function_of(value) or value)):
            raise Untraceable(f"uses `{name}`, which a trace cannot follow")
        self._pins |= {(id(pin.owner), pin.name): pin for pin in pins}


def function_of(member: object) -> FunctionType | None:
    """The Python function behind a class's method or property."""
    if isinstance(member, staticmethod | classmethod):
        member = member.__func__
    elif isinstance(member, property):
        member = member.fget
    return member if isinstance(member, FunctionType) else None


def _is_torchs(kind: type) -> bool:
    return kind.__module__.startswith("torch.nn.")


def _check_identity_tests(line: Line, frame: FrameType) -> None:
    """A proxy is never None nor another proxy, though the value that it stands for may be."""
    compares = "IS_OP" in line.opnames
    if compares or any(opname.endswith("_NONE") for opname in line.opnames):
        for name in line.locals:
            value = frame.f_locals.get(name)
            if isinstance(value, fx.Proxy) and (compares or not value.node.meta.get("tensor")):
                raise Untraceable(f"tests what `{name}` is")
