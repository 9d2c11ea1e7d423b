"""Digests of the user's code, so that a change to it makes a trial new.

A digest covers the objects that will in fact run, not their files: a notebook has no file, and a module may
have been edited since it was imported. From a class or a function it follows every global, attribute,
default, closure and import that leads to more of the user's code or to a value. A library counts by name.
"""

import copyreg
import dis
import hashlib
import importlib
import site
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache, cached_property
from importlib.util import find_spec, resolve_name
from itertools import takewhile
from pathlib import Path
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

import numpy as np

from unified_trainer_lightning.experiments import log

_FRAMEWORKS = ("sklearn", "xgboost", "lightning", "pytorch_lightning", "torch", "numpy", "scipy", "pandas")
_OURS = ("unified_trainer", "unified_trainer_lightning", "unified_trainer_torch")
_ATOMS = (type(None), bool, int, float, complex, str, bytes)
_METHODS = (FunctionType, classmethod, staticmethod, property)
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_NO_EFFECT = ("NOP", "EXTENDED_ARG")

_BEFORE_A_RUN: dict[str, str] = {}
"""Maps a digest after a run to that before it, since code may change its own globals, as a counter does."""
_FILE_TIMES: dict[int, tuple[object, int]] = {}
"""The modification time of each module's file when it was first seen, by the id of the module's spec."""


class Fingerprints:
    """The digests that one run of an experiment has taken."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[object, str]] = {}
        self._modules: set[str] = set()

    def digest(self, root: object) -> str:
        """Return a digest of a class, a function or any other object, with all that it uses."""
        if id(root) not in self._known:
            walk = _Walk(root)
            digest = walk.digest()
            self._known[id(root)] = root, _BEFORE_A_RUN.get(digest, digest)
            for name in sorted(walk.modules - self._modules):
                _warn_if_edited(name)
            self._modules |= walk.modules
        return self._known[id(root)][1]

    @contextmanager
    def running(self) -> Iterator[None]:
        """Disregard whatever the code does to its own state within this block."""
        try:
            yield
        finally:
            for root, before in self._known.values():
                _BEFORE_A_RUN[_Walk(root).digest()] = before


class _Walk:
    """Hashes all that can be reached from one object. Any change here makes stored trials run again."""

    def __init__(self, root: object) -> None:
        self._root = root
        owner = root if isinstance(root, type | FunctionType) else type(root)
        self._package = str(owner.__module__).partition(".")[0]
        self.modules: set[str] = set()
        """The names of the user's modules that it came through."""

    def digest(self) -> str:
        """Return the hash. The walk keeps its own stack, since a user's objects may nest deeply."""
        hasher = hashlib.sha256()
        stack = [self._root]
        seen: dict[int, tuple[int, object]] = {}  # It keeps each object alive, so that no id is used twice.
        while stack:
            value = stack.pop()
            if type(value) in _ATOMS:
                hasher.update(value if type(value) is bytes else ascii(value).encode())
            elif id(value) in seen:
                hasher.update(f"@{seen[id(value)][0]}".encode())
            else:
                if type(value) not in (tuple, frozenset):  # Whether equal ones are shared is up to Python.
                    seen[id(value)] = len(seen), value
                children = self._children(value)
                hasher.update(f"{type(value).__name__}({len(children)}".encode())
                stack += children
            hasher.update(b",")
        return hasher.hexdigest()[:16]

    def _children(self, value: Any) -> list[Any]:
        kind = type(value)
        if kind in (tuple, list):
            return list(value)
        if kind is dict:
            return list(value.items())
        if kind in (set, frozenset):  # Their order differs between processes.
            return sorted(ascii(item) if type(item) in _ATOMS else _Walk(item).digest() for item in value)
        if kind is FunctionType:
            return self._function(value)
        if kind is CodeType:
            return _code(value)
        if issubclass(kind, ModuleType):
            return _members(vars(value)) if self._is_user_module(value.__name__) else [value.__name__]
        if issubclass(kind, type):
            if self._is_user_module(value.__module__):
                return [value.__bases__, *_members(vars(value))]
            return [value.__qualname__]
        return _instance(value)

    def _function(self, function: FunctionType) -> list[Any]:
        closure = []
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # The cell is empty.
                closure.append(cell.cell_contents)
        if self._is_user_module(function.__globals__.get("__name__", "__main__")):
            codes = _nested(function.__code__)
            used = [value for code in codes for value in self._references(code, function)]
            defaults = function.__defaults__, function.__kwdefaults__
            return [function.__code__, *defaults, vars(function), *closure, *used]
        # A library's decorator holds the user's function, and maybe settings, beside state of its own.
        captured = [value for value in closure if type(value) in (*_ATOMS, FunctionType)]
        return [function.__qualname__, vars(function).get("__wrapped__"), *captured]

    def _references(self, code: CodeType, function: FunctionType) -> Iterator[Any]:
        """Yield the globals that the code reads, and the user's modules that it imports as it runs."""
        steps, names = _instructions(code), function.__globals__
        for index, step in enumerate(steps):
            if step.opname == "IMPORT_NAME":
                level, members = steps[index - 2].argval, steps[index - 1].argval
                yield from self._imported("." * level + step.argval, members or (), names.get("__package__"))
            elif step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and step.argval in names:
                value = names[step.argval]
                following = map(steps.__getitem__, range(index + 1, len(steps)))
                for attribute in takewhile(lambda step: step.opname in _ATTRIBUTE_LOADS, following):
                    # Of `settings.width`, only the width counts, and not all else in `settings`.
                    is_library = isinstance(value, ModuleType) and not self._is_user_module(value.__name__)
                    members = {} if is_library or isinstance(value, type) else getattr(value, "__dict__", {})
                    if attribute.argval not in members:
                        break
                    value = members[attribute.argval]
                yield value
            elif step.opname == "LOAD_GLOBAL" and step.argval in ("globals", "eval"):
                yield _members({name: value for name, value in names.items() if not name.startswith("_")})

    def _imported(self, name: str, members: tuple[str, ...], package: str | None) -> Iterator[Any]:
        with suppress(Exception):  # The code may never reach this import, and if it does, it fails there.
            name = resolve_name(name, package)
            if self._is_user_module(name):
                module = importlib.__import__(name, fromlist=members or ("__name__",))
                yield [getattr(module, member, None) for member in members] or module

    def _is_user_module(self, module: str) -> bool:
        """Return whether a module is the user's. The root's own package is, even where it is installed."""
        package = str(module).partition(".")[0]
        if package in (*_OURS, *_FRAMEWORKS) or (package != self._package and _is_installed(package)):
            return False
        if package in sys.stdlib_module_names and _is_installed(package):
            return False
        self.modules.add(module)
        return True


@cache
def _is_installed(package: str) -> bool:
    """Return whether a package belongs to Python or lies in a folder of installed packages."""
    try:
        spec = None if package == "__main__" else find_spec(package)
    except (ImportError, ValueError):  # A module that was made by hand has no spec.
        return False
    if spec is None:
        return False
    if spec.origin in ("built-in", "frozen"):
        return True
    location = Path(spec.origin or next(iter(spec.submodule_search_locations or ()), ""))
    folders = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
    return "site-packages" in location.parts or any(map(location.is_relative_to, folders))


def _members(names: Mapping[str, Any]) -> list[Any]:
    """Return the names and values in a class or a module, without Python's own bookkeeping."""
    return [
        (name, value)
        for name, value in sorted(names.items(), key=lambda item: item[0])
        if name != "_abc_impl" and (not name.startswith("__") or isinstance(value, _METHODS))
    ]


def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname not in _NO_EFFECT]


def _code(code: CodeType) -> list[Any]:
    """Return what the code does. Its file, its line numbers, its comments and its docstring do not count."""
    steps = []
    for step in _instructions(code):
        operand = code.co_consts[step.arg or 0] if step.opcode in dis.hasconst else step.argrepr or step.arg
        steps.append((step.opname, operand))
    arguments = code.co_varnames, code.co_argcount, code.co_kwonlyargcount
    return [*arguments, code.co_exceptiontable, *steps]


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _instance(value: Any) -> list[Any]:
    """Return an object's class and state, as `copy` finds them."""
    kind = type(value)
    if isinstance(value, property):
        return [value.fget, value.fset]
    if isinstance(value, cached_property):
        return [value.func]
    if isinstance(value, MappingProxyType):
        return list(value.items())
    if isinstance(value, classmethod | staticmethod):
        return [value.__func__]
    if isinstance(value, np.ndarray):
        return [value.shape, str(value.dtype), value.tolist() if value.dtype.hasobject else value.tobytes()]
    with suppress(Exception):  # Any object may refuse, each in its own way.
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
            return [str(value.dtype), value.detach().cpu().double().numpy()]
        is_wrapper = callable(value) and "__wrapped__" in getattr(value, "__dict__", ())
        if is_wrapper and _is_installed(kind.__module__):
            return [kind, value.__wrapped__]  # As `functools.cache` makes
        reduce = copyreg.dispatch_table.get(kind)
        reduced = reduce(value) if reduce else value.__reduce_ex__(4)
        if isinstance(reduced, str):
            return [kind, reduced]
        return [kind, *reduced[:3], *(list(items or ()) for items in reduced[3:5])]
    return [kind, getattr(value, "__dict__", None)]


def _warn_if_edited(name: str) -> None:
    spec = getattr(sys.modules.get(name), "__spec__", None)
    with suppress(OSError):
        if spec and spec.has_location:
            changed = Path(spec.origin).stat().st_mtime_ns
            if _FILE_TIMES.setdefault(id(spec), (spec, changed))[1] != changed:
                problem = "has changed since it was imported, and Python still runs the earlier code"
                fix = "Reload it with `importlib.reload`, or restart Python."
                log.warning("%s %s. %s", spec.origin, problem, fix)
