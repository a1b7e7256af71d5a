"""The 23 global-memory layouts of the vendor's attention and KV-cache kernels (`GmFormat`), as data."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moe_common.arrays import IntArray
from moe_common.errors import InputError, check_choice

PAGE_AXIS = "Bn"
SPLIT_AXES = {"D": ("D1", "D0"), "Bs": ("Bs1", "Bs0")}
"""The vendor's tiled layouts (NZ) store these axes in two parts; the second is a tile's (fractal's) width."""


@dataclass(frozen=True)
class Layout:
    """Axes: B request, N KV head, G query head of a group, S position, T token, D head dimension,
    Bn page, Bs position in the page, S1 query position, S2 key position.
    """

    name: str
    axes: tuple[str, ...]
    """The axis order in which a kernel indexes the array."""
    stored_axes: tuple[str, ...]
    """The order in memory, outermost first."""

    @property
    def is_paged(self) -> bool:
        return self.axes[0] == PAGE_AXIS

    def _get_sizes(self, axes: tuple[str, ...], sizes: Mapping[str, int]) -> tuple[int, ...]:
        for axis in axes:
            if sizes.get(axis, -1) < 0:
                raise InputError(f"{self.name} needs a size of 0 or more for axis {axis}; got {dict(sizes)}")
        return tuple(sizes[axis] for axis in axes)

    def shape(self, **sizes: int) -> tuple[int, ...]:
        """In the order of `axes`. As in the vendor's type, it omits the page count."""
        return self._get_sizes(self.axes[1:] if self.is_paged else self.axes, sizes)

    def stored_shape(self, **sizes: int) -> tuple[int, ...]:
        return self._get_sizes(self.stored_axes, sizes)

    def strides(self, **sizes: int) -> tuple[int, ...]:
        """In elements, in the order of `axes`, including the page axis that `shape` omits."""
        inner_sizes = self._get_sizes(self.stored_axes[1:], sizes)
        return tuple(math.prod(inner_sizes[self.stored_axes.index(axis) :]) for axis in self.axes)

    def view(self, memory: NDArray[Any], **sizes: int) -> NDArray[Any]:
        """`memory` (in stored shape, or flat with `sizes`) indexed in the order of `axes`; no copy."""
        if sizes:
            if self.is_paged:
                sizes.setdefault(PAGE_AXIS, memory.size // max(1, math.prod(self.shape(**sizes))))
            shape = self.stored_shape(**sizes)
            if memory.shape not in (shape, (math.prod(shape),)):
                raise InputError(f"{self.name} with {sizes} is {shape} or flat, but memory is {memory.shape}")
            memory = memory.reshape(shape)
        if memory.ndim != len(self.stored_axes):
            raise InputError(
                f"{self.name} has axes {self.stored_axes}, but memory is {memory.shape}; give the sizes"
            )
        return memory.transpose([self.stored_axes.index(axis) for axis in self.axes])


def _define_layout(name: str, axes: str, stored: str | None = None) -> Layout:
    return Layout(name, tuple(axes.split()), tuple((stored or axes).split()))


LAYOUTS = {
    layout.name: layout
    for layout in (  # in the order of the vendor's enum
        _define_layout("BSNGD", "B N G S D", stored="B S N G D"),
        _define_layout("BNGSD", "B N G S D"),
        _define_layout("NGBSD", "B N G S D", stored="N G B S D"),
        _define_layout("TNGD", "T N G D"),
        _define_layout("NGTD", "T N G D", stored="N G T D"),
        _define_layout("BSND", "B N S D", stored="B S N D"),
        _define_layout("BNSD", "B N S D"),
        _define_layout("TND", "T N D"),
        _define_layout("NTD", "T N D", stored="N T D"),
        _define_layout("PA_BnBsND", "Bn N Bs D", stored="Bn Bs N D"),
        _define_layout("PA_BnNBsD", "Bn N Bs D"),
        _define_layout("PA_NZ", "Bn N D1 Bs D0"),
        _define_layout("NGD", "N G D"),
        _define_layout("ND", "N D"),
        _define_layout("BS2", "B S"),
        _define_layout("BNS2", "B N S"),
        _define_layout("PA_BnBs", "Bn Bs"),
        _define_layout("PA_BnNBs", "Bn N Bs"),
        _define_layout("BN2GS1S2", "B N G S1 S2"),
        _define_layout("SBNGD", "B N G S D", stored="S B N G D"),
        _define_layout("SBND", "B N S D", stored="S B N D"),
        _define_layout("NTGD", "T N G D", stored="N T G D"),
        _define_layout("PA_NZ_K_SCALE", "Bn N Bs1 D Bs0"),
    )
}


def get_layout(name: str) -> Layout:
    check_choice("layout", name, LAYOUTS)
    return LAYOUTS[name]


@dataclass(frozen=True)
class _NamedArray:
    """An array whose axes are merged, split and transposed by name."""

    array: NDArray[Any]
    axes: tuple[str, ...]

    def get_size(self, axis: str) -> int:
        return int(self.array.shape[self.axes.index(axis)])

    def get_other_axes(self, *excluded_axes: str) -> tuple[str, ...]:
        return tuple(axis for axis in self.axes if axis not in excluded_axes)

    def transpose_axes(self, *axes: str) -> NDArray[Any]:
        return self.array.transpose([self.axes.index(axis) for axis in axes])

    def reshape_axes(self, old_axes: tuple[str, ...], new_sizes: dict[str, int]) -> "_NamedArray":
        """Replace `old_axes` by the leading axes `new_sizes`, truncating or padding with zeros."""
        other_axes = self.get_other_axes(*old_axes)
        other_sizes = [self.get_size(axis) for axis in other_axes]
        old_size = math.prod(map(self.get_size, old_axes))
        new_size = math.prod(new_sizes.values())
        merged = self.transpose_axes(*old_axes, *other_axes).reshape(old_size, *other_sizes)[:new_size]
        if old_size < new_size:
            merged = np.pad(merged, [(0, new_size - old_size)] + [(0, 0)] * len(other_axes))
        return _NamedArray(merged.reshape(*new_sizes.values(), *other_sizes), (*new_sizes, *other_axes))


def _get_logical_axes(layout: Layout) -> set[str]:
    """The axes of `layout` after split axes are merged and pages are gathered into requests."""
    parent_axes = {part: axis for axis, parts in SPLIT_AXES.items() for part in parts}
    unpaged_axes = {PAGE_AXIS: "B", "Bs": "S"}
    merged_axes = (parent_axes.get(axis, axis) for axis in layout.axes)
    return {unpaged_axes.get(axis, axis) for axis in merged_axes}


def _read_block_table(block_table: NDArray[np.integer] | None, page_count: int | None) -> IntArray:
    if page_count is not None and page_count < 0:
        raise InputError(f"pages={page_count} is negative; give the number of pages to allocate")
    try:
        table = np.asarray(block_table)
    except ValueError:
        raise InputError("block_table has rows of different lengths; pad them with -1") from None
    if table.ndim != 2 or table.dtype.kind not in "iu":
        raise InputError(
            "a paged layout requires block_table: integer page indices [requests, pages per request]"
        )
    invalid_pages = table[(table < -1) | (table >= (np.inf if page_count is None else page_count))]
    if invalid_pages.size:
        limit = "" if page_count is None else f" and below {page_count}"
        raise InputError(
            f"block_table contains page {invalid_pages[0]}; "
            f"give indices of at least 0{limit}, or -1 for no page"
        )
    return table.astype(np.int64)


def _gather_pages(
    data: _NamedArray, block_table: NDArray[np.integer] | None, length: int | None
) -> _NamedArray:
    table = _read_block_table(block_table, data.get_size(PAGE_AXIS))
    max_length = table.shape[1] * data.get_size("Bs")
    if length is None:
        length = max_length
    elif not 0 <= length <= max_length:
        raise InputError(f"length={length} is out of range for block_table; give 0 to {max_length}")
    inner_axes = data.get_other_axes(PAGE_AXIS)
    pool = data.transpose_axes(PAGE_AXIS, *inner_axes)
    is_mapped = table >= 0
    request_pages = np.zeros((*table.shape, *pool.shape[1:]), pool.dtype)
    request_pages[is_mapped] = pool[table[is_mapped]]
    gathered = _NamedArray(request_pages, ("B", PAGE_AXIS, *inner_axes))
    return gathered.reshape_axes((PAGE_AXIS, "Bs"), {"S": length})


def _scatter_pages(
    data: _NamedArray, block_table: NDArray[np.integer] | None, page_size: int | None, page_count: int | None
) -> _NamedArray:
    table = _read_block_table(block_table, page_count)
    if page_size is None or page_size < 1:
        raise InputError(f"page_size={page_size}; give the number of positions per page")
    request_count, length = data.get_size("B"), data.get_size("S")
    if len(table) != request_count or table.shape[1] * page_size < length:
        raise InputError(
            f"block_table of shape {table.shape} with page_size={page_size} does not cover "
            f"{request_count} requests of {length} positions; give a row of enough pages per request"
        )
    if page_count is None:
        page_count = int(table.max(initial=-1)) + 1
    data = data.reshape_axes(("S",), {PAGE_AXIS: table.shape[1], "Bs": page_size})
    inner_axes = data.get_other_axes("B", PAGE_AXIS)
    is_mapped = table >= 0
    page_indices = table[is_mapped]
    contents = data.transpose_axes("B", PAGE_AXIS, *inner_axes)[is_mapped]
    pool = np.zeros((page_count, *contents.shape[1:]), contents.dtype)
    pool[page_indices] = contents
    has_shared_pages = len(np.unique(page_indices)) < len(page_indices)
    if has_shared_pages and pool[page_indices].tobytes() != contents.tobytes():
        raise InputError("block_table maps different data to one page; set unused entries to -1")
    return _NamedArray(pool, (PAGE_AXIS, *inner_axes))


def _merge_split_axes(data: _NamedArray) -> _NamedArray:
    for axis, (outer_axis, inner_axis) in SPLIT_AXES.items():
        if outer_axis in data.axes:
            size = data.get_size(outer_axis) * data.get_size(inner_axis)
            data = data.reshape_axes((outer_axis, inner_axis), {axis: size})
    return data


def _split_axes(data: _NamedArray, layout: Layout, c0: int | None) -> _NamedArray:
    for axis, (outer_axis, inner_axis) in SPLIT_AXES.items():
        if outer_axis in layout.axes:
            default_c0 = 32 // data.array.itemsize if axis == "D" else 16
            inner_size = default_c0 if c0 is None else c0
            size = data.get_size(axis)
            if inner_size < 1 or size % inner_size:
                raise InputError(
                    f"{layout.name} splits {axis}={size} by c0={inner_size}; give a c0 that divides {size}"
                )
            data = data.reshape_axes((axis,), {outer_axis: size // inner_size, inner_axis: inner_size})
    return data


def convert(
    memory: NDArray[Any],
    source: str,
    target: str,
    *,
    block_table: NDArray[np.integer] | None = None,
    page_size: int | None = None,
    pages: int | None = None,
    length: int | None = None,
    c0: int | None = None,
) -> NDArray[Any]:
    """Copy `memory`, in the stored shape of layout `source`, into the stored shape of `target`.

    Between a paged and an unpaged layout, block_table [B, pages per request] gives each request's pages; -1
    is no page, reads as zeros and is not written. Paging needs `page_size` and allocates `pages` pages
    (default: up to the highest used); unpaging keeps `length` positions (default: all). `c0` is the fractal
    width of an NZ target: by default 32 bytes of D, or 16 positions for PA_NZ_K_SCALE.
    """
    source_layout, target_layout = get_layout(source), get_layout(target)
    logical_axes = _get_logical_axes(source_layout)
    if _get_logical_axes(target_layout) != logical_axes:
        compatible = [name for name, layout in LAYOUTS.items() if _get_logical_axes(layout) == logical_axes]
        raise InputError(
            f"{source} and {target} have different axes; {source} converts to {', '.join(compatible)}"
        )
    data = _merge_split_axes(_NamedArray(source_layout.view(memory), source_layout.axes))
    if source_layout.is_paged and not target_layout.is_paged:
        data = _gather_pages(data, block_table, length)
    elif target_layout.is_paged and not source_layout.is_paged:
        data = _scatter_pages(data, block_table, page_size, pages)
    elif any(argument is not None for argument in (block_table, page_size, pages, length)):
        raise InputError(
            f"{source} to {target} does not change the paging; omit block_table, page_size, pages and length"
        )
    return _split_axes(data, target_layout, c0).transpose_axes(*target_layout.stored_axes).copy()
