import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from aicore_kernels.formats import FORMATS, decode
from aicore_kernels.write_out import (
    CONVERSIONS,
    convert_accumulator,
    from_nz,
    pack_scale,
    to_nz,
    truncate_to_19_bits,
    unpack_scale,
    write_out,
)
from moe_common.arrays import ceil_div
from moe_common.errors import InputError

DTYPES = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16, "fp32": np.float32, "int32": np.int32}


def test_truncation_keeps_10_mantissa_bits():
    actual = truncate_to_19_bits([1 + 2.0**-10, 1 + 2.0**-11, -1.9999999])
    assert actual.tolist() == [1 + 2.0**-10, 1, -2 + 2.0**-10]


def test_truncation_preserves_nan_with_low_payload():
    assert np.isnan(truncate_to_19_bits(np.uint32([0x7F800001]).view(np.float32))).all()


def test_pack_scale_matches_documented_word():
    assert pack_scale(1.0) == 0x40003F800000


def test_pack_scale_truncates_scale_and_clamps_offset():
    scale, offset = unpack_scale(pack_scale(-0.1, [-999, -256, -1.4, 0, 2.5, 255, 999]).view(np.int64))
    assert_array_equal(scale, truncate_to_19_bits(-0.1))
    assert offset.tolist() == [-256, -256, -1, 0, 2, 255, 255]


def get_nz_offset(row, column, stride):
    return (column // 16 * stride + row) * 16 + column % 16


@pytest.mark.parametrize(("source", "output", "layout"), CONVERSIONS)
@pytest.mark.parametrize(("m", "n"), [(1, 1), (16, 32), (19, 37)])
def test_strided_write_out_matches_elementwise_reference(source, output, layout, m, n):
    rng = np.random.default_rng(0)
    src_stride, dst_stride = 32, 41
    padded_n = ceil_div(n, 16) * 16
    l0c = (rng.standard_normal(src_stride * padded_n) * 5000).astype(DTYPES[source])
    is_dequantizing = (source, output) == ("int32", "fp16")
    scales = rng.random(n, np.float32)
    truncated_scales = (scales.view(np.uint32) >> 13 << 13).view(np.float32)
    actual = np.full(2100, 7, FORMATS[output].storage)
    expected = actual.copy().view(DTYPES[output])
    for row, column in np.ndindex(m, n if layout == "ND" else padded_n):
        value = l0c[get_nz_offset(row, column, src_stride)] if column < n else 0
        if is_dequantizing:
            value = np.float32(value) * truncated_scales[column]
        offset = row * dst_stride + column if layout == "ND" else get_nz_offset(row, column, dst_stride)
        expected[offset] = value
    scale = pack_scale(scales) if is_dequantizing else None
    write_out(actual, l0c, m, n, src_stride, dst_stride, output=output, layout=layout, scale=scale)
    assert actual.tobytes() == expected.tobytes()


def test_all_six_vendor_conversions_are_defined():
    assert len(CONVERSIONS) == 6


def test_only_dequantizing_conversion_clamps():
    overflowed = convert_accumulator(np.float32([[1e5, -1e5]]), "fp16")
    assert decode(overflowed, "fp16").tolist() == [[np.inf, -np.inf]]
    clamped = convert_accumulator(np.int32([[10**5, -(10**5)]]), "fp16", pack_scale([1, 1]))
    assert decode(clamped, "fp16").tolist() == [[65504, -65504]]


@pytest.mark.parametrize(("dtype", "c0"), [(np.int8, 32), (np.uint16, 16), (np.float32, 16)])
def test_to_nz_stores_each_element_at_documented_index(dtype, c0):
    matrices = np.random.default_rng(0).integers(1, 100, (2, 17, 45)).astype(dtype)
    fractals = to_nz(matrices)
    batch, row, column = np.indices(matrices.shape)
    assert fractals.shape == (2, ceil_div(45, c0), 2, 16, c0)
    assert_array_equal(fractals[batch, column // c0, row // 16, row % 16, column % c0], matrices)
    assert np.count_nonzero(fractals) == matrices.size
    assert_array_equal(from_nz(fractals, 17, 45), matrices)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pack_scale([1, 2], [1, 2, 3]), "shapes that broadcast"),
        (lambda: to_nz(np.ones(4)), "at least 2 axes"),
        (lambda: from_nz(np.ones((16, 16)), 1, 1), "at least 4 axes"),
        (lambda: from_nz(np.ones((1, 1, 16, 16)), 17, 1), "rows=17"),
    ],
)
def test_invalid_shape_raises(call, message):
    with pytest.raises(InputError, match=message):
        call()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"dst_stride": 15}, "overlap"),
        ({"dst_stride": 17}, "destination has 64"),
        ({"src_stride": 3}, "overlap"),
        ({"m": 5, "src_stride": 5}, "l0c has 64"),
        ({"n": 0}, "at least 1"),
        ({"output": "bf16", "layout": "NZ"}, "no write-out"),
        ({"output": "fp32"}, "stored as float32"),
        ({"scale": pack_scale(np.ones(16))}, "no scale"),
        ({"l0c": np.ones(64, np.int32)}, "packed scale"),
    ],
)
def test_invalid_write_out_leaves_destination_unchanged(overrides, message):
    destination = np.zeros(64, np.uint16)
    valid_arguments = {
        "l0c": np.ones(64, np.float32),
        "m": 4,
        "n": 16,
        "src_stride": 4,
        "dst_stride": 16,
        "output": "fp16",
    }
    with pytest.raises(InputError, match=message):
        write_out(destination, **valid_arguments | overrides)
    assert not destination.any()
