"""The flags that start a server with a deployment's parallelism and batch."""

from moe_runner.deployment.deployment import Deployment

_MODELSLIM_MODES = ("w8a8", "w4a8", "mxfp8", "mxfp4", "w4a8-mx")
"""Those for which the servers load a checkpoint that ModelSlim quantized."""


def format_launch_flags(
    deployment: Deployment, device_count: int, request_count: int, redundant_count: int, uses_eplb: bool
) -> str:
    """For the vendor's stack, the keys of a cann-recipes-infer YAML file."""
    serving = deployment.serving
    attention_tp, draft_tokens = serving.attention_tp, serving.draft_tokens
    group_count = device_count // attention_tp
    is_modelslim = deployment.mode.name in _MODELSLIM_MODES
    if serving.server.name == "vendor":
        return (
            f"world_size: {device_count}, attn_tp_size: {attention_tp}, moe_tp_size: 1, "
            f"batch_size: {request_count}, next_n: {draft_tokens}"
        )
    if serving.server.name == "sglang":
        flags = [f"--device npu --attention-backend ascend --tp-size {device_count}"]
        if group_count > 1:
            flags.append(f"--dp-size {group_count} --enable-dp-attention --enable-dp-lm-head")
        if device_count > 1:
            flags.append("--moe-a2a-backend deepep --deepep-mode auto")
        flags.append(f"--max-running-requests {request_count}")
        if is_modelslim:
            flags.append("--quantization modelslim")
        if draft_tokens:
            flags.append(
                f"--speculative-algorithm NEXTN --speculative-num-steps {draft_tokens} "
                f"--speculative-eagle-topk 1 --speculative-num-draft-tokens {draft_tokens + 1}"
            )
        if uses_eplb:
            flags.append(f"--enable-eplb --ep-num-redundant-experts {redundant_count}")
        return " ".join(flags)
    flags = [
        f"--data-parallel-size {group_count} --tensor-parallel-size {attention_tp} --enable-expert-parallel",
        f"--max-num-seqs {request_count // group_count}",
    ]
    if is_modelslim:
        flags.append("--quantization ascend")
    if draft_tokens:
        flags.append(f"""--speculative-config '{{"method":"mtp","num_speculative_tokens":{draft_tokens}}}'""")
    if uses_eplb:
        flags.append(f"""--enable-eplb --eplb-config '{{"num_redundant_experts":{redundant_count}}}'""")
    return " ".join(flags)
