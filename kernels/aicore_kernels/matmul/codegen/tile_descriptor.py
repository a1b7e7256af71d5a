"""How Python passes a tile to the generated code: as one row of int64 fields in a descriptor table."""

from typing import NamedTuple

from aicore_kernels.matmul.codegen.builder import I64, POINTER, Value


class TileDescriptor(NamedTuple):
    """The fields in storage order. Strides are in bytes."""

    row_count: Value
    k: Value
    n0: Value
    n1: Value
    x: Value
    """Address of the tile's first row."""
    x_stride: Value
    weight: Value
    """Address of the expert's column 0."""
    weight_stride: Value
    """Between panels if the weight is packed, otherwise between stored rows."""
    x_scale: Value
    x_scale_stride: Value
    weight_scale: Value
    weight_scale_stride: Value
    weight_offset: Value
    weight_offset_stride: Value
    group_size: Value
    """Elements along K that share a group scale."""
    bias: Value
    out: Value
    """Address of the tile's first cell."""
    out_stride: Value


DESCRIPTOR_FIELDS = TileDescriptor._fields
DESCRIPTOR_BYTES = 8 * len(DESCRIPTOR_FIELDS)
_POINTER_FIELDS = {"x", "weight", "x_scale", "weight_scale", "weight_offset", "bias", "out"}


def load_descriptor(address: Value) -> TileDescriptor:
    fields = {
        name: (address + 8 * index).load(POINTER if name in _POINTER_FIELDS else I64)
        for index, name in enumerate(DESCRIPTOR_FIELDS)
    }
    return TileDescriptor(**fields)
