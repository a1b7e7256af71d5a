"""Number formats as records, with their conversion from and to float32.

Codes are stored in built-in NumPy dtypes, which Numba and Ray's object store both handle without copies.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from moe_common.arrays import Float32Array, FloatArray
from moe_common.errors import InputError, check_choice


@dataclass(frozen=True)
class Format:
    name: str
    bits: int
    storage: np.dtype[Any]
    """4-bit codes are stored two to a byte along the last axis, the first in the low nibble."""
    max_value: float
    """Largest finite value."""
    mantissa_bits: int = 0
    """The maximum: HiFloat8 has fewer at large and small exponents."""
    min_exponent: int = 0
    """Exponent of the smallest normal value."""
    nan_code: int | None = None
    inf_code: int | None = None
    ties_away: bool = False
    """Ties round away from zero rather than to the even code."""

    @property
    def is_integer(self) -> bool:
        return self.name.startswith("int")

    @property
    def values_per_element(self) -> int:
        """Values in one element of the storage array."""
        return 8 * self.storage.itemsize // self.bits


_UINT8 = np.dtype(np.uint8)
_UINT16 = np.dtype(np.uint16)
FORMATS = {
    number_format.name: number_format
    for number_format in (
        Format("int4", 4, _UINT8, max_value=7),
        Format("int8", 8, np.dtype(np.int8), max_value=127),
        Format("int32", 32, np.dtype(np.int32), max_value=2**31 - 1),
        Format("e4m3", 8, _UINT8, max_value=448, mantissa_bits=3, min_exponent=-6, nan_code=0x7F),
        Format(
            "e5m2",
            8,
            _UINT8,
            max_value=57344,
            mantissa_bits=2,
            min_exponent=-14,
            nan_code=0x7E,
            inf_code=0x7C,
        ),
        Format(
            "hif8",
            8,
            _UINT8,
            max_value=32768,
            mantissa_bits=3,
            min_exponent=-15,
            nan_code=0x80,
            inf_code=0x6F,
            ties_away=True,
        ),
        Format("e2m1", 4, _UINT8, max_value=6, mantissa_bits=1),
        Format("e1m2", 4, _UINT8, max_value=1.75, mantissa_bits=2),
        Format("e8m0", 8, _UINT8, max_value=2.0**127, min_exponent=-127, nan_code=0xFF, ties_away=True),
        Format(
            "bf16",
            16,
            _UINT16,
            max_value=255 * 2.0**120,
            mantissa_bits=7,
            min_exponent=-126,
            nan_code=0x7FC0,
            inf_code=0x7F80,
        ),
        Format(
            "fp16",
            16,
            _UINT16,
            max_value=65504,
            mantissa_bits=10,
            min_exponent=-14,
            nan_code=0x7E00,
            inf_code=0x7C00,
        ),
        Format(
            "fp32",
            32,
            np.dtype(np.float32),
            max_value=(2**24 - 1) * 2.0**104,
            mantissa_bits=23,
            min_exponent=-126,
            nan_code=0x7FC00000,
            inf_code=0x7F800000,
        ),
    )
}


def get_format(name: str) -> Format:
    check_choice("number format", name, FORMATS)
    return FORMATS[name]


def _decode_hif8_magnitude(code: int) -> float:
    """A prefix encodes the width of the sign-and-magnitude exponent; the remaining bits are the mantissa."""
    if code < 8:
        return 2.0 ** (code - 23) if code else 0.0
    exponent_bits = (0, 1, 2, 2, 3, 3, 4, 4)[code >> 4]
    mantissa_bits = min(3, 5 - exponent_bits)
    exponent = 0
    if exponent_bits:
        sign_bit = 1 << (exponent_bits - 1)
        exponent_field = (code >> mantissa_bits) % (2 * sign_bit)
        exponent = -exponent_field if exponent_field >= sign_bit else sign_bit + exponent_field
    return math.ldexp(1 + code % 2**mantissa_bits / 2**mantissa_bits, exponent)


def _compute_magnitudes(spec: Format) -> FloatArray:
    """The value of each code whose sign bit is clear, decoding those of NaN and infinity as finite."""
    if spec.name == "e8m0":
        return np.asarray(np.exp2(np.arange(256.0) - 127))
    if spec.name == "hif8":
        return np.array([_decode_hif8_magnitude(code) for code in range(128)])
    exponent, mantissa = np.divmod(np.arange(2 ** (spec.bits - 1)), 2**spec.mantissa_bits)
    significand = (exponent > 0) + mantissa / 2**spec.mantissa_bits
    return np.asarray(significand * 2.0 ** (np.maximum(exponent, 1) - 1 + spec.min_exponent))


@cache
def code_values(name: str) -> Float32Array:
    """The value of every code of a format of at most 8 bits: float32 [2**bits], read-only."""
    spec = get_format(name)
    if spec.bits > 8:
        raise InputError(f"{name} has {spec.bits} bits, too many for a table; use decode")
    if spec.is_integer:
        codes = np.arange(2**spec.bits)
        values = np.where(codes > spec.max_value, codes - 2**spec.bits, codes).astype(np.float32)
    else:
        magnitudes = _compute_magnitudes(spec)
        magnitudes[magnitudes > spec.max_value] = np.nan
        if spec.inf_code is not None:
            magnitudes[spec.inf_code] = np.inf
        values = np.concatenate([magnitudes, -magnitudes])[: 2**spec.bits].astype(np.float32)
        if spec.nan_code is not None:
            values[spec.nan_code] = np.nan
    values.flags.writeable = False
    return values


def pack_nibbles(codes: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """4-bit codes [..., K] -> bytes [..., K/2]."""
    if codes.ndim == 0 or codes.shape[-1] % 2:
        raise InputError(
            f"int4 and fp4 pack two values per byte, so the last axis must be even; got shape {codes.shape}"
        )
    return np.asarray(codes[..., 0::2] | codes[..., 1::2] << 4, np.uint8)


def unpack_nibbles(packed: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Bytes [..., K/2] -> 4-bit codes [..., K]."""
    return np.stack([packed & 15, packed >> 4], axis=-1).reshape(*packed.shape[:-1], 2 * packed.shape[-1])


def decode(codes: NDArray[Any], name: str) -> Float32Array:
    """Stored codes -> float32, exact except for int32. At 4 bits the last axis doubles."""
    spec = get_format(name)
    if codes.dtype != spec.storage:
        raise InputError(
            f"{name} codes are stored as {spec.storage}, not {codes.dtype}; pass a view of that type"
        )
    if name == "bf16":
        return np.asarray(np.left_shift(codes, 16, dtype=np.uint32)).view(np.float32)
    if name == "fp16":
        return codes.view(np.float16).astype(np.float32)
    if codes.dtype != np.uint8:
        return codes.astype(np.float32)
    return np.asarray(code_values(name)[unpack_nibbles(codes) if spec.bits == 4 else codes])


def _round_to_codes(values: Float32Array, spec: Format) -> NDArray[np.uint8]:
    """Round to a float format of at most 8 bits by searching the midpoints between its values."""
    magnitudes = _compute_magnitudes(spec)
    # The code after that of the largest value is the overflow result: infinity, or else NaN.
    finite_count = np.count_nonzero(magnitudes <= spec.max_value)
    sorted_codes = np.argsort(magnitudes)[: finite_count + 1].astype(np.uint8)
    midpoints = ((magnitudes[sorted_codes[:-1]] + magnitudes[sorted_codes[1:]]) / 2).astype(np.float32)
    tie_rounds_down = (sorted_codes[:-1] % 2 == 0) & (not spec.ties_away)
    thresholds = np.where(tie_rounds_down, np.nextafter(midpoints, np.float32(np.inf)), midpoints)
    codes = sorted_codes[np.searchsorted(thresholds, np.abs(values), side="right")]

    is_invalid = np.isnan(values)
    if spec.name == "e8m0":
        is_invalid |= values <= 0
    else:
        is_negative = np.signbit(values)
        if spec.name == "hif8":
            is_negative &= codes != 0  # the code of -0 is its NaN
        codes = codes | is_negative.astype(np.uint8) << np.uint8(spec.bits - 1)
    return codes if spec.nan_code is None else np.where(is_invalid, np.uint8(spec.nan_code), codes)


def encode(values: ArrayLike, name: str, *, saturate: bool = False) -> NDArray[Any]:
    """Round float32 values to the nearest stored codes. At 4 bits the last axis halves.

    Overflow gives infinity, or NaN in a format without one; integers and fp4 have neither, so they clamp,
    and reject NaN. With `saturate`, finite values clamp in every format.
    """
    spec = get_format(name)
    with np.errstate(over="ignore", invalid="ignore"):
        try:
            floats = np.asarray(values, np.float32)
        except ValueError as error:
            raise InputError(f"values is not a numeric array: {error}") from None
        if spec.nan_code is None and np.isnan(floats).any():
            raise InputError(f"{name} cannot represent NaN; remove it, or quantize with a scale, which can")
        if spec.is_integer:
            integers = np.rint(floats, dtype=np.float64)
            integers = np.clip(integers, -spec.max_value - 1, spec.max_value)
            if spec.bits == 4:
                return pack_nibbles(np.asarray(integers % 16, np.uint8))
            return np.asarray(integers, spec.storage)
        if saturate:
            floats = np.where(np.isinf(floats), floats, np.clip(floats, -spec.max_value, spec.max_value))
        if name == "fp32":
            return floats
        if name == "fp16":
            return floats.astype(np.float16).view(np.uint16)
        if name == "bf16":
            bits = floats.view(np.uint32)
            rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
            return np.where(np.isnan(floats), 0x7FC0, rounded).astype(np.uint16)
        codes = _round_to_codes(floats, spec)
    return pack_nibbles(codes) if spec.bits == 4 else codes
