import itertools
import math

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from aicore_kernels.layouts import LAYOUTS, convert
from moe_common.errors import InputError

SIZES = {"B": 2, "N": 3, "G": 5, "S": 7, "D": 11, "T": 13, "Bs": 17, "Bn": 4}
SIZES |= {"D1": 2, "D0": 16, "Bs1": 2, "Bs0": 16, "S1": 7, "S2": 19}

# (shape, strides) as each MakeLayout of the vendor's gm_layout.h computes them for SIZES.
VENDOR_LAYOUTS = {
    "BSNGD": ((2, 3, 5, 7, 11), (1155, 55, 11, 165, 1)),
    "BNGSD": ((2, 3, 5, 7, 11), (1155, 385, 77, 11, 1)),
    "NGBSD": ((2, 3, 5, 7, 11), (77, 770, 154, 11, 1)),
    "TNGD": ((13, 3, 5, 11), (165, 55, 11, 1)),
    "NGTD": ((13, 3, 5, 11), (11, 715, 143, 1)),
    "BSND": ((2, 3, 7, 11), (231, 11, 33, 1)),
    "BNSD": ((2, 3, 7, 11), (231, 77, 11, 1)),
    "TND": ((13, 3, 11), (33, 11, 1)),
    "NTD": ((13, 3, 11), (11, 143, 1)),
    "PA_BnBsND": ((3, 17, 11), (561, 11, 33, 1)),
    "PA_BnNBsD": ((3, 17, 11), (561, 187, 11, 1)),
    "PA_NZ": ((3, 2, 17, 16), (1632, 544, 272, 16, 1)),
    "NGD": ((3, 5, 11), (55, 11, 1)),
    "ND": ((3, 11), (11, 1)),
    "BS2": ((2, 7), (7, 1)),
    "BNS2": ((2, 3, 7), (21, 7, 1)),
    "PA_BnBs": ((17,), (17, 1)),
    "PA_BnNBs": ((3, 17), (51, 17, 1)),
    "BN2GS1S2": ((2, 3, 5, 7, 19), (1995, 665, 133, 19, 1)),
    "SBNGD": ((2, 3, 5, 7, 11), (165, 55, 11, 330, 1)),
    "SBND": ((2, 3, 7, 11), (33, 11, 66, 1)),
    "NTGD": ((13, 3, 5, 11), (55, 715, 11, 1)),
    "PA_NZ_K_SCALE": ((3, 2, 11, 16), (1056, 352, 176, 16, 1)),
}
CONVERTIBLE_GROUPS = (
    ("BSNGD", "BNGSD", "NGBSD", "SBNGD"),
    ("TNGD", "NGTD", "NTGD"),
    ("BSND", "BNSD", "SBND"),
    ("TND", "NTD"),
    ("PA_BnBsND", "PA_BnNBsD"),
)
BLOCK_TABLE = np.array([[4, 0, 2], [1, 5, -1]])


def test_layouts_are_in_vendor_enum_order():
    assert list(LAYOUTS) == list(VENDOR_LAYOUTS)
    assert len(LAYOUTS) == 23


@pytest.mark.parametrize("name", VENDOR_LAYOUTS)
def test_shape_strides_and_view_match_vendor(name):
    layout = LAYOUTS[name]
    shape, strides = VENDOR_LAYOUTS[name]
    assert layout.shape(**SIZES) == shape
    assert layout.strides(**SIZES) == strides
    memory = np.arange(math.prod(shape) * (SIZES["Bn"] if layout.is_paged else 1))
    view = layout.view(memory, **{axis: size for axis, size in SIZES.items() if axis != "Bn"})
    assert np.shares_memory(view, memory)
    assert_array_equal(view, np.tensordot(strides, np.indices(view.shape), 1))


@pytest.mark.parametrize(
    ("source", "target"),
    [pair for names in CONVERTIBLE_GROUPS for pair in itertools.product(names, repeat=2)],
)
def test_conversion_keeps_every_element_at_its_index(source, target):
    memory = np.random.default_rng(0).random(LAYOUTS[source].stored_shape(**SIZES))
    result = convert(memory, source, target)
    assert result.flags.c_contiguous
    assert not np.shares_memory(result, memory)
    assert_array_equal(LAYOUTS[target].view(result), LAYOUTS[source].view(memory))


PAGE_INDEXERS = {  # maps (n, position in the page, d) to the stored index within a page
    "PA_BnBsND": lambda n, s, d: (s, n, d),
    "PA_BnNBsD": lambda n, s, d: (n, s, d),
    "PA_NZ": lambda n, s, d: (n, d // 16, s, d % 16),
    "PA_NZ_K_SCALE": lambda n, s, d: (n, s // 16, d, s % 16),
}


@pytest.mark.parametrize("layout", PAGE_INDEXERS)
def test_paging_follows_block_table(layout):
    cache = np.random.default_rng(0).integers(1, 2**16, (2, 3, 70, 48), np.uint16)
    cache[1, :, 64:] = 0  # this request has no third page
    pages = convert(cache, "BNSD", layout, block_table=BLOCK_TABLE, page_size=32, pages=7)
    b, n, s, d = np.nonzero(cache)
    index_in_page = PAGE_INDEXERS[layout](n, s % 32, d)
    assert_array_equal(pages[(BLOCK_TABLE[b, s // 32], *index_in_page)], cache[b, n, s, d])
    assert len(pages) == 7
    assert np.count_nonzero(pages) == np.count_nonzero(cache)
    unpaged = convert(pages, layout, "BSND", block_table=BLOCK_TABLE, length=70)
    assert_array_equal(unpaged, cache.swapaxes(1, 2))
    for target in PAGE_INDEXERS:
        expected = convert(cache, "BNSD", target, block_table=BLOCK_TABLE, page_size=32, pages=7)
        assert_array_equal(convert(pages, layout, target), expected)


@pytest.mark.parametrize(
    ("unpaged", "paged", "shape"), [("BS2", "PA_BnBs", (2, 8)), ("BNS2", "PA_BnNBs", (2, 3, 8))]
)
def test_scale_layouts_round_trip_through_pages(unpaged, paged, shape):
    scales = np.random.default_rng(0).random(shape)
    pages = convert(scales, unpaged, paged, block_table=BLOCK_TABLE, page_size=4)
    assert_array_equal(pages[5], scales[1, ..., 4:])
    assert_array_equal(convert(pages, paged, unpaged, block_table=BLOCK_TABLE, length=8), scales)


def test_shared_page_requires_equal_data():
    paging = {"block_table": np.array([[0, 1], [0, 2]]), "page_size": 1}
    pages = convert(np.array([[7, 8], [7, 9]]), "BS2", "PA_BnBs", **paging)
    assert pages.tolist() == [[7], [8], [9]]
    with pytest.raises(InputError, match="different data to one page"):
        convert(np.array([[7, 8], [6, 9]]), "BS2", "PA_BnBs", **paging)


@pytest.mark.parametrize(
    ("source", "target", "options", "message"),
    [
        ("BNSD", "TND", {}, "different axes"),
        ("BNSD", "NZ", {}, "unknown"),
        ("BNGSD", "BSNGD", {}, "has axes"),
        ("BNSD", "BSND", {"page_size": 4}, "does not change the paging"),
        ("BNSD", "PA_BnNBsD", {}, "requires block_table"),
        ("BNSD", "PA_BnNBsD", {"block_table": BLOCK_TABLE, "page_size": 4, "pages": -1}, "pages=-1"),
        ("BNSD", "PA_BnNBsD", {"block_table": [[0, 1], [2]]}, "different lengths"),
        ("BNSD", "PA_BnNBsD", {"block_table": BLOCK_TABLE}, "page_size"),
        ("BNSD", "PA_BnNBsD", {"block_table": BLOCK_TABLE, "page_size": 2}, "does not cover"),
        ("BNSD", "PA_NZ", {"block_table": BLOCK_TABLE, "page_size": 4}, "c0=4"),
        ("PA_BnNBsD", "BNSD", {"block_table": BLOCK_TABLE}, "contains page 4"),
        ("PA_BnNBsD", "BNSD", {"block_table": BLOCK_TABLE % 2, "length": 25}, "length=25"),
    ],
)
def test_invalid_conversion_raises(source, target, options, message):
    with pytest.raises(InputError, match=message):
        convert(np.ones((2, 3, 8, 6)), source, target, **options)
