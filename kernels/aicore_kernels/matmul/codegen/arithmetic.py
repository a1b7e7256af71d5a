"""How each number format is decoded in registers and multiplied.

All operands are handled as 32-bit words of consecutive K elements, one word per lane. Decoding converts a
vector of words into one or more *steps*; a step of x and the same step of the weight are the inputs of one
multiply-add. Steps are ordered so that every target adds the products of a word in the same order.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import llvmlite.binding as llvm
import numpy as np

from aicore_kernels.formats import FORMATS, code_values
from aicore_kernels.matmul.codegen.builder import F16, F32, I8, I16, I32, Type, Value
from aicore_kernels.matmul.codegen.target import Target

FP4_UNITS = {"e2m1": 0.5, "e1m2": 0.25}
"""Every fp4 value is a small integer multiple of its unit, so the faster integer path is exact for fp4."""
UNSIGNED_OFFSET = 128
INT4_UNSIGNED_OFFSET = 8
MAX_INT16_STEPS = 8
"""Steps of int8 times offset int4 whose sum fits in int16: 8 * 2 * 128 * 15 < 2^15."""
E4M3_DECODE_FACTOR = 2.0**-8
"""Shifting an e4m3 code into fp16 multiplies its value by this factor."""
BYTE_DOT_OPERAND_TYPE = I8 if llvm.llvm_version_info >= (22,) else I32
"""The lane type in the signature of the vpdpbusd intrinsic."""


@dataclass(frozen=True)
class Arithmetic:
    elements_per_word: int
    steps_per_word: int
    accumulator_type: Type
    decode_x: Callable[[Value], list[Value]]
    decode_weight: Callable[[Value], list[Value]]
    multiply_add: Callable[[Value, Value, Value], Value]
    """(accumulator, weight step, x step) -> accumulator"""
    weight_offset: int = 0
    """Weights are decoded with this added; the caller subtracts its contribution from the sums."""
    accumulator_scale: float = 1.0
    """The value represented by 1 in the accumulator."""
    x_words_per_word: int = 1
    """2 for 8-bit x with 4-bit weights: `decode_x` then takes a vector of twice the length."""
    widen_sums: Callable[[Value], Value] | None = None
    """If set, `multiply_add` adds to int16 halves, and this adds the halves after MAX_INT16_STEPS steps."""

    @property
    def element_bits(self) -> int:
        return 32 // self.elements_per_word


def select_arithmetic(x_format: str, weight_format: str, target: Target) -> Arithmetic:
    """`elements_per_word` of the result is that of the weight."""
    if weight_format == "int4":
        return _select_int4_arithmetic(target)
    if FORMATS[x_format].bits == FORMATS[weight_format].bits:
        return _select_word_arithmetic(x_format, weight_format, target)
    # 8-bit floats times fp4: the low and the high nibbles are each decoded like a word of 8-bit codes.
    arithmetic = _select_word_arithmetic(x_format, weight_format, target)
    return replace(
        arithmetic,
        elements_per_word=8,
        steps_per_word=2 * arithmetic.steps_per_word,
        decode_x=lambda words: [
            step for half in _split_even_odd(words) for step in arithmetic.decode_x(half)
        ],
        decode_weight=lambda words: [
            step for half in split_nibbles(words) for step in arithmetic.decode_weight(half)
        ],
        x_words_per_word=2,
    )


def _select_int4_arithmetic(target: Target) -> Arithmetic:
    """int8 times int4. The offset makes the nibbles unsigned, as x86's byte multiplications require."""
    multiply_add = multiply_add_integers if target.has_byte_dot else _multiply_add_byte_pairs
    return Arithmetic(
        elements_per_word=8,
        steps_per_word=2,
        accumulator_type=I32,
        decode_x=_split_even_odd,
        decode_weight=lambda words: split_nibbles((words.bitcast(I8) ^ 0x88).bitcast(I32)),
        multiply_add=partial(multiply_add, target=target),
        weight_offset=INT4_UNSIGNED_OFFSET,
        x_words_per_word=2,
        widen_sums=None if target.has_byte_dot else partial(_add_int16_halves, target=target),
    )


def _select_word_arithmetic(x_format: str, weight_format: str, target: Target) -> Arithmetic:
    """For operands that have the same number of elements in a word."""
    elements_per_word = 32 // FORMATS[x_format].bits
    if x_format == "int8" or x_format in FP4_UNITS:
        weight_offset = UNSIGNED_OFFSET if target.has_byte_dot else 0
        return Arithmetic(
            elements_per_word=elements_per_word,
            steps_per_word=elements_per_word // (4 if target.has_byte_dot else 2),
            accumulator_type=I32,
            decode_x=partial(_decode_integers, format_name=x_format, offset=0, target=target),
            decode_weight=partial(
                _decode_integers, format_name=weight_format, offset=weight_offset, target=target
            ),
            multiply_add=partial(multiply_add_integers, target=target),
            weight_offset=weight_offset,
            accumulator_scale=FP4_UNITS.get(x_format, 1.0) * FP4_UNITS.get(weight_format, 1.0),
        )
    if target.has_bf16_dot and x_format not in ("fp16", "fp32"):
        return Arithmetic(
            elements_per_word=elements_per_word,
            steps_per_word=elements_per_word // 2,
            accumulator_type=F32,
            decode_x=partial(_decode_bf16_pairs, format_name=x_format, target=target),
            decode_weight=partial(_decode_bf16_pairs, format_name=weight_format, target=target),
            multiply_add=_multiply_add_bf16_pairs,
        )
    # x is decoded only once, so it compensates for E4M3_DECODE_FACTOR in both operands.
    correction = E4M3_DECODE_FACTOR ** -[x_format, weight_format].count("e4m3")

    def decode_x(words: Value) -> list[Value]:
        return [(step * correction).bitcast(I32) for step in _decode_floats(words, x_format, target)]

    def decode_weight(words: Value) -> list[Value]:
        return [step.bitcast(I32) for step in _decode_floats(words, weight_format, target)]

    return Arithmetic(
        elements_per_word=elements_per_word,
        steps_per_word=elements_per_word,
        accumulator_type=F32,
        decode_x=decode_x,
        decode_weight=decode_weight,
        multiply_add=_multiply_add_fp32 if x_format == "fp32" else _multiply_add_floats,
    )


def multiply_add_integers(accumulator: Value, weight: Value, x: Value, target: Target) -> Value:
    builder = accumulator.builder
    vector_bits = 32 * target.lane_count
    if target.has_byte_dot:
        intrinsic = f"llvm.x86.avx512.vpdpbusd.{vector_bits}"
        operands = weight.bitcast(BYTE_DOT_OPERAND_TYPE), x.bitcast(BYTE_DOT_OPERAND_TYPE)
        return builder.call_intrinsic(intrinsic, accumulator.type, accumulator, *operands)
    if target.lane_count > 4:
        intrinsic = "llvm.x86.avx2.pmadd.wd" if vector_bits == 256 else "llvm.x86.avx512.pmaddw.d.512"
        pair_sums = builder.call_intrinsic(intrinsic, accumulator.type, weight.bitcast(I16), x.bitcast(I16))
        return accumulator + pair_sums
    products = weight.bitcast(I16).convert_lanes("sext", I32) * x.bitcast(I16).convert_lanes("sext", I32)
    return accumulator + (products.shuffle_lanes(range(0, 8, 2)) + products.shuffle_lanes(range(1, 8, 2)))


def _multiply_add_byte_pairs(accumulator: Value, weight: Value, x: Value, target: Target) -> Value:
    """Adds two products of an unsigned weight byte and a signed x byte to each int16."""
    sums = accumulator.bitcast(I16)
    weight, x = weight.bitcast(I8), x.bitcast(I8)
    if target.lane_count > 4:
        is_avx2 = target.lane_count == 8
        intrinsic = "llvm.x86.avx2.pmadd.ub.sw" if is_avx2 else "llvm.x86.avx512.pmaddubs.w.512"
        return (sums + sums.builder.call_intrinsic(intrinsic, sums.type, weight, x)).bitcast(I32)
    products = weight.convert_lanes("zext", I16) * x.convert_lanes("sext", I16)
    pair_sums = products.shuffle_lanes(range(0, 16, 2)) + products.shuffle_lanes(range(1, 16, 2))
    return (sums + pair_sums).bitcast(I32)


def _add_int16_halves(sums: Value, target: Target) -> Value:
    make_constant = partial(sums.builder.make_constant, sums.type)
    return multiply_add_integers(make_constant(0), sums, make_constant(0x00010001), target)


def split_nibbles(words: Value) -> list[Value]:
    """The low and the high nibble of each byte, as bytes."""
    return [words & 0x0F0F0F0F, (words >> 4) & 0x0F0F0F0F]


def _split_even_odd(words: Value) -> list[Value]:
    """The bytes of x that multiply the low nibbles, and those that multiply the high nibbles."""
    codes = words.bitcast(I8)
    return [codes.shuffle_lanes(range(start, codes.type.count, 2)).bitcast(I32) for start in (0, 1)]


def _multiply_add_fp32(accumulator: Value, weight: Value, x: Value) -> Value:
    # These products are inexact, so fusing would make the result depend on the CPU.
    return accumulator + weight.bitcast(F32) * x.bitcast(F32)


def _multiply_add_bf16_pairs(accumulator: Value, weight: Value, x: Value) -> Value:
    intrinsic = "llvm.x86.avx512bf16.dpbf16ps.512"
    return accumulator.builder.call_intrinsic(intrinsic, accumulator.type, accumulator, weight, x)


def _multiply_add_floats(accumulator: Value, weight: Value, x: Value) -> Value:
    # Products of these formats are exact in fp32, so the result is the same whether or not the CPU fuses.
    return emit_fmuladd(weight.bitcast(F32), x.bitcast(F32), accumulator)


def emit_fmuladd(left: Value, right: Value, addend: Value) -> Value:
    return left.builder.call_intrinsic(f"llvm.fmuladd.v{left.type.count}f32", left.type, left, right, addend)


def _look_up_bytes(table: Sequence[int], indices: Value, target: Target) -> Value:
    """`table[index]` for each byte of `indices`. `table` has 16 entries, or 128 with index bit 7 ignored."""
    builder = indices.builder
    if len(table) > 16:
        half_length = len(table) // 2
        if target.has_byte_permute:
            lower = builder.make_constant(indices.type, table[:half_length])
            upper = builder.make_constant(indices.type, table[half_length:])
            return builder.call_intrinsic(
                "llvm.x86.avx512.vpermi2var.qi.512", indices.type, lower, indices, upper
            )
        is_upper_half = (indices << (8 - half_length.bit_length())) < 0
        lower = _look_up_bytes(table[:half_length], indices & (half_length - 1), target)
        upper = _look_up_bytes(table[half_length:], indices & (half_length - 1), target)
        return is_upper_half.select(upper, lower)
    entries = builder.make_constant(indices.type, [*table] * (indices.type.count // 16))
    if target.lane_count > 4:
        intrinsic = "llvm.x86.avx2.pshuf.b" if target.lane_count == 8 else "llvm.x86.avx512.pshuf.b.512"
        return builder.call_intrinsic(intrinsic, indices.type, entries, indices)
    # LLVM lowers this pattern to the CPU's table lookup instruction.
    result = entries
    for lane in range(16):
        lane_index = builder.make_constant(I32, lane)
        entry = entries.extract_element(indices.extract_element(lane_index))
        result = result.insert_element(entry, lane_index)
    return result


def _decode_integer_bytes(words: Value, format_name: str, offset: int, target: Target) -> list[Value]:
    """Bytes with `offset` added: one vector for int8; otherwise the low and high nibbles in their units."""
    codes = words.bitcast(I8)
    if format_name == "int8":
        return [codes ^ offset]
    unit = FP4_UNITS.get(format_name, 1.0)
    table = [(int(value / unit) + offset) & 0xFF for value in code_values(format_name)]
    return [_look_up_bytes(table, nibbles.bitcast(I8), target) for nibbles in split_nibbles(words)]


def _decode_integers(words: Value, format_name: str, offset: int, target: Target) -> list[Value]:
    """Steps with four bytes in each lane if the target has a byte dot product, otherwise two int16 values."""
    steps = _decode_integer_bytes(words, format_name, offset, target)
    if not target.has_byte_dot:
        byte_pairs = [step.bitcast(I16) for step in steps]
        steps = []
        for pair in byte_pairs:  # sign-extend the low byte, then the high byte
            steps += [(pair << 8).shift_right_signed(8), pair.shift_right_signed(8)]
    return [step.bitcast(I32) for step in steps]


def _decode_bf16_pairs(words: Value, format_name: str, target: Target) -> list[Value]:
    """Steps with two bf16 values in each lane. Every 8-bit float is exact in bf16.

    fp4 codes must have one byte each.
    """
    if format_name == "bf16":
        return [words]
    values = code_values(format_name)
    codes = words.bitcast(I8)
    bf16_table = (values[:128].view(np.uint32) >> 16).tolist()
    low_bytes = _look_up_bytes([entry & 0xFF for entry in bf16_table], codes, target)
    high_bytes = _look_up_bytes([entry >> 8 for entry in bf16_table], codes, target)
    if format_name not in FP4_UNITS:  # the table has only the magnitudes
        high_bytes |= codes & 0x80
    if format_name == "hif8":  # it uses the code of -0 for NaN
        is_nan = codes.is_equal(0x80)
        low_bytes = is_nan.select(0xFF, low_bytes)
        high_bytes = is_nan.select(0xFF, high_bytes)
    low_bytes = low_bytes.bitcast(I16)
    high_bytes = high_bytes.bitcast(I16)
    even_elements = ((high_bytes << 8) | (low_bytes & 0xFF)).bitcast(I32)
    odd_elements = ((high_bytes & 0xFF00) | (low_bytes >> 8)).bitcast(I32)
    return [even_elements, odd_elements]


def _decode_floats(words: Value, format_name: str, target: Target) -> list[Value]:
    """fp32 steps, in the order of the bf16 dot instruction, which adds the upper half of a lane first."""
    if format_name == "fp32":
        return [words.bitcast(F32)]
    if format_name in ("bf16", "hif8", *FP4_UNITS):
        return [
            half.bitcast(F32)
            for pair in _decode_bf16_pairs(words, format_name, target)
            for half in (pair & ~0xFFFF, pair << 16)
        ]
    lane_count = target.lane_count
    upper_halves_first = [*range(1, 2 * lane_count, 2), *range(0, 2 * lane_count, 2)]
    half_words = words.bitcast(I16).shuffle_lanes(upper_halves_first)
    if format_name == "fp16":
        fp16_vectors = [half_words]
    elif format_name == "e5m2":  # the high byte of an fp16
        fp16_vectors = [half_words << 8, half_words & 0xFF00]
    else:
        # e4m3 has one exponent bit fewer, which the shift fills with the sign. Adding 1 to the code flips
        # that bit only for NaN, so the XOR leaves it set for NaN and clear for every number.
        if lane_count == 8:  # one multiplication by 128 selects a byte, sign-extends it and shifts it
            make_constant = partial(words.builder.make_constant, words.type)
            shifted_codes = [
                _multiply_add_byte_pairs(
                    make_constant(0), make_constant(factors), half_words, target
                ).bitcast(I16)
                for factors in (0x00800080, 0x80008000)
            ]
        else:
            shifted_codes = [(half_words << 8).shift_right_signed(1), half_words.shift_right_signed(8) << 7]
        fp16_vectors = [codes ^ ((codes + 0x80) & 0x4000) for codes in shifted_codes]
    fp16_steps = [
        vector.bitcast(F16).shuffle_lanes(range(start, start + lane_count))
        for vector in fp16_vectors
        for start in (0, lane_count)
    ]
    return [step.convert_lanes("fpext", F32) for step in fp16_steps]


def decode_values(words: Value, format_name: str, target: Target) -> tuple[list[Value], float]:
    """An fp32 vector for each element of a word, in the order of K, and the value of 1 in them."""
    if format_name in ("int8", "int4", *FP4_UNITS):
        steps = [step.bitcast(I32) for step in _decode_integer_bytes(words, format_name, 0, target)]
        integers = [(step << shift).shift_right_signed(24) for shift in (24, 16, 8, 0) for step in steps]
        return [vector.convert_lanes("sitofp", F32) for vector in integers], FP4_UNITS.get(format_name, 1.0)
    steps = _decode_floats(words, format_name, target)
    lower_halves, upper_halves = steps[1::2], steps[::2]
    return lower_halves + upper_halves, 1 / E4M3_DECODE_FACTOR if format_name == "e4m3" else 1.0


def decode_e8m0(codes: Value) -> Value:
    """2^(code - 127) for the code in the low byte of each lane; 255 is NaN."""
    value = ((codes << 23) & 0x7F800000).clamp_min(0x00400000).bitcast(F32)  # code 0 is a subnormal
    return emit_fmuladd(value, value.builder.make_constant(value.type, 0.0), value)  # infinity * 0 is NaN
