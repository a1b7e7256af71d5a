"""The combinations of formats, scales, bias and activation that the grouped matmul tests cover."""

from dataclasses import dataclass


@dataclass(frozen=True)
class MatmulMode:
    x_format: str
    weight_format: str
    scaling: str | None = None
    """tensor, channel, u64, block or mx"""
    x_scaling: str | None = None
    """tensor or token. Block and MX scaling imply the scaling of x."""
    out_format: str = "bf16"
    bias_format: str | None = None
    act_type: int = 0
    split_k: bool = False

    def __str__(self):
        return "-".join(str(value) for value in vars(self).values() if value)


W8A8 = MatmulMode("int8", "int8", "channel", "token")
FP8_BLOCK = MatmulMode("e4m3", "e4m3", "block")
FP8_BLOCK_SPLIT_K = MatmulMode("e4m3", "e4m3", "block", split_k=True)

KERNEL_MODES = [
    W8A8,
    FP8_BLOCK,
    MatmulMode("hif8", "hif8", "block", out_format="fp32"),
    MatmulMode("e5m2", "e4m3", "mx", out_format="fp32"),
    MatmulMode("e2m1", "e2m1", "mx", bias_format="fp32"),
    MatmulMode("bf16", "bf16", out_format="fp32"),
    MatmulMode("fp16", "fp16", out_format="fp16", bias_format="fp16"),
    MatmulMode("fp32", "fp32", out_format="fp32", bias_format="fp32"),
]
"""One mode for each decoding and scaling path of the generated kernels."""

SPLIT_K_MODES = [
    FP8_BLOCK_SPLIT_K,
    MatmulMode("hif8", "hif8", "block", out_format="fp32", split_k=True),
    MatmulMode("e5m2", "e4m3", "mx", out_format="fp32", split_k=True),
    MatmulMode("e4m3", "e5m2", "channel", "token", out_format="fp32", split_k=True),
    MatmulMode("e4m3", "e5m2", "channel", "tensor", out_format="fp32", split_k=True),
    MatmulMode("e4m3", "e5m2", "tensor", "tensor", out_format="fp32", split_k=True),
    MatmulMode("bf16", "bf16", split_k=True),
    MatmulMode("fp32", "fp32", out_format="fp32", split_k=True),
]

ALL_MODES = [
    *KERNEL_MODES,
    MatmulMode("int8", "int8", out_format="int32"),
    MatmulMode("int8", "int8", out_format="int32", bias_format="int32"),
    MatmulMode("int8", "int8", "u64", out_format="int8", bias_format="int32"),
    MatmulMode("int8", "int8", "u64", out_format="fp16", bias_format="int32"),
    MatmulMode("int8", "int8", "u64", out_format="bf16", bias_format="int32"),
    MatmulMode("int8", "int8", "tensor", bias_format="int32"),
    MatmulMode("int8", "int8", "tensor", bias_format="fp32"),
    MatmulMode("int8", "int8", "tensor", "token", out_format="fp16"),
    MatmulMode("int8", "int8", "channel", "token", bias_format="bf16"),
    MatmulMode("int8", "int8", "channel", "token", out_format="fp16", bias_format="int32"),
    *(
        MatmulMode(
            "int8", "int8", "channel", "token", out_format="fp16", bias_format="fp16", act_type=act_type
        )
        for act_type in (1, 2, 4, 5)
    ),
    MatmulMode("e4m3", "e5m2", "block", out_format="fp16"),
    MatmulMode("e4m3", "e5m2", "u64", out_format="fp32"),
    *(
        MatmulMode("e4m3", "e5m2", scaling, x_scaling, out_format="fp32")
        for scaling in ("tensor", "channel")
        for x_scaling in (None, "tensor", "token")
    ),
    MatmulMode("hif8", "hif8", "channel", "token"),
    MatmulMode("e4m3", "e4m3", "mx"),
    MatmulMode("e1m2", "e1m2", "mx", out_format="fp32"),
    MatmulMode("bf16", "bf16", bias_format="fp32"),
    *SPLIT_K_MODES,
]
