"""Checks, tables and the chart."""

from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_moe import ExpertWeights
from mlx_moe._bench.layers import LayerCall, Workload, relative_error
from mlx_moe._stock.weight_gradients import integer_codes

Row = dict[str, Any]

# Two bfloat16 results differ by about 1%, or 3% if MLX summed one of them in bfloat16 on a CPU.
MOST_DIFFERENCE = 0.06


def check(what: object, got: mx.array, expected: mx.array) -> None:
    difference = relative_error(got, expected)
    if not difference < MOST_DIFFERENCE:
        raise SystemExit(f"{what}: the results differ by {difference:.1%}")


def check_last_token(work: Workload, call: LayerCall) -> None:
    """Against dequantized weights, since MLX's own products take long to compile on CUDA."""
    layer, ids = work.layer, work.routings[0][-1]

    def project(rows: mx.array, w: ExpertWeights) -> mx.array:
        if w.scales is None:
            matrices = w.weight[ids]
        elif w.block:
            scales = mx.repeat(mx.repeat(w.scales[ids], w.block[0], 1), w.block[1], 2)
            matrices = mx.from_fp8(w.weight[ids], mx.float32) * scales
        elif w.biases is None:
            matrices = mx.dequantize(w.weight[ids], w.scales[ids], mode=w.mode)
        else:
            codes = integer_codes(w.weight[ids], layer.model.bits).reshape(*w.scales[ids].shape, -1)
            scales = w.scales[ids][..., None].astype(mx.float32)
            matrices = (codes * scales + w.biases[ids][..., None]).flatten(-2)
        return (matrices.astype(mx.float32) * rows[..., None, :]).sum(-1)

    gate = project(work.x[-1], layer.gate)
    rows = project(gate * mx.sigmoid(gate) * project(work.x[-1], layer.up), layer.down)
    check(layer.model, work.first(call)[-1], (rows * work.weights[-1][:, None]).sum(0))


def microseconds(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds * 1e6, 1)


def ratio(top: float | None, bottom: float | None) -> float | None:
    return None if top is None or not bottom else round(top / bottom, 2)


def print_row(row: Row, previous: Row | None) -> None:
    """A row of a Markdown table, under a new heading if its columns are new."""
    if previous is None or row.keys() != previous.keys():
        print(f"\n| {' | '.join(row)} |\n{'|---' * len(row)}|")
    cells = ("" if value is None else str(value) for value in row.values())
    print(f"| {' | '.join(cells)} |", flush=True)


def draw_chart(rows: list[Row], chip: str, path: Path) -> None:
    from matplotlib.figure import Figure

    peers = {
        "vs stock": "stock MLX",
        "vs humming": "Humming's matmuls alone",
        "vs torch": "PyTorch's unquantized grouped matmuls",
    }
    peers = {key: name for key, name in peers.items() if any(row.get(key) for row in rows)}
    if not peers:
        return
    figure = Figure(figsize=(5.5 * len(peers), 3.8), layout="constrained")
    for axes, (key, peer) in zip(
        figure.subplots(1, len(peers), squeeze=False)[0], peers.items(), strict=True
    ):
        for model in dict.fromkeys(row["model"] for row in rows):
            own = [
                r
                for r in rows
                if (r["model"], r["routing"]) == (model, rows[0]["routing"]) and r[key]
            ]
            axes.plot([r["tokens"] for r in own], [r[key] for r in own], marker=".", label=model)
        axes.axhline(1, color="grey", linewidth=0.8)
        axes.set(xscale="log", xlabel="tokens", ylabel="speed-up", title=f"Against {peer}")
        axes.set_yscale("log" if key == "vs stock" else "linear")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_major_formatter("{x:g}x")
    figure.axes[0].legend(fontsize="small")
    figure.suptitle(f"One expert layer on {chip}")
    figure.savefig(path, metadata={"Date": None})
