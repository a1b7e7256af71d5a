"""Makes the operators available as `torch_npu` and `torch.ops.npu`, for code written for a device."""

import inspect
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

import torch

from moe_common.errors import InputError

_MODULE_NAME = "torch_npu"
_API_PACKAGE = "aicore_kernels.torch_api"
_SCHEMA_TYPES = {torch.Tensor: "Tensor", int: "int", bool: "bool", float: "float", str: "str"}
"""A union has the first schema type that it contains. The dispatcher converts a torch dtype to an int."""
_SELF_OPERATORS = ("npu_format_cast", "npu_scatter_list", "npu_scatter_list_")
"""The vendor's schemas call their first parameter `self`."""

_libraries: list[torch.library.Library] = []  # operators are unregistered when their library is collected


def _list_schema_types(annotation: Any) -> list[str]:
    """The schema types that a Python annotation accepts; each needs its own overload."""
    members = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)
    types = [name for python_type, name in _SCHEMA_TYPES.items() if python_type in members][:1]
    for member in members:
        if get_origin(member) in (Sequence, list):
            types.append(f"{_list_schema_types(get_args(member)[0])[0]}[]")
    return [f"{name}?" if NoneType in members else name for name in types]


def _format_returns(annotation: Any) -> str:
    if annotation is None:
        return "()"
    if get_origin(annotation) is tuple:
        return f"({', '.join(map(_format_returns, get_args(annotation)))})"
    return "Tensor[]" if get_origin(annotation) is list else "Tensor"


def _format_schema(name: str, function: Callable[..., Any], type_index: int) -> str:
    """The schema "(parameters) -> returns", with type `type_index` of a parameter that has several."""
    signature = inspect.signature(function)
    parameters: list[str] = []
    for parameter in signature.parameters.values():
        schema_type, parameter_name = _list_schema_types(parameter.annotation)[type_index], parameter.name
        if not parameters and name in _SELF_OPERATORS:
            parameter_name = "self"
        if not parameters and name.endswith("_"):  # in place
            schema_type = schema_type.replace("Tensor", "Tensor(a!)")
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in parameters:
            parameters.append("*")
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        parameters.append(f"{schema_type} {parameter_name}{default}")
    return f"({', '.join(parameters)}) -> {_format_returns(signature.return_annotation)}"


def _register_operator(library: torch.library.Library, name: str, function: Callable[..., Any]) -> None:
    schemas = {name: _format_schema(name, function, type_index=0)}
    if (list_schema := _format_schema(name, function, type_index=-1)) != schemas[name]:
        schemas[f"{name}.List"] = list_schema
    for overload_name, schema in schemas.items():
        library.define(overload_name + schema)
        # This key also covers autograd, so an input may be a parameter that requires a gradient.
        library.impl(overload_name, function, "CompositeImplicitAutograd")


def install_as_torch_npu() -> None:
    """Make `import torch_npu` give this package's names, and register its operators under `torch.ops.npu`.

    It affects the calling process only. A second call does nothing.
    Raises `InputError` if the real torch_npu is installed or imported.
    """
    module = sys.modules.get(_MODULE_NAME)
    if getattr(getattr(module, "__spec__", None), "origin", None) == _API_PACKAGE:
        return
    if module is not None or find_spec(_MODULE_NAME):
        raise InputError(
            f"torch_npu is already {'installed' if module is None else 'imported'}, and is not replaced; "
            f"use an environment without it, or `import {_API_PACKAGE} as torch_npu`"
        )
    api = sys.modules[_API_PACKAGE]  # it imports this module, so an import statement would be a cycle
    exports = {name: getattr(api, name) for name in api.__all__}
    if not _libraries:
        library = torch.library.Library("npu", "FRAGMENT")
        for name, function in exports.items():
            if name.startswith("npu_"):
                _register_operator(library, name, function)
        _libraries.append(library)
    module = module_from_spec(ModuleSpec(_MODULE_NAME, loader=None, origin=_API_PACKAGE))
    vars(module).update(exports)
    sys.modules[_MODULE_NAME] = module
