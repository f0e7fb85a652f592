"""Times mlx_moe beside its peers on this machine, and checks every output that it times."""

import argparse
import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import formats
import interfaces
import layer
import layouts
import mlx.core as mx
import routing
import steps
import training
import unquantized
from report import Row, draw_chart, print_row

from mlx_moe._bench.layers import MODELS
from mlx_moe._bench.machine import describe, measure_limits

SUITES = (
    "layer",
    "steps",
    "formats",
    "layouts",
    "unquantized",
    "training",
    "interfaces",
    "first-call",
    "routing",
    "fp8",
)
HERE = Path(__file__).parent


def parse() -> argparse.Namespace:
    on_gpu = mx.default_device() == mx.gpu
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"out of {SUITES}; all if none")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument(
        "--tokens",
        nargs="+",
        type=int,
        default=[1, 3, 4, 16, 64, 127, 512, 4096, 32768][: 9 if on_gpu else 7],
    )
    parser.add_argument(
        "--routings", nargs="+", choices=("uniform", "skewed"), default=["skewed", "uniform"]
    )
    parser.add_argument(
        "--stock-seconds",
        type=float,
        default=1.0,
        help="stop timing stock MLX once a call would take this long; 0 leaves its layers out",
    )
    parser.add_argument("--budget", type=float, default=0.2, help="seconds for each measurement")
    parser.add_argument("--humming", action="store_true", help="add Humming's matmuls")
    parser.add_argument("--torch", action="store_true", help="add PyTorch's grouped matmuls")
    parser.add_argument("--ggml", metavar="LIBRARY", help="add ggml, given its libggml-cpu")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"))
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"there is no suite {', '.join(unknown)}")
    return options


def main() -> int:
    options = parse()
    limits = measure_limits(mx.default_device().type)
    machine = describe()
    speed = limits.operations_per_second
    print(
        f"{machine['chip']}: copies {limits.bytes_per_second / 1e9:.0f} GB/s"
        + (f", multiplies {speed / 1e12:.0f} TFLOP/s" if speed else "")
        + ". Times in microseconds."
    )
    suites: dict[str, Iterator[Row]] = {
        "layer": layer.rows(options, limits),
        "steps": steps.rows(options, limits),
        "formats": formats.rows(options),
        "layouts": layouts.rows(options),
        "interfaces": interfaces.rows(options),
        "first-call": interfaces.first_call_rows(options),
        "unquantized": unquantized.rows(options),
        "training": training.rows(options),
        "routing": routing.rows(options, limits),
    }
    options.out.mkdir(parents=True, exist_ok=True)
    results: dict[str, list[Row]] = {}
    wanted = options.suites or SUITES
    for name in (name for name in wanted if name in suites):
        rows = results[name] = []
        for row in suites[name]:
            print_row(row, rows[-1] if rows else None)
            rows.append(row)
            report = {"machine": machine, "limits": vars(limits), "results": results}
            (options.out / "results.json").write_text(json.dumps(report, indent=1))
    if "layer" in results:
        draw_chart(results["layer"], machine["chip"], options.out / "speedup.svg")

    # These print their own tables.
    scripts = [["fp8.py", *["--torch"] * options.torch]] if "fp8" in wanted else []
    scripts += [["ggml/against_ggml.py", options.ggml]] if options.ggml else []
    return max((subprocess.call([sys.executable, HERE / s[0], *s[1:]]) for s in scripts), default=0)


if __name__ == "__main__":
    sys.exit(main())
