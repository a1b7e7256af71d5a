import platform

import pytest

from aicore_kernels.matmul.codegen.compensation import emit_remainder_kernel
from aicore_kernels.matmul.codegen.compiler import build_optimized_module, create_target_machine
from aicore_kernels.matmul.codegen.dequantizer import emit_dequantizer
from aicore_kernels.matmul.codegen.epilogue import Epilogue, emit_epilogue
from aicore_kernels.matmul.codegen.packers import emit_packer
from aicore_kernels.matmul.codegen.streaming_kernel import emit_streaming_kernel
from aicore_kernels.matmul.codegen.target import Target
from aicore_kernels.matmul.codegen.tile_kernel import emit_tile_kernel

AARCH64 = Target("aarch64-unknown-linux-gnu", cpu="generic", features=frozenset({"neon"}), lane_count=4)
AVX2_FEATURES = frozenset(
    {"sse2", "sse3", "ssse3", "sse4.1", "sse4.2", "avx", "avx2", "fma", "f16c", "64bit"}
)
AVX512_BASIC_FEATURES = AVX2_FEATURES | {"avx512f", "avx512bw", "avx512vl"}
AVX512_FEATURES = AVX512_BASIC_FEATURES | {"avx512dq", "avx512vnni", "avx512vbmi", "avx512bf16"}
X86_TRIPLE = "x86_64-unknown-linux-gnu"
X86_TARGETS = {
    "avx512": Target(X86_TRIPLE, cpu="znver4", features=AVX512_FEATURES, lane_count=16),
    "avx512-basic": Target(X86_TRIPLE, cpu="skylake-avx512", features=AVX512_BASIC_FEATURES, lane_count=16),
    "avx2-vnni": Target(X86_TRIPLE, cpu="alderlake", features=AVX2_FEATURES | {"avxvnni"}, lane_count=8),
}
SILU_EPILOGUE = Epilogue(
    has_integer_sums=True,
    has_integer_bias=True,
    has_column_scale=True,
    has_row_scale=True,
    has_float_bias=False,
    has_zero_point=False,
    activation="silu",
    out_format="fp16",
    clamp_fp16=False,
)


@pytest.mark.parametrize(
    ("emitter", "parameters", "expected_instruction"),
    [
        (emit_tile_kernel, ("e4m3", "e4m3", "block"), "fmla"),
        (emit_tile_kernel, ("e2m1", "e2m1", "mx"), "smull"),
        (emit_streaming_kernel, ("int8", False, False), "zip1"),
        (emit_packer, (8, True), "trn1"),
        (emit_epilogue, (SILU_EPILOGUE,), "fcvtn"),
    ],
)
def test_aarch64_assembly_contains_vector_instruction(emitter, parameters, expected_instruction):
    module = build_optimized_module(emitter, AARCH64, parameters)
    assert expected_instruction in create_target_machine(AARCH64).emit_assembly(module)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the x86 feature names are read from the host")
@pytest.mark.parametrize(
    ("target_name", "emitter", "parameters", "expected_instruction"),
    [
        ("avx512", emit_tile_kernel, ("int8", "int8", "none"), "vpdpbusd"),
        ("avx512", emit_tile_kernel, ("e4m3", "e4m3", "block"), "vdpbf16ps"),
        ("avx512", emit_tile_kernel, ("int8", "int4", "none", 256, True), "vpdpbusd"),
        ("avx512", emit_tile_kernel, ("e4m3", "e2m1", "mx"), "vdpbf16ps"),
        ("avx512", emit_dequantizer, ("int4", "fp16", True), "vcvtps2ph"),
        ("avx512", emit_streaming_kernel, ("int4", True, True), "vpdpbusd"),
        ("avx512-basic", emit_streaming_kernel, ("int4", False, True), "vpmaddubsw"),
        ("avx512", emit_remainder_kernel, ("kn", True), "zmm"),
        ("avx512", emit_packer, (8, True), "zmm"),
        ("avx512", emit_epilogue, (SILU_EPILOGUE,), "vcvtps2ph"),
        ("avx512-basic", emit_tile_kernel, ("e2m1", "e2m1", "mx"), "vpmaddwd"),
        ("avx2-vnni", emit_tile_kernel, ("int8", "int8", "none"), "vpdpbusd"),
    ],
)
def test_x86_assembly_contains_vector_instruction(target_name, emitter, parameters, expected_instruction):
    """Intrinsic signatures differ between LLVM versions, and the host CPU may run none of these targets."""
    target = X86_TARGETS[target_name]
    module = build_optimized_module(emitter, target, parameters)
    assert expected_instruction in create_target_machine(target).emit_assembly(module)
