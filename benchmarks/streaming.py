"""Experts that stay on disk, beside the same experts in memory.

    python benchmarks/streaming.py model [PATH] [--plot docs/streaming.svg]
    python benchmarks/streaming.py fetch

`model` times generation at several budgets, on granite at 4 bits unless it is given a folder, and
exits non-zero if any budget changes the text. `fetch` needs no model: it times what the fetch adds
to a layer when nothing is missing, beside a round trip through Python.
"""

import argparse
import gc
import mmap
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

import mlx_moe
from mlx_moe import ExpertWeights, _ext
from mlx_moe._bench.timing import seconds_per_call

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPT = "Write a long essay on the history of bridges, from the Romans to today.\n\n"
SHARES = (1, 0.75, 0.5, 0.25, 0.125)
READ_BYTES, READERS = 512 << 10, 8


def disk_speed(file: Path, reads: int = 2048) -> float:
    """Bytes a second, in direct reads at random places."""
    if sys.platform == "linux":
        descriptor = os.open(file, os.O_RDONLY | os.O_DIRECT)
    else:
        import fcntl

        descriptor = os.open(file, os.O_RDONLY)
        fcntl.fcntl(descriptor, fcntl.F_NOCACHE, 1)
    blocks = max(1, file.stat().st_size // READ_BYTES)

    def read(seed: int) -> int:
        buffer, draw = mmap.mmap(-1, READ_BYTES), random.Random(seed).randrange
        offsets = (draw(blocks) * READ_BYTES for _ in range(reads // READERS))
        return sum(os.preadv(descriptor, [buffer], offset) for offset in offsets)

    start = time.perf_counter()
    with ThreadPoolExecutor(READERS) as readers:
        total = sum(readers.map(read, range(READERS)))
    os.close(descriptor)
    return total / (time.perf_counter() - start)


class Run(NamedTuple):
    text: list[int]
    # For each token after the first.
    seconds: float
    bytes_read: float
    hit_rate: float


def generate(model: Any, prompt: mx.array, tokens: int) -> Run:
    from mlx_lm.generate import generate_step

    steps = generate_step(prompt, model, max_tokens=tokens + 1)
    text = [next(steps)[0]]
    before, start = mlx_moe.status(model).cache, time.perf_counter()
    text += [token for token, _ in steps]
    seconds, after = (time.perf_counter() - start) / tokens, mlx_moe.status(model).cache
    if before is None or after is None:
        return Run(text, seconds, 0, 1)
    hits, misses = after.hits - before.hits, after.misses - before.misses
    read = (after.bytes_read - before.bytes_read) / tokens
    return Run(text, seconds, read, hits / max(1, hits + misses))


def time_model(folder: Path, tokens: int, rounds: int, plot: Path | None) -> int:
    from mlx_moe._models.layers import expert_layers

    resident, tokenizer = mlx_moe.load(folder, expert_memory=None)
    prompt = mx.array(tokenizer.encode(PROMPT))
    leaves = [leaf.parameters() for layer in expert_layers(resident) for leaf in layer.leaves]
    whole = sum(array.nbytes for array in dict(tree_flatten(leaves, destination={})).values())
    disk = disk_speed(max(folder.glob("*.safetensors"), key=lambda file: file.stat().st_size))
    print(f"{whole / 1e6:.0f} MB of experts; the disk reads {disk / 1e9:.2f} GB/s")
    print("budget MB  tokens/s  of resident   hits  MB/token  time / (resident + reading)")
    points = []
    for share in SHARES:
        model = mlx_moe.load(folder, expert_memory=int(share * whole))[0]
        # The first round fills the cache, and does not count.
        pairs = [
            [generate(m, prompt, tokens) for m in (resident, model)] for _ in range(rounds + 1)
        ]
        if any(ours.text != theirs.text for theirs, ours in pairs):
            print(f"a budget of {share:.0%} changed the text")
            return 1
        base, seconds = (statistics.median(pair[i].seconds for pair in pairs[1:]) for i in (0, 1))
        last = pairs[-1][1]
        print(
            f"{share * whole / 1e6:9.0f}{1 / seconds:10.1f}{base / seconds:13.0%}"
            f"{last.hit_rate:7.0%}{last.bytes_read / 1e6:10.1f}"
            f"{seconds / (base + last.bytes_read / disk):10.2f}"
        )
        points.append((100 * share, 1 / seconds, 1 / base))
        del model
        gc.collect()
    if plot:
        draw(points, plot)
    return 0


def draw(points: list[tuple[float, float, float]], file: Path) -> None:
    from matplotlib.figure import Figure

    shares, speeds, resident = zip(*points, strict=True)
    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.plot(shares, speeds, marker="o", label="experts on disk")
    axes.axhline(statistics.median(resident), color="gray", linestyle="--", label="resident")
    axes.set(xlabel="expert_memory, % of the experts", ylabel="tokens a second", xlim=0, ylim=0)
    axes.legend(loc="lower right")
    figure.savefig(file, metadata={"Date": None} if file.suffix == ".svg" else None)


def time_fetch(folder: Path) -> int:
    """One token in a layer of Qwen3-30B's shape. Each call's ids wait for the last call."""
    experts, top_k, width, hidden = 32, 8, 2048, 768
    shapes = {"gate": (hidden, width), "up": (hidden, width), "down": (width, hidden)}
    arrays = {
        name: mx.quantize(mx.random.normal((experts, *shape), mx.bfloat16) * shape[1] ** -0.5)
        for name, shape in shapes.items()
    }
    file = str(folder / "layer.safetensors")
    mx.save_safetensors(file, {f"{n}{i}": a for n in arrays for i, a in enumerate(arrays[n])})
    store, lazy = _ext.Store(), dict[str, mx.array](mx.load(file))  # type: ignore[arg-type]
    arena = store.arena(sum(array.nbytes for array in lazy.values()) // 2)
    stand_ins = arena.add_layer([[store.locate(lazy[f"{n}{i}"]) for i in range(3)] for n in arrays])
    first, logits = mx.random.normal((1, width), mx.bfloat16), mx.arange(float(experts))[None]

    def chain(own: Any, through: Callable[[mx.array], mx.array], calls: int) -> mx.array:
        gate, up, down = (ExpertWeights(*parts) for parts in own)
        y = first
        for _ in range(calls):
            ids, weights = mlx_moe.route(mx.depends(logits, y), top_k)
            y = mlx_moe.expert_mlp(first, through(ids), weights, gate=gate, up=up, down=down)
        return y

    chains = {
        "resident": partial(chain, arrays.values(), lambda ids: ids),
        "fetch": partial(chain, stand_ins, lambda ids: ids),
        "python": partial(chain, arrays.values(), lambda ids: mx.array(np.array(ids))),
    }
    seconds = seconds_per_call(chains, 2)
    added = {name: (seconds[name] - seconds["resident"]) * 1e6 for name in ("fetch", "python")}
    print(
        f"{mlx_moe.engines()[0]}: a resident layer takes {seconds['resident'] * 1e6:.0f} us. The"
        f" fetch adds {added['fetch']:.0f}, and a round trip through Python {added['python']:.0f}"
        f" ({store.hits} hits, {store.misses} misses)"
    )
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=["model", "fetch"])
    parser.add_argument("path", nargs="?", type=Path)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    # The system's own temporary folder may lie in memory.
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        if options.what == "fetch":
            return time_fetch(Path(scratch))
        if options.path is None:
            import mlx_lm

            options.path = Path(scratch, "granite")
            mlx_lm.convert(GRANITE, str(options.path), quantize=True)
        return time_model(options.path, options.tokens, options.rounds, options.plot)


if __name__ == "__main__":
    sys.exit(main())
