"""Compiles a generated function once, caches the object code on disk and loads it."""

import hashlib
import os
import threading
from collections.abc import Callable, Hashable
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
from llvmlite import ir

from aicore_kernels import formats, modes
from aicore_kernels.matmul.codegen.target import Target, get_host_target
from moe_common.files import write_atomically

Emitter = Callable[..., None]
"""`emitter(module, target, *parameters)` adds a function named `entry` to the module."""

_SOURCE_DIRECTORY = Path(__file__).parent
_CHECKSUM_BYTES = 32
_LOCK = threading.Lock()
_ENGINES: list[Any] = []  # destroying an engine would unmap its code


def load_function_address(emitter: Emitter, *parameters: Hashable) -> int:
    """Address of the emitter's `entry` function, compiled for this CPU."""
    with _LOCK:
        return _load_entry_point(emitter, get_host_target(), parameters)


def create_target_machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    feature_flags = [f"+{name}" for name in sorted(target.features)]
    if target.triple.startswith("x86"):
        # By default, LLVM enables every feature that the CPU name implies, and splits 512-bit vectors on
        # some CPUs.
        disabled_features = sorted(set(llvm.get_host_cpu_features()) - target.features)
        feature_flags = [f"-{name}" for name in disabled_features] + feature_flags + ["-prefer-256-bit"]
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, ",".join(feature_flags), opt=3, jit=True
    )


def build_optimized_module(emitter: Emitter, target: Target, parameters: tuple[Hashable, ...]) -> Any:
    ir_module = ir.Module()
    ir_module.triple = target.triple
    emitter(ir_module, target, *parameters)
    module = llvm.parse_assembly(str(ir_module))
    module.verify()
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
    target_machine = create_target_machine(target)
    pass_builder = llvm.create_pass_builder(target_machine, tuning)
    pass_builder.getModulePassManager().run(module, pass_builder)
    return module


@cache
def _hash_generator_sources() -> str:
    source_paths = [*sorted(_SOURCE_DIRECTORY.glob("*.py")), Path(formats.__file__), Path(modes.__file__)]
    return hashlib.sha256(b"".join(path.read_bytes() for path in source_paths)).hexdigest()


def _list_cache_paths(emitter: Emitter, target: Target, parameters: tuple[Hashable, ...]) -> list[Path]:
    """Locations of one function's object file, in order of preference."""
    target_key = (target.triple, target.cpu, sorted(target.features), target.lane_count)
    key = repr((_hash_generator_sources(), llvmlite.__version__, target_key, emitter.__name__, parameters))
    file_name = hashlib.sha256(key.encode()).hexdigest()[:32] + ".o"
    user_cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    return [
        _SOURCE_DIRECTORY / "__pycache__" / file_name,
        user_cache_directory / "aicore_kernels" / file_name,
    ]


def _get_object_code(emitter: Emitter, target: Target, parameters: tuple[Hashable, ...]) -> bytes:
    """Read the cached object code, or compile and cache it. A cache file begins with the code's SHA-256."""
    cache_paths = _list_cache_paths(emitter, target, parameters)
    for path in cache_paths:
        try:
            content = path.read_bytes()
        except OSError:
            continue
        checksum, object_code = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
        if checksum == hashlib.sha256(object_code).digest():  # LLVM would abort on a corrupt file
            return object_code
    module = build_optimized_module(emitter, target, parameters)
    object_code = bytes(create_target_machine(target).emit_object(module))
    for path in cache_paths:
        try:
            with write_atomically(path) as temporary_path:
                temporary_path.write_bytes(hashlib.sha256(object_code).digest() + object_code)
            break
        except OSError:
            continue
    return object_code


@cache
def _load_entry_point(emitter: Emitter, target: Target, parameters: tuple[Hashable, ...]) -> int:
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), create_target_machine(target))
    engine.add_object_file(llvm.ObjectFileRef.from_data(_get_object_code(emitter, target, parameters)))
    engine.finalize_object()
    _ENGINES.append(engine)
    return int(engine.get_function_address("entry"))
