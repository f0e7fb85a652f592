"""The whole expert layer, beside mlx-lm's, Humming's and PyTorch's."""

import argparse
import os
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import mlx.core as mx
from mlx_lm.models import switch_layers
from report import Row, check, microseconds, ratio

from mlx_moe._bench.layers import MODELS, Layer, LayerCall, Model, Workload
from mlx_moe._bench.machine import Limits
from mlx_moe._bench.timing import seconds_per_call


def switch_glu(layer: Layer, library: ModuleType = switch_layers) -> Any:
    module = library.SwitchGLU(128, 128, 1)
    for side in ("gate", "up", "down"):
        given = getattr(layer, side)
        own = library.QuantizedSwitchLinear(
            128, 1, 1, False, given.group_size, given.bits, given.mode
        )
        own.weight, own.scales, own.biases = given.weight, given.scales, given.biases
        module[f"{side}_proj"] = own
    return module


def mlx_lm_layer(layer: Layer) -> LayerCall:
    module = switch_glu(layer)
    return lambda x, ids, weights: (module(x, ids) * weights[..., None]).sum(-2)


def scratch_megabytes(work: Workload, call: LayerCall) -> float:
    """The most memory that one call holds, its output included."""
    mx.synchronize()
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    mx.eval(work.first(call))
    return round((mx.get_peak_memory() - before) / 1e6, 1)


def fits(model: Model, tokens: int) -> bool:
    info = mx.device_info(mx.default_device())
    host = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    memory = info.get("max_recommended_working_set_size", info.get("total_memory", host))
    weights = 3 * model.experts * model.width * model.hidden * (model.bits + 1) / 8
    return bool(
        weights + 12 * tokens * model.top_k * (model.width + model.hidden) < 0.7 * int(memory)
    )


def rows(options: argparse.Namespace, limits: Limits) -> Iterator[Row]:
    for name in options.models:
        counts = sorted(tokens for tokens in options.tokens if fits(MODELS[name], tokens))
        if len(counts) < len(options.tokens):
            print(f"({name} is left out at sizes that this machine's memory cannot hold)")
        if counts:
            yield from _model_rows(name, counts, options, limits)
            mx.clear_cache()


def _peers(model: Model, options: argparse.Namespace) -> dict[str, Any]:
    peers: dict[str, Any] = {}
    if options.humming:
        from humming_peer import HummingMatmuls

        peers["humming"] = HummingMatmuls(model)
    if options.torch:
        from torch_peer import GroupedMatmuls

        peers["torch"] = GroupedMatmuls(model)
    return peers


def _model_rows(
    name: str, counts: list[int], options: argparse.Namespace, limits: Limits
) -> Iterator[Row]:
    layer = Layer(MODELS[name])
    stock = mlx_lm_layer(layer)
    peers = _peers(layer.model, options)
    for routing in options.routings:
        stock_per_token = 0.0
        for tokens in counts:
            work = Workload(layer, tokens, skewed=routing == "skewed")
            ends = mx.array(sorted({0, tokens // 2, tokens - 1}))
            few = stock(work.x[ends], work.routings[0][ends], work.weights[ends])
            check((name, routing, tokens), work.first(layer.ours)[ends], few)

            calls: dict[str, LayerCall] = {"ours": layer.ours}
            if stock_per_token * tokens < options.stock_seconds:
                calls["stock"] = stock
            chains = {key: work.chain(call) for key, call in calls.items()}
            longest = len(work.routings)
            seconds = seconds_per_call(chains, options.budget, longest)
            stock_per_token = seconds.get("stock", stock_per_token * tokens) / tokens
            seconds |= {key: peer.seconds(work.routings) for key, peer in peers.items()}
            floor = limits.floor(work.weight_bytes, work.operations)
            measures_memory = tokens >= 4096 or tokens == counts[-1]
            memory = {
                k: scratch_megabytes(work, call) for k, call in calls.items() if measures_memory
            }
            yield {
                "model": name,
                "routing": routing,
                "tokens": tokens,
                **{key: microseconds(seconds.get(key)) for key in ("ours", "stock", *peers)},
                **{
                    f"vs {key}": ratio(seconds.get(key), seconds["ours"])
                    for key in ("stock", *peers)
                },
                "of limit": ratio(floor, seconds["ours"]),
                "our MB": memory.get("ours"),
                "stock's MB": memory.get("stock"),
            }
