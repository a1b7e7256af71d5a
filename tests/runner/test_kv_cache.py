import numpy as np
import pytest

from moe_runner.deployment.deployment import make_deployment
from moe_runner.kv_cache import (
    append_launches,
    compute_page_lengths,
    compute_request_lengths,
    compute_scatter_core_bytes,
)


@pytest.mark.parametrize(
    ("token_count", "request_count", "device_id", "expected"),
    [(17, 5, 0, [4, 3, 3]), (17, 5, 1, [4, 3]), (1, 4, 0, [1, 0]), (9, 1, 1, []), (0, 0, 0, [])],
)
def test_tokens_and_requests_are_split_evenly(token_count, request_count, device_id, expected):
    device_count = 2
    assert compute_request_lengths(token_count, request_count, device_count, device_id).tolist() == expected


def test_requests_fill_minimum_number_of_pages():
    assert compute_page_lengths(np.array([1, 0, 128, 129, 300])).tolist() == [1, 128, 128, 1, 128, 128, 44]


@pytest.mark.parametrize(
    ("kv_layout", "lengths", "tiling_key", "unit_count"),
    [
        ("BNSD", [1, 1, 1], 200, 3 * 8),
        ("BSND", [1, 1, 1], 200, 3),
        ("PA_NZ", [1, 1, 1], 200, 3 * 8 * 4),
        ("BSND", [1000], 220, 1000),
        ("PA_BnBsND", [1000], 200, 8),
        ("PA_BnNBsD", [1000], 200, 8 * 8),
    ],
)
def test_layout_determines_tiling(kv_layout, lengths, tiling_key, unit_count):
    deployment = make_deployment("granite-3.1-1b", "910b2")
    key_launch, value_launch = append_launches(
        deployment.model, deployment.chip, kv_layout, np.array(lengths)
    )
    assert key_launch.tiling.key == tiling_key
    assert key_launch.tiling.unit_count == unit_count
    assert value_launch.tiling == key_launch.tiling


def test_list_too_long_for_on_chip_buffer_is_split_into_launches():
    deployment = make_deployment("deepseek-v3", "910b2")
    lengths = np.ones(60_000, np.int64)
    core_bytes = compute_scatter_core_bytes(deployment.model, deployment.chip, "BNSD", lengths)
    assert len(core_bytes) > 1
    assert core_bytes.sum() == 60_000 * 576 * 2
