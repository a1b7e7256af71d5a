from dataclasses import replace

import pytest

from benchmarks.links_fit import FITTED_FIELDS, build_fit_report
from moe_common.errors import InputError
from moe_runner.chips.chip import load_chip
from moe_runner.chips.links import LINK_PRESETS


def test_presets_match_the_fit_to_published_timings(data_directory):
    report = build_fit_report(data_directory / "measured").set_index("chip")
    assert report["rows"].sum() == 46
    assert (report["median_%"] < 15).all()
    assert (report["held_out_median_%"] < 15).all()
    for name, field_names in FITTED_FIELDS.items():
        for field_name in field_names:
            expected = report.loc[name, field_name]
            assert getattr(load_chip(name).links, field_name) == pytest.approx(expected, abs=0.06)


@pytest.mark.parametrize(
    ("field_name", "value"), [("node_gbps", 0), ("devices_per_node", 1.5), ("cross_latency_us", "1")]
)
def test_links_reject_invalid_value(field_name, value):
    with pytest.raises(InputError, match=field_name):
        replace(LINK_PRESETS["a3"], **{field_name: value})
