"""torch_npu's operators on CPU tensors: `import aicore_kernels.torch_api as torch_npu`."""

from aicore_kernels.torch_api.activation import npu_dequant_swiglu_quant, npu_swiglu
from aicore_kernels.torch_api.combine import npu_moe_finalize_routing, npu_moe_token_unpermute
from aicore_kernels.torch_api.gating import npu_moe_gating_top_k, npu_moe_gating_top_k_softmax
from aicore_kernels.torch_api.matmul import DeviceDiffersWarning, npu_grouped_matmul
from aicore_kernels.torch_api.matmul_swiglu import (
    npu_grouped_matmul_swiglu_quant,
    npu_grouped_matmul_swiglu_quant_v2,
)
from aicore_kernels.torch_api.permute import npu_moe_init_routing_v2, npu_moe_token_permute
from aicore_kernels.torch_api.quantize import (
    npu_dynamic_block_quant,
    npu_dynamic_mx_quant,
    npu_dynamic_quant,
    npu_trans_quant_param,
    quantize_input,
    quantize_weight,
)
from aicore_kernels.torch_api.registration import install_as_torch_npu
from aicore_kernels.torch_api.scatter import check_scatter_list, npu_scatter_list, npu_scatter_list_
from aicore_kernels.torch_api.tensors import (
    float4_e1m2fn_x2,
    float4_e2m1fn_x2,
    float8_e4m3fn,
    float8_e5m2,
    float8_e8m0fnu,
    hifloat8,
    int4,
)
from aicore_kernels.torch_api.weight_formats import (
    Format,
    get_npu_format,
    npu_convert_weight_to_int4pack,
    npu_format_cast,
)
from aicore_kernels.torch_api.weights import PackedWeight, pack_weight

__all__ = [
    "DeviceDiffersWarning",
    "Format",
    "PackedWeight",
    "check_scatter_list",
    "float4_e1m2fn_x2",
    "float4_e2m1fn_x2",
    "float8_e4m3fn",
    "float8_e5m2",
    "float8_e8m0fnu",
    "get_npu_format",
    "hifloat8",
    "install_as_torch_npu",
    "int4",
    "npu_convert_weight_to_int4pack",
    "npu_dequant_swiglu_quant",
    "npu_dynamic_block_quant",
    "npu_dynamic_mx_quant",
    "npu_dynamic_quant",
    "npu_format_cast",
    "npu_grouped_matmul",
    "npu_grouped_matmul_swiglu_quant",
    "npu_grouped_matmul_swiglu_quant_v2",
    "npu_moe_finalize_routing",
    "npu_moe_gating_top_k",
    "npu_moe_gating_top_k_softmax",
    "npu_moe_init_routing_v2",
    "npu_moe_token_permute",
    "npu_moe_token_unpermute",
    "npu_scatter_list",
    "npu_scatter_list_",
    "npu_swiglu",
    "npu_trans_quant_param",
    "pack_weight",
    "quantize_input",
    "quantize_weight",
]
