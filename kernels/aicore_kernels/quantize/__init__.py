"""Quantizers on NumPy arrays: per row, per block and MX, alone or fused with an activation function."""

from aicore_kernels.quantize.quantizers import (
    HIF8_PEAK,
    SCALED_FORMATS,
    Quantized,
    quantize_activations,
    quantize_blocks,
    quantize_rows,
    quantize_weights,
    swiglu_quantize,
)

__all__ = [
    "HIF8_PEAK",
    "SCALED_FORMATS",
    "Quantized",
    "quantize_activations",
    "quantize_blocks",
    "quantize_rows",
    "quantize_weights",
    "swiglu_quantize",
]
