"""Print a Markdown table for each benchmark named in the arguments; by default for all."""

import subprocess
import sys
from importlib import import_module

from moe_common.errors import check_choice

BENCHMARK_MODULES = {
    "execution": "bench_execution",
    "layer": "bench_layer",
    "loading": "bench_loading",
    "matmul": "bench_matmul",
    "matmul-w4a8": "bench_w4a8",
    "placement": "bench_placement",
    "plan": "bench_plan",
    "pricing": "bench_estimation",
    "ray": "bench_ray",
    "ray-tasks": "bench_ray_tasks",
    "scaling": "bench_scaling",
    "scatter": "bench_scatter",
}
"""Each module has a `run_benchmarks()` that yields `harness.BenchmarkResult`s."""

COLUMNS = ("Work", "Case", "Through", "Time", "Baseline", "Ratio", "Target", "Detail")


def print_row(cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def print_benchmark(name):
    print(f"\n## {name}\n")
    print_row(COLUMNS)
    print_row(["---"] * len(COLUMNS))
    for result in import_module(f"benchmarks.{BENCHMARK_MODULES[name]}").run_benchmarks():
        baseline = ratio = ""
        if result.baseline_seconds:
            baseline = f"{result.baseline}, {result.baseline_seconds:.3g} s"
            ratio = f"{result.baseline_seconds / result.seconds:.2f}x"
        time = f"{result.seconds:.3g} s"
        print_row(
            [result.work, result.case, result.interface, time, baseline, ratio, result.target, result.detail]
        )


def main(names):
    for name in names:
        check_choice("benchmark", name, BENCHMARK_MODULES)
    if len(names) == 1:
        print_benchmark(names[0])
        return
    for name in names or BENCHMARK_MODULES:  # a process for each, as they change the allocator and start Ray
        subprocess.run([sys.executable, "-m", "benchmarks", name], check=True)


if __name__ == "__main__":
    main(sys.argv[1:])
