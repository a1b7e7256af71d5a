"""Fit the link presets to published timings of dispatch, combine and collectives.

Run `python -m benchmarks.links_fit [DIRECTORY]`; the default is `measured` under MOE_RUNNER_DATA.
"""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.optimize import least_squares

from aicore_kernels.modes import QUANT_MODES
from benchmarks.harness import get_measured_directory
from moe_runner.chips.chip import load_chip
from moe_runner.deployment.deployment import Deployment
from moe_runner.deployment.serving import make_serving
from moe_runner.timing.exchange import estimate_exchange_times
from moe_runner.timing.links import estimate_all_gather_time
from moe_workloads.models import MODELS

FITTED_FIELDS = {
    "a3": ("node_gbps", "cross_gbps", "dispatch_latency_us", "combine_latency_us", "kernel_speedup"),
    "950pr": ("node_gbps", "dispatch_latency_us", "combine_latency_us"),
    "950dt": ("node_gbps", "cross_gbps"),
}
"""The fields that each chip's measurements determine; the others keep their preset values."""

_MODE_OF_DTYPE = {"int8": "w8a8", "fp8": "fp8-block", "mxfp8": "mxfp8", "bf16": "bf16", "16bit": "bf16"}


def read_timings(directory):
    """The rows without waiting for other ranks. A bandwidth is assumed to count every assignment."""
    table = pd.read_csv(directory / "alltoall.csv")
    # Of the rows measured while serving, only the minima are without waiting. Their host is an A3.
    minima = table.assign(duration_us=table.notes.str.extract(r"min_us=([\d.]+)")[0].astype(float), chip="a3")
    minima = minima.dropna(subset="duration_us")
    minima["dtype"] = np.where(minima.op == "dispatch", "int8", "bf16")
    others = pd.read_csv(directory / "collectives.csv").rename(columns={"device_count": "ep"})
    others = others[others.op.isin(["dispatch", "combine"]) & ~others.notes.str.contains("mean")]
    table = pd.concat([table[table.notes.str.contains("use=yes")], minima, others], ignore_index=True)
    table["chip"] = table.chip.str.lower().replace("950", "950pr")
    table["mode"] = [QUANT_MODES[_MODE_OF_DTYPE[dtype]] for dtype in table.dtype]
    table["topk"] += table.notes.str.contains("ninth_destination")
    table = table.astype(dict.fromkeys(["ep", "hidden", "topk", "tokens_per_rank"], int))
    table["row_bytes"] = [
        mode.compute_row_bytes(hidden) for mode, hidden in zip(table["mode"], table.hidden, strict=True)
    ]
    table["row_count"] = table.tokens_per_rank * table.topk
    table["measured_us"] = table.duration_us.fillna(
        table.row_count * table.row_bytes / table.bandwidth_gbps / 1e3
    )
    return table


def compute_time_ratios(chip, timings):
    """Modelled / measured time of each row, under uniform routing."""
    modelled_us = []
    for timing in timings.itertuples():
        is_combine = timing.op == "combine"
        hidden = timing.row_bytes // 2 if is_combine else timing.hidden  # combine is modelled in 16 bits
        model = replace(MODELS["deepseek-v3"], hidden=hidden, top_k=timing.topk)
        deployment = Deployment(model, chip, timing.mode, serving=make_serving(server="sglang"))
        modelled_us.append(
            estimate_exchange_times(deployment, np.full(timing.ep, timing.row_count))[is_combine]
        )
    return np.array(modelled_us) / timings.measured_us.to_numpy(np.float64)


def fit_links(chip, field_names, timings):
    """Least squares on log time. Every rate and latency starts from the same value, not from the preset's."""

    def build_chip(log_values):
        values = dict(zip(field_names, np.exp(log_values).tolist(), strict=True))
        return replace(chip, links=replace(chip.links, **values))

    initial_values = [1.0 if name.endswith("speedup") else 50.0 for name in field_names]
    solution = least_squares(
        lambda log_values: np.log(compute_time_ratios(build_chip(log_values), timings)),
        np.log(initial_values),
        ftol=1e-5,
    )
    return build_chip(solution.x)


def build_fit_report(directory):
    """For each preset: the fitted fields, the preset's error, and the leave-one-out error."""
    all_timings = read_timings(directory)
    report_rows = []
    for name, field_names in FITTED_FIELDS.items():
        chip, timings = load_chip(name), all_timings[all_timings.chip == name]
        fitted_links = fit_links(chip, field_names, timings).links
        held_out_ratios = [
            compute_time_ratios(fit_links(chip, field_names, timings.drop(index)), timings.loc[[index]])
            for index in timings.index
        ]
        errors_percent = 100 * abs(compute_time_ratios(chip, timings) - 1)
        held_out_errors_percent = 100 * abs(np.concatenate(held_out_ratios) - 1)
        report_rows.append(
            {
                "chip": name,
                "rows": len(timings),
                **{field_name: getattr(fitted_links, field_name) for field_name in field_names},
                "median_%": np.median(errors_percent),
                "max_%": errors_percent.max(),
                "held_out_median_%": np.median(held_out_errors_percent),
                "held_out_max_%": held_out_errors_percent.max(),
            }
        )
    return pd.DataFrame(report_rows)


def build_collective_report(directory):
    """The A3 preset's error in percent on all-gather, and on all-reduce as two of those, by size."""
    table = pd.read_csv(directory / "collectives.csv")
    table = table[table.op.isin(["all_gather", "all_reduce"])]
    links = load_chip("a3").links
    modelled_us = [
        estimate_all_gather_time(links, row.device_count, row.message_size)
        if row.op == "all_gather"
        else 2 * estimate_all_gather_time(links, row.device_count, row.message_size / row.device_count)
        for row in table.itertuples()
    ]
    errors_percent = 100 * abs(np.array(modelled_us) / table.duration_us - 1)
    return errors_percent.groupby(
        pd.cut(table.message_size, [0, 2**18, 2**23, 2**30]), observed=True
    ).describe(percentiles=[0.5, 0.9])[["count", "50%", "90%"]]


def main():
    directory = get_measured_directory()
    print(build_fit_report(directory).round(2).to_string(index=False, na_rep="-"), end="\n\n")
    print(build_collective_report(directory).round().to_string())


if __name__ == "__main__":
    main()
