"""Threads, forks, interrupts, failed allocations and long runs."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import mlx.core as mx
import pytest

import mlx_moe
from mlx_moe import _engines
from stress.block import Block
from stress.isolation import (
    isolated,
    mapped_and_resident_bytes,
    needs_linux,
    run_alone,
    with_spare_memory,
)


@isolated
def test_threads_with_their_own_engines_and_streams_repeat_the_result():
    names = [*mlx_moe.engines(), "cpu:int8", "stock"]
    jobs = [(name, Block(tokens)) for name in names for tokens in (1, 70)]
    start = threading.Barrier(len(jobs))

    def results(job, turns):
        name, block = job
        device = mx.cpu if name.startswith("cpu") else mx.default_device()
        streams = [mx.new_stream(device) for _ in range(2)]
        seen = set()
        for turn in range(turns):
            # Unlike the default device, a device's default stream is each thread's own.
            mx.set_default_stream(streams[turn % 2])
            with mlx_moe.engine(name):
                seen.add(block.result())
        return seen

    def together(job):
        start.wait()
        return results(job, 20)

    # The threads go first, so that they also race to the first use.
    with ThreadPoolExecutor(len(jobs)) as pool:
        seen = list(pool.map(together, jobs))
    assert seen == [results(job, 1) for job in jobs]


@isolated
def test_one_graph_may_cross_streams():
    block = Block(70)
    ids, weights = mlx_moe.route(block.logits, 2)

    def chain(streams):
        y = block.x
        for stream in streams:
            y = mlx_moe.expert_mlp(y, ids, weights, **block.layer, stream=stream) + block.x
            y = mx.clip(y, -2, 2)
        return y

    streams = [mx.new_stream(mx.default_device()) for _ in range(3)]
    assert mx.array_equal(chain(streams * 20), chain([None] * 60))


@needs_linux
@pytest.mark.skipif(mx.cuda.is_available(), reason="CUDA does not survive a fork")
@isolated
def test_a_forked_child_computes_on_a_new_stream():
    """MLX's own threads do not survive a fork, so no op at all runs on the parent's streams."""
    mx.set_default_device(mx.cpu)
    block = Block(300, 256)
    expected = block.result()
    mx.synchronize()
    if (child := os.fork()) == 0:
        signal.alarm(60)
        with mx.stream(mx.new_stream(mx.cpu)):
            os._exit(block.result() != expected)
    assert os.waitpid(child, 0)[1] == 0
    assert block.result() == expected


def _work_until_interrupted(block, evaluate):
    threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
    with mlx_moe.engine(mlx_moe.engines()[0]):
        while True:
            evaluate(block.build())


@isolated
def test_results_are_right_after_an_interrupt():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    block = Block(1024, 512)
    expected = block.result()
    for _ in range(3):
        with pytest.raises(KeyboardInterrupt):
            _work_until_interrupted(block, mx.eval)
        assert _engines._choice.get() is None
        assert block.result() == expected


def _interrupt_with_work_in_flight():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    _work_until_interrupted(Block(1024, 512), mx.async_eval)


def test_an_interrupt_ends_the_process_without_a_crash():
    done = run_alone(_interrupt_with_work_in_flight)
    assert done.returncode == -signal.SIGINT, done.stderr
    assert done.stderr.endswith("KeyboardInterrupt\n")


@needs_linux
@isolated
def test_a_failed_allocation_raises_and_later_calls_are_right():
    mx.set_default_device(mx.cpu)
    block = Block(4096, 256)
    expected = block.result()
    results = []
    # Each cap makes a different allocation the first to fail.
    for spare in range(0, 48 << 20, 2 << 20):
        mx.synchronize()
        mx.clear_cache()
        results.append(None)
        with suppress(MemoryError, RuntimeError), with_spare_memory(spare):
            results[-1] = block.result()
    assert set(results) == {None, expected}
    assert block.result() == expected


@needs_linux
@isolated
def test_memory_is_flat_over_100_000_calls():
    block = Block(2)

    def resident_after(calls):
        for _ in range(calls // 400):
            mx.eval([block.build() for _ in range(50)])
        mx.synchronize()
        return mapped_and_resident_bytes()[1], mx.get_active_memory()

    before, after = resident_after(10_000), resident_after(100_000)
    assert after[1] == before[1]
    # The smallest block that malloc hands out, leaked by each call, would be three times this.
    assert after[0] - before[0] < 2**20, (before, after)
