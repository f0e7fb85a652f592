"""A layer with rank-8 adapters, and its gradients, over the plain forward pass."""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import mlx.core as mx
from layer import mlx_lm_layer, scratch_megabytes, switch_glu
from mlx_lm.tuner.lora import LoRASwitchLinear
from report import Row, check, microseconds, ratio

import mlx_moe
from mlx_moe import LoRA
from mlx_moe._bench.layers import MODELS, Layer, LayerCall, Workload
from mlx_moe._bench.timing import seconds_per_call

RANK, SCALE = 8, 20.0
NAMES = ("gate", "up", "down")

Adapters = dict[str, list[mx.array]]
# (adapters, x, ids, routing weights) -> the summed output
Adapted = Callable[[Adapters, mx.array, mx.array, mx.array], mx.array]


def random_adapters(layer: Layer) -> Adapters:
    """In float32, as mlx-lm makes them. Each term is a third of its projection."""
    experts, width, hidden = layer.model.experts, layer.model.width, layer.model.hidden
    sizes = [(hidden, width), (hidden, width), (width, hidden)]
    adapters = {
        name: [
            mx.random.normal((experts, RANK, k)) * k**-0.5,
            mx.random.normal((experts, n, RANK)) * RANK**-0.5 / SCALE / 3,
        ]
        for name, (n, k) in zip(NAMES, sizes, strict=True)
    }
    mx.eval(adapters)
    return adapters


def ours(layer: Layer, adapters: Adapters, *inputs: mx.array) -> mx.array:
    own = {n: replace(getattr(layer, n), lora=LoRA(a, b, SCALE)) for n, (a, b) in adapters.items()}
    return mlx_moe.expert_mlp(*inputs, **own)


def through_module(layer: Layer, *, is_patched: bool) -> Adapted:
    module = switch_glu(layer)
    for name in NAMES:
        module[f"{name}_proj"] = LoRASwitchLinear.from_base(module[f"{name}_proj"], scale=SCALE)
    if is_patched:
        mlx_moe.patch(module, strict=True, tune=False)

    def call(adapters: Adapters, x: mx.array, ids: mx.array, weights: mx.array) -> mx.array:
        for name, (a, b) in adapters.items():
            module[f"{name}_proj"].update({"lora_a": a, "lora_b": b})
        y: mx.array = (module(x, ids) * weights[..., None]).sum(-2)
        return y

    return call


def step(call: Adapted, adapters: Adapters, x: mx.array, ids: mx.array, weights: mx.array) -> Any:
    """The result, and the gradients of x, the routing weights and the adapters."""

    def forward(x: mx.array, weights: mx.array, *flat: mx.array) -> mx.array:
        own = {name: list(flat[2 * at : 2 * at + 2]) for at, name in enumerate(adapters)}
        return call(own, x, ids, weights)

    outputs, gradients = mx.vjp(
        forward, [x, weights, *(a for p in adapters.values() for a in p)], [x]
    )
    return outputs + gradients


def x_gradient(call: Any, x: mx.array, ids: mx.array, weights: mx.array) -> Any:
    """After the result."""
    outputs, gradients = mx.vjp(lambda x: call(x, ids, weights), [x], [x])
    return outputs + gradients


def repeated(work: Workload, call: Any, count: int) -> Any:
    return [call(work.x, work.next_ids(), work.weights) for _ in range(count)]


def check_gradients() -> None:
    """Against stock's on the CPU, since its LoRA step fails on CUDA.

    That moves a layer's weights to the host, so this one is not the layer that is timed.
    """
    layer = Layer(replace(MODELS["qwen3-30b"], experts=16))
    adapters, few = random_adapters(layer), Workload(layer, 2)
    with mx.stream(mx.cpu):
        for_x = few.first(partial(x_gradient, mlx_lm_layer(layer)))[1]
        expected = few.first(partial(step, through_module(layer, is_patched=False), adapters))
    check("x's gradient", few.first(partial(x_gradient, layer.ours))[1], for_x)
    for call in (partial(ours, layer), through_module(layer, is_patched=True)):
        for got, right in zip(few.first(partial(step, call, adapters)), expected, strict=True):
            check("a LoRA step", got.reshape(1, -1), right.reshape(1, -1))


def rows(options: argparse.Namespace) -> Iterator[Row]:
    check_gradients()
    layer = Layer(MODELS["qwen3-30b"])
    adapters, adapted = random_adapters(layer), partial(ours, layer)
    stock = through_module(layer, is_patched=False)
    for tokens in (1, 16, 256, 1024, 4096):
        work = Workload(layer, tokens)
        forward: dict[str, LayerCall] = {"plain": layer.ours, "LoRA": partial(adapted, adapters)}
        chains = {name: work.chain(call) for name, call in forward.items()}
        steps = {
            "x's gradient": partial(x_gradient, layer.ours),
            "LoRA step": partial(step, adapted, adapters),
        }
        if tokens >= 256:
            chains |= {name: partial(repeated, work, call) for name, call in steps.items()}
        longest = len(work.routings) if tokens < 256 else 2
        seconds = seconds_per_call(chains, options.budget, longest)
        compares_memory = tokens == 256 and options.stock_seconds > 0 and not mx.cuda.is_available()
        yield {
            "tokens": tokens,
            "plain": microseconds(seconds["plain"]),
            **{name: ratio(seconds.get(name), seconds["plain"]) for name in ("LoRA", *steps)},
            **{
                name: scratch_megabytes(work, partial(step, call, adapters))
                if compares_memory
                else None
                for name, call in (("step's MB", adapted), ("stock's MB", stock))
            },
        }
