"""One layer on disk gives the bits that it gives in memory."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import mlx.core as mx
import numpy as np
import pytest
from support import problems, targets

import mlx_moe
from mlx_moe import _engines, _ext
from mlx_moe._ops.gather_qmm import matmul
from streaming.layers import Layer, assert_same_bits


@pytest.mark.long_if_simulated
@pytest.mark.parametrize("places", [6, 9, 12, 40])
def test_any_budget_gives_the_same_bits(engine, layer, places, rng):
    streamed, store = layer.on_disk(places)
    for tokens in (1, 2, 5, 1, 20, 70, 1):
        x, ids, weights = layer.inputs(rng, tokens)
        layer.assert_same(streamed, x, ids, weights)
        layer.assert_same(streamed, x, ids, weights, dtype=mx.float32)
        layer.assert_same(streamed, x, ids, None)
    assert store.hits and store.bytes_read == store.misses * layer.expert_bytes
    assert store.resident_bytes == min(places, layer.experts) * layer.expert_bytes


@pytest.mark.long_if_simulated
@pytest.mark.parametrize("places", [6, 40])
def test_adapters_stay_with_their_experts(engine, layer, places, rng):
    streamed, _ = layer.on_disk(places)
    layer.resident = problems.adapted(rng, layer.resident)
    for name, own in streamed.items():
        own.lora = layer.resident[name].lora
    for tokens in (1, 5, 70):
        x, ids, weights = layer.inputs(rng, tokens)
        layer.assert_same(streamed, x, ids.astype(mx.int64), weights)
        layer.assert_same(streamed, x, ids + 1, None, expert_map=mx.arange(11, -2, -1))


@pytest.mark.long_if_simulated
def test_every_tile_and_every_pair_with_a_gemv(engine, layer, rng):
    streamed, _ = layer.on_disk(6)
    inputs, gemv = layer.inputs(rng, 24), _ext.Tile()
    tiles = [tile for tile in targets.tiles(engine.name) if tile and tile.bm]
    pairs = [(t, t) for t in (*tiles, gemv)] + [
        p for t in tiles[:1] for p in ((t, gemv), (gemv, t))
    ]
    for first, down in pairs:
        with _engines.planned(_ext.Plan(first, down=down)):
            layer.assert_same(streamed, *inputs)


@pytest.mark.long_if_simulated
@pytest.mark.parametrize(
    ("format", "dtype"),
    [
        (problems.Format("affine", 3, 32), mx.float16),
        (problems.NVFP4, mx.bfloat16),
        (problems.UNQUANTIZED, mx.float32),
    ],
    ids=str,
)
def test_other_formats(engine, format, dtype, rng, tmp_path):
    if engine.is_simulated and format != problems.NVFP4:
        pytest.skip("the cache does not know formats, and each costs the simulator a compilation")
    sizes = {"width": 40, "hidden": 24} if format == problems.UNQUANTIZED else {}
    layer = Layer.make(rng, tmp_path / "l.safetensors", format=format, dtype=dtype, **sizes)
    streamed, _ = layer.on_disk(6)
    for tokens in (1, 7):
        layer.assert_same(streamed, *layer.inputs(rng, tokens, dtype=dtype))


@pytest.mark.long_if_simulated
@pytest.mark.parametrize("places", [6, 12])
def test_dropped_slots_repeats_and_a_ranks_share(engine, layer, places, rng):
    streamed, _ = layer.on_disk(places)
    x, _, weights = layer.inputs(rng, 30)
    ids = rng.integers(-2, 15, (30, 3))
    ids[0], ids[1], ids[2, 0] = -1, 4, 2**32 + 1
    weights = mx.where(mx.array(ids < 0), mx.nan, weights)
    share = mx.array([-1, -1, *range(12)])
    for tokens in (2, 30):
        inputs = x[:tokens], mx.array(ids[:tokens], mx.int64), weights[:tokens]
        layer.assert_same(streamed, *inputs)
        layer.assert_same(streamed, *inputs, expert_map=share)
    nothing = mlx_moe.expert_mlp(x, mx.full((30, 3), -1), weights, **streamed)
    assert not mx.any(nothing)
    assert mlx_moe.expert_mlp(x[:0], mx.array(ids[:0]), weights[:0], **streamed).shape == (0, 64)


@pytest.mark.parametrize("top_k", [1, 3])
def test_more_tokens_than_the_cpu_sums_at_once(top_k, rng, tmp_path):
    layer = Layer.make(rng, tmp_path / "l.safetensors", experts=200, hidden=64)
    with mlx_moe.engine("cpu"):
        inputs = layer.inputs(rng, 2100, top_k)
        layer.assert_same(layer.on_disk(64)[0], *inputs, dtype=mx.float32)


def test_a_prompt_reads_each_expert_once_and_cached_ones_not_at_all(layer, rng):
    streamed, store = layer.on_disk(6)
    assert store.bytes_read == store.resident_bytes == 0
    layer.assert_same(streamed, *layer.inputs(rng, 200))
    assert (store.hits, store.misses) == (0, 12)
    layer.assert_same(streamed, *layer.inputs(rng, 200))
    assert (store.hits, store.misses) == (6, 18)


@pytest.mark.long_if_simulated
def test_a_lone_projection_reads_only_itself(engine, layer, rng):
    streamed, store = layer.on_disk(6)
    x, ids, weights = layer.inputs(rng, 40)
    got, expected = (
        matmul(x[:, None, None], own["up"], ids, True, None) for own in (streamed, layer.resident)
    )
    assert_same_bits(got, expected)
    up = sum(array.nbytes for name, array in layer.arrays.items() if name.startswith("up."))
    assert store.bytes_read == up // 12 * len(np.unique(ids))
    layer.assert_same(streamed, x, ids, weights)


def test_layers_of_other_sizes_take_turns_in_one_pool(rng, tmp_path):
    formats = [problems.Format("affine", bits, 32) for bits in (8, 3, 3)]
    layers = [
        Layer.make(rng, tmp_path / f"{index}.safetensors", format=format)
        for index, format in enumerate(formats)
    ]
    store = _ext.Store()
    arena = store.arena(6 * layers[0].expert_bytes)
    streamed = [layer.add_to(store, arena) for layer in layers]
    for index in (0, 1, 2, 1, 0, 0, 2):
        layers[index].assert_same(streamed[index], *layers[index].inputs(rng, 4))
        assert store.resident_bytes <= 6 * layers[0].expert_bytes


def test_a_pool_that_is_smaller_than_one_tokens_needs_still_has_hits(layer, rng):
    store = _ext.Store()
    arena = store.arena(9 * layer.expert_bytes)
    layers, inputs = [layer.add_to(store, arena) for _ in range(4)], layer.inputs(rng, 1)
    for streamed in 10 * layers:
        layer.assert_same(streamed, *inputs)
    assert store.hits > store.misses


def chained(weights, steps, evaluate=mx.async_eval):
    """Each step is queued while the last is still running, and no step waits for another."""
    results = []
    for inputs in steps:
        results.append(mlx_moe.expert_mlp(*inputs, **weights))
        evaluate(results[-1])
    return mx.concatenate(results)


@pytest.mark.parametrize("count", [100, pytest.param(2000, marks=pytest.mark.long)])
def test_places_are_reused_while_launches_are_in_flight(count, rng, tmp_path):
    layer = Layer.make(rng, tmp_path / "l.safetensors", 24, 256, 256)
    streamed, store = layer.on_disk(6)
    steps = [layer.inputs(rng, 40 if step % 20 == 0 else 1 + step % 2) for step in range(count)]
    assert_same_bits(chained(streamed, steps), chained(layer.resident, steps))
    assert store.misses > 2 * count


def test_threads_share_a_pool(layer, rng):
    streamed, _ = layer.on_disk(6)
    jobs = [[layer.inputs(rng, 1 + 7 * (step % 3)) for step in range(30)] for _ in range(3)]

    def work(steps):
        try:
            return np.array(chained(streamed, steps).astype(mx.float32))
        finally:
            mx.clear_streams()

    with contextlib.ExitStack() as stack:
        futures = [stack.enter_context(ThreadPoolExecutor(1)).submit(work, job) for job in jobs]
    for steps, future in zip(jobs, futures, strict=True):
        expected = chained(layer.resident, steps).astype(mx.float32)
        assert_same_bits(mx.array(future.result()), expected)


@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.long)])
def test_inputs_from_another_stream_and_compiled_graphs(compiles, layer, rng):
    streamed, _ = layer.on_disk(6)
    other = mx.new_stream(mx.default_device())

    def twice(weights, x, ids, scores):
        x = mlx_moe.expert_mlp(x, 11 - ids, scores, **weights, stream=other)
        return mlx_moe.expert_mlp(x, ids[:, ::-1], scores, **weights)

    run = partial(twice, streamed)
    run = mx.compile(run) if compiles else run
    for tokens in (9, 9):
        inputs = layer.inputs(rng, tokens)
        assert_same_bits(run(*inputs), twice(layer.resident, *inputs))


@pytest.mark.long
def test_kernels_check_themselves_as_on_a_mac(layer, rng, recwarn):
    from metalsim import simulate

    streamed, _ = layer.on_disk(6)
    with (
        simulate("simdgroup"),
        _engines.simulated("simdgroup", _ext._launch_hook, as_on_a_mac=True),
    ):
        for tokens in (1, 40):
            layer.assert_same(streamed, *layer.inputs(rng, tokens))
    assert not recwarn.list


def test_what_cannot_work_is_refused(layer, rng):
    streamed, _ = layer.on_disk(6)
    x, ids, weights = layer.inputs(rng, 2)
    with pytest.raises(ValueError, match="no gradient"):
        mx.grad(lambda x: mlx_moe.expert_mlp(x, ids, weights, **streamed).sum())(x)
    with pytest.raises(ValueError, match="stay on disk"):
        mx.eval(streamed["up"].scales * 2)
    with pytest.raises(ValueError, match="stay on disk"), mlx_moe.engine("stock"):
        mx.eval(mlx_moe.expert_mlp(x, ids, weights, **streamed))
    with pytest.raises(ValueError, match="changed or replaced"):
        mlx_moe.expert_mlp(x, ids, weights, **streamed | {"down": layer.resident["down"]})
    layer.assert_same(streamed, x, ids, weights)
