"""Numba's disk cache, for compiled code that uses functions, constants or records of other modules."""

import hashlib
import re
import sys
from collections.abc import Callable, Iterator
from functools import cache
from importlib.util import resolve_name
from pathlib import Path
from typing import Any, TypeVar, cast

from numba import njit

Function = TypeVar("Function", bound=Callable[..., Any])

_LIBRARY_PACKAGES = ("aicore_kernels", "moe_common")
# This runs at every start-up, and `ast.parse` of the same files would add tens of milliseconds.
_IMPORT_STATEMENT = re.compile(r"^(?:from|import) ([\w.]+)(?: import (\([^)]*\)|.*))?", re.MULTILINE)


def cached_jit(*, inline: str = "never") -> Callable[[Function], Function]:
    """A decorator like `njit(cache=True)` that also recompiles when one of `find_dependencies` changes.

    Numba checks only the function's file. It names the cache file after the function, so a digest of the
    dependencies is appended to the function's name.
    """

    def compile_function(function: Function) -> Function:
        function.__qualname__ += f"_{_compute_digest(function.__module__)}"
        return cast(Function, njit(cache=True, nogil=True, error_model="numpy", inline=inline)(function))

    return compile_function


def find_dependencies(module_name: str) -> set[str]:
    """The named module, which must be loaded, and its transitive top-level imports.

    Imports are followed within that module's package, `aicore_kernels` and `moe_common`.
    """
    packages = {name.partition(".")[0] for name in (module_name, *_LIBRARY_PACKAGES)}
    dependencies: set[str] = set()
    pending = [module_name]
    while pending:
        name = pending.pop()
        if name not in dependencies and name.partition(".")[0] in packages:
            dependencies.add(name)
            pending.extend(_find_imports(name))
    return dependencies


def _find_imports(module_name: str) -> Iterator[str]:
    for source_name, imported_names in _IMPORT_STATEMENT.findall(_read_source(module_name)):
        absolute_name = resolve_name(source_name, sys.modules[module_name].__package__)
        # `from package import name` may import a submodule.
        submodule_names = [f"{absolute_name}.{name}" for name in re.findall(r"\w+", imported_names)]
        yield from (name for name in (absolute_name, *submodule_names) if name in sys.modules)


@cache
def _read_source(module_name: str) -> str:
    return Path(str(sys.modules[module_name].__file__)).read_text(encoding="utf-8")


@cache
def _compute_digest(module_name: str) -> str:
    sources = "".join(map(_read_source, sorted(find_dependencies(module_name))))
    return hashlib.sha256(sources.encode()).hexdigest()[:12]
