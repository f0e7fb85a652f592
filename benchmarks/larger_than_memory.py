"""A 33 GB model on the CPU, beside llama.cpp on a model of the same shape and size.

    python benchmarks/larger_than_memory.py FOLDER [--budgets auto 4G] [--llama-cpp]

The model has Qwen3-30B's layers with 256 experts, at 4.5 bits. Its weights are random, and so is
each token, so routing is uniform: the worst case for a cache. Each program's model is written to
FOLDER, timed and deleted. The peer needs the packages `gguf` and `llama-cpp-python`.
"""

import argparse
import json
import multiprocessing
import os
import random
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import load_model
from model import random_qwen3
from streaming import disk_speed

import mlx_moe

LAYERS, EXPERTS, VOCABULARY = 48, 256, 32000
# Enough to fill any cache that this model does not fit in.
WARM_UP, TOKENS, PROMPT = 40, 60, 512


def write_safetensors(folder: Path) -> None:
    """Every layer has the same weights but for its router."""
    model = random_qwen3(1, EXPERTS, VOCABULARY)
    (layer,) = model.layers
    # With small updates to the residual, each token keeps its own routing.
    for leaf in (layer.self_attn.o_proj, layer.mlp.switch_mlp.down_proj):
        leaf.scales, leaf.biases = leaf.scales / 1024, leaf.biases / 1024
    arrays = dict(tree_flatten(model.parameters(), destination={}))
    others = {name: array for name, array in arrays.items() if ".layers." not in name}
    for index in range(LAYERS):
        router = layer.mlp.gate
        router.weight = mx.random.permutation(router.weight, axis=1)
        own = dict(tree_flatten(layer.parameters(), f".model.layers.{index}", destination={}))
        mx.save_safetensors(str(folder / f"model-{index:05}"), own | (others if index == 0 else {}))
    config = asdict(model.args) | {"num_hidden_layers": LAYERS}
    config["quantization"] = {"group_size": 64, "bits": 4}
    (folder / "config.json").write_text(json.dumps(config))


def write_gguf(folder: Path) -> None:
    import gguf

    writer, rng = gguf.GGUFWriter(folder / "model.gguf", "qwen3moe"), np.random.default_rng(0)
    width, hidden, head = 2048, 768, 128
    settings = dict(
        block_count=LAYERS,
        context_length=4096,
        embedding_length=width,
        feed_forward_length=6144,
        expert_feed_forward_length=hidden,
        expert_count=EXPERTS,
        expert_used_count=8,
        head_count=32,
        head_count_kv=4,
        key_length=head,
        value_length=head,
        layer_norm_rms_eps=1e-6,
        tokenizer_model="none",
        vocab_size=VOCABULARY,
    )
    for name, value in settings.items():
        getattr(writer, f"add_{name}")(value)

    def quantized(*shape: int) -> Any:
        """A Q4_K block is 144 bytes for 256 weights, and starts with its two float16 factors."""
        blocks = rng.integers(0, 256, (*shape[:-1], shape[-1] // 256, 144), np.uint8)
        blocks[..., :4] = np.array([1e-6, 7.5e-6], np.float16).view(np.uint8)
        return blocks.reshape(*shape[:-1], -1)

    def add(name: str, values: Any) -> None:
        kind = gguf.GGMLQuantizationType.Q4_K if values.dtype == np.uint8 else None
        writer.add_tensor(f"{name}.weight", values, raw_dtype=kind)

    layer = {
        **{name: np.ones(width, np.float32) for name in ("attn_norm", "ffn_norm")},
        **{name: np.ones(head, np.float32) for name in ("attn_q_norm", "attn_k_norm")},
        **{name: quantized(4 * head, width) for name in ("attn_k", "attn_v")},
        **{name: quantized(EXPERTS, hidden, width) for name in ("ffn_gate_exps", "ffn_up_exps")},
        "attn_q": quantized(32 * head, width),
        "attn_output": quantized(width, 32 * head),
        "ffn_down_exps": quantized(EXPERTS, width, hidden),
    }
    add("token_embd", rng.standard_normal((VOCABULARY, width)).astype(np.float16))
    add("output_norm", layer["ffn_norm"])
    add("output", quantized(VOCABULARY, width))
    for index in range(LAYERS):
        router = rng.standard_normal((EXPERTS, width), np.float32) / 45
        for name, values in (layer | {"ffn_gate_inp": router}).items():
            add(f"blk.{index}.{name}", values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def blocks_read() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock


def peak_gigabytes() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def measure(name: str, load: Callable[[], Callable[[list[int]], None]]) -> None:
    """`load` gives a function that takes some more tokens through the model."""

    def cost(work: Callable[[], Any]) -> tuple[Any, float, float]:
        start, blocks = time.perf_counter(), blocks_read()
        return work(), time.perf_counter() - start, (blocks_read() - blocks) * 512 / 1e9

    def tokens(count: int) -> list[int]:
        return [draw.randrange(VOCABULARY) for _ in range(count)]

    draw, before = random.Random(0), peak_gigabytes()
    feed, loading, at_start = cost(load)
    cost(lambda: [feed([token]) for token in tokens(WARM_UP)])
    _, seconds, read = cost(lambda: [feed([token]) for token in tokens(TOKENS)])
    grown = peak_gigabytes() - before
    _, prompt, for_prompt = cost(lambda: feed(tokens(PROMPT)))
    print(
        f"{name}: loads in {loading:.1f} s ({at_start:.1f} GB read);"
        f" {TOKENS / seconds:.2f} tokens/s ({1000 * read / TOKENS:.0f} MB each) in {grown:.2f} GB;"
        f" a prompt of {PROMPT} in"
        f" {prompt:.1f} s ({for_prompt:.1f} GB read) and {peak_gigabytes() - before:.2f} GB",
        flush=True,
    )


def time_ours(folder: Path, budget: str) -> None:
    def load() -> Callable[[list[int]], None]:
        mlx_moe.install(expert_memory=budget)
        model = load_model(folder)[0]
        cache = make_prompt_cache(model)

        def feed(tokens: list[int]) -> None:
            # As in llama.cpp, only the last position gets logits.
            hidden = model.model(mx.array([tokens]), cache=cache)
            if not mx.isfinite(model.lm_head(hidden[:, -1])).all():
                raise SystemExit("the logits are not finite")

        return feed

    mx.set_default_device(mx.Device(mx.cpu))
    measure(f"expert_memory={budget}", load)


def time_llama_cpp(folder: Path) -> None:
    import llama_cpp as api

    def load() -> Callable[[list[int]], None]:
        api.llama_backend_init()
        options, settings = api.llama_model_default_params(), api.llama_context_default_params()
        # Repacking would copy the whole model into memory.
        options.use_extra_bufts = False
        settings.n_ctx = 1024
        settings.n_threads = settings.n_threads_batch = multiprocessing.cpu_count()
        model = api.llama_model_load_from_file(bytes(folder / "model.gguf"), options)
        context = api.llama_init_from_model(model, settings)

        def feed(tokens: list[int]) -> None:
            ids = (api.llama_token * len(tokens))(*tokens)
            if api.llama_decode(context, api.llama_batch_get_one(ids, len(tokens))):
                raise SystemExit("llama.cpp could not decode")
            api.llama_synchronize(context)

        return feed

    measure("llama.cpp", load)


def in_a_new_process(function: Callable[..., None], *arguments: Any) -> None:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--budgets", nargs="*", default=["auto"])
    parser.add_argument("--llama-cpp", action="store_true")
    options = parser.parse_args()
    if options.budgets:
        with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
            in_a_new_process(write_safetensors, Path(scratch))
            os.sync()
            speed = disk_speed(Path(scratch, "model-00001.safetensors"))
            print(f"The disk reads {speed / 1e9:.2f} GB/s", flush=True)
            for budget in options.budgets:
                in_a_new_process(time_ours, Path(scratch), budget)
    if options.llama_cpp:
        with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
            in_a_new_process(write_gguf, Path(scratch))
            os.sync()
            in_a_new_process(time_llama_cpp, Path(scratch))


if __name__ == "__main__":
    main()
