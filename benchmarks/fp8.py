"""Times the FP8 casts and scaled_mm on the default device, and checks each result.

python benchmarks/fp8.py [casts] [products] [layout] [--torch] [--stock] [--small]
"""

import argparse
import os
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

import mlx_moe
from mlx_moe import reference
from mlx_moe._bench.timing import Chain, seconds_per_call
from mlx_moe.reference import to_numpy

Call = Callable[[], Any]

# Two whole blocks of rows, which NumPy checks in a moment.
CHECKED = 256


def timed(calls: Mapping[str, Call]) -> dict[str, float]:
    """Microseconds per call."""

    def chain_of(call: Call) -> Chain:
        return lambda count: [call() for _ in range(count)]

    budget = 0.08 if mx.default_device() == mx.gpu else 0.3
    seconds = seconds_per_call({name: chain_of(call) for name, call in calls.items()}, budget)
    return {name: 1e6 * value for name, value in seconds.items()}


def normal(*shape: int) -> mx.array:
    values = mx.random.normal(shape).astype(mx.bfloat16)
    mx.eval(values)
    return values


def in_stock_ops(function: Callable[..., Any], *arrays: mx.array) -> Call:
    def stock(*given: mx.array) -> Any:
        with mlx_moe.engine("stock"):
            return function(*given)

    return partial(mx.compile(stock), *arrays)


def copy_of(x: mx.array) -> Call:
    """Negation moves the same bytes as a copy, and MLX cannot skip it."""
    return lambda: -x


def arrays_of(result: Any) -> list[Any]:
    return list(result) if isinstance(result, tuple) else [result]


def check_cast(name: str, got: Any, expected: Any) -> None:
    for array, right in zip(arrays_of(got), arrays_of(expected), strict=True):
        # SwiGLU's exp rounds differently on each device.
        if "SwiGLU" in name:
            good = np.allclose(to_numpy(array[: len(right)]), right, 1e-6, right.dtype == np.uint8)
        else:
            good = np.array_equal(to_numpy(array[: len(right)]), right)
        if not good:
            raise SystemExit(f"{name} differs from the reference")


def casts(rows: int, width: int, with_stock: bool) -> None:
    x = normal(rows, width)
    codes, scales = mlx_moe.per_token_cast(x)
    # Rows move within their own run, so that the first run can be checked alone.
    table = mx.arange(rows) // CHECKED * CHECKED + mx.arange(rows) * 77 % CHECKED
    mx.eval(codes, scales, table)
    jobs: dict[str, tuple[Callable[..., Any], tuple[mx.array, ...]]] = {
        "per_token_cast": (lambda ops, x: ops.per_token_cast(x), (x,)),
        "  whole rows": (lambda ops, x: ops.per_token_cast(x, group_size=width), (x,)),
        "  SwiGLU": (lambda ops, x: ops.per_token_cast(x, swiglu=True), (x,)),
        "per_channel_cast": (lambda ops, x: ops.per_channel_cast(x), (x,)),
        "  gathered": (lambda ops, x, t: ops.per_channel_cast(x, pos_to_token=t), (x, table)),
        "  gathered, from FP8": (
            lambda ops, x, s, t: ops.per_channel_cast(x, x_scales=s, pos_to_token=t),
            (codes, scales, table),
        ),
        "per_block_cast": (lambda ops, x: ops.per_block_cast(x), (x,)),
        "cast_back": (lambda ops, x, s: ops.cast_back(x, s, block=(1, 128)), (codes, scales)),
    }
    copy = 2 * x.nbytes / timed({"copy": copy_of(x)})["copy"]
    print(f"\nCasts of {rows} x {width} bfloat16. A copy moves {copy / 1e3:.0f} GB/s.")
    print(f"{'':22}{'us':>9}{'of copy':>9}" + f"{'stock us':>10}{'ratio':>7}" * with_stock)
    for name, (job, arrays) in jobs.items():
        calls: dict[str, Call] = {"ours": partial(job, mlx_moe, *arrays)}
        result = calls["ours"]()
        check_cast(name, result, job(reference, *(array[:CHECKED] for array in arrays)))
        if with_stock:
            calls["stock"] = in_stock_ops(partial(job, mlx_moe), *arrays)
        us = timed(calls)
        moved = sum(array.nbytes for array in (*arrays, *arrays_of(result)))
        beside = f"{us['stock']:10.0f}{us['stock'] / us['ours']:7.1f}" if with_stock else ""
        print(f"{name:22}{us['ours']:9.0f}{moved / us['ours'] / copy:9.0%}{beside}")


def torch_microseconds(rows: int, columns: int, length: int) -> float:
    """With a scale for each row and column."""
    import torch

    a, b = (torch.randn(n, length, device="cuda").to(torch.float8_e4m3fn) for n in (rows, columns))
    scales = torch.rand(rows, 1, device="cuda"), torch.rand(1, columns, device="cuda")
    call = partial(torch._scaled_mm, a, b.T, *scales, out_dtype=torch.bfloat16)
    expected = (a[:4].float() @ b.T.float()) * scales[0][:4] * scales[1]
    if (call()[:4] - expected).norm() > 0.01 * expected.norm():
        raise SystemExit("torch._scaled_mm differs from the float32 product")
    times = []
    for _ in range(7):
        start = time.perf_counter()
        for _ in range(20):
            call()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / 20)
    return 1e6 * float(np.median(times))


def product_calls(
    x: mx.array, w: mx.array, block: tuple[int, int], with_stock: bool
) -> dict[str, Call]:
    a, a_scales = mlx_moe.per_token_cast(x, group_size=block[1])
    b, b_scales = mlx_moe.per_block_cast(w, block=block)
    shuffled = mlx_moe.preshuffle_scales(b_scales)
    mx.eval(a, a_scales, b, b_scales, shuffled)
    blocks: dict[str, Any] = {"a_block": (1, block[1]), "b_block": block}
    product = partial(mlx_moe.scaled_mm, **blocks)
    calls: dict[str, Call] = {
        "plain": partial(product, a, a_scales, b, b_scales),
        "preshuffled": partial(product, a, a_scales, b, shuffled),
    }
    if with_stock:
        calls["stock"] = in_stock_ops(product, a, a_scales, b, b_scales)
    corner = a[-8:], a_scales[-8:], b[:CHECKED], b_scales[: CHECKED // block[0]]
    expected = reference.scaled_mm(*corner, **blocks)
    for name, call in calls.items():
        error = to_numpy(call()[-8:, :CHECKED]) - expected
        if not np.linalg.norm(error) < 0.005 * np.linalg.norm(expected):
            raise SystemExit(
                f"scaled_mm, {name}, with blocks of {block} differs from the reference"
            )
    return calls


def products(many_rows: int, columns: int, length: int, with_stock: bool, with_torch: bool) -> None:
    w = normal(columns, length)
    blocks = {"gN = 128": (128, 128), "gN = 1": (1, 128), "row x column": (1, length)}
    for rows in (many_rows, 16):
        x = normal(rows, length)
        calls: dict[str, Call] = {"matmul": partial(mx.matmul, x, w.T)}
        for name, block in blocks.items():
            own = product_calls(x, w, block, with_stock)
            calls |= {f"{name}: {layout}": call for layout, call in own.items()}
        us = timed(calls)
        print(f"\nscaled_mm at {rows} x {columns} x {length}, in microseconds")
        layouts = ["plain", "preshuffled", *["stock"] * with_stock]
        print(f"{'':22}" + "".join(f"{layout:>13}" for layout in layouts))
        for name in blocks:
            print(f"{name:22}" + "".join(f"{us[f'{name}: {layout}']:13.0f}" for layout in layouts))
        ratios = (us[f"gN = 1: {layout}"] / us[f"gN = 128: {layout}"] for layout in layouts[:2])
        print(f"{'gN = 1 over gN = 128':22}" + "".join(f"{ratio:13.2f}" for ratio in ratios))
        print(f"{'bfloat16 mx.matmul':22}{us['matmul']:13.0f}")
        if with_torch:
            print(f"{'torch._scaled_mm':22}{torch_microseconds(rows, columns, length):13.0f}")


def layout(columns: int, length: int) -> None:
    """What preshuffled weights could gain: a tile read as one run, not a piece per line."""
    lines, step = 64, 128
    pieces = mx.random.randint(0, 256, (columns * length // step, step)).astype(mx.uint8)
    in_order = mx.arange(len(pieces))
    by_tile = in_order.reshape(-1, lines, length // step).swapaxes(1, 2).flatten()
    mx.eval(pieces, in_order, by_tile)

    def read(order: mx.array) -> Call:
        routing = mlx_moe.Routing(order, order, order, order, order)
        if not mx.array_equal(
            mlx_moe.permute(pieces, routing)[-CHECKED:], pieces[order[-CHECKED:]]
        ):
            raise SystemExit("permute differs from indexing")
        return partial(mlx_moe.permute, pieces, routing)

    us = timed({"as stored": read(by_tile), "preshuffled": read(in_order)})
    print(f"\nCopying {columns} x {length} codes in tiles of {lines} x {step}, in microseconds")
    print("".join(f"{name:22}{value:13.0f}\n" for name, value in us.items()), end="")


def main() -> None:
    parser = argparse.ArgumentParser(description="Times the FP8 casts and scaled_mm.")
    parser.add_argument("parts", nargs="*", help="casts, products or layout; all by default")
    parser.add_argument(
        "--torch", action="store_true", help="also time PyTorch's _scaled_mm (CUDA)"
    )
    parser.add_argument("--stock", action="store_true", help="also time stock ops, as on the CPU")
    parser.add_argument("--small", action="store_true", help="the CPU's sizes, for a small GPU")
    arguments = parser.parse_args()
    parts = arguments.parts or ["casts", "products", "layout"]
    if unknown := set(parts) - {"casts", "products", "layout"}:
        parser.error(f"there is no part {', '.join(unknown)}")
    # In a CUDA graph, independent calls would run at once and share their reads.
    os.environ.setdefault("MLX_USE_CUDA_GRAPHS", "0")
    on_cpu = mx.default_device() == mx.cpu
    is_small, with_stock = on_cpu or arguments.small, on_cpu or arguments.stock
    # Allocating afresh would cost more than the work.
    mx.set_cache_limit(2**32 if is_small else 2**35)

    rows, columns, length = (256, 2048, 4096) if is_small else (1920, 6144, 12288)
    print(f"Engine: {mlx_moe.engines()[0]}")
    if "casts" in parts:
        casts(2048 if is_small else 32768, 7168, with_stock)
    if "products" in parts:
        products(rows, columns, length, with_stock, arguments.torch)
    if "layout" in parts:
        layout(4 * columns, length)


if __name__ == "__main__":
    main()
