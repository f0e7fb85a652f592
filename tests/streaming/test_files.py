"""Finding experts in files, and what happens when a file changes."""

import ctypes
import mmap
import os
import re
import sys

import mlx.core as mx
import numpy as np
import pytest

import mlx_moe
from mlx_moe import _ext
from mlx_moe._ops.gather_qmm import matmul
from streaming.layers import Layer, assert_same_bits

ARRANGEMENTS = {
    "as it is": lambda a, b: a,
    "stacked": lambda a, b: mx.stack([b[3], a[0], a[2], b[0]]),
    "joined": lambda a, b: mx.concatenate([a, b], axis=1),
    "second half": lambda a, b: mx.split(a, 2, axis=1)[1],
    "odd rows": lambda a, b: mx.contiguous(a[:, 1::2]),
    "some columns": lambda a, b: a[..., 32:96],
    "a rank's share": lambda a, b: b[1:],
    "experts second": lambda a, b: a.reshape(-1, 4, 1024).swapaxes(0, 1),
    "bytes": lambda a, b: a.view(mx.uint8).flatten().view(mx.float32).reshape(a.shape),
}


@pytest.fixture
def loader(rng, tmp_path):
    """Each expert takes several reads."""
    for name in "ab":
        values = mx.array(rng.standard_normal((4, 320, 1024), np.float32))
        mx.save_safetensors(str(tmp_path / name), {"odd": mx.zeros(3, mx.uint8), name: values})
    return lambda: [mx.load(str(tmp_path / f"{name}.safetensors"))[name] for name in "ab"]


@pytest.mark.parametrize("name", ARRANGEMENTS)
def test_an_arrangement_is_read_from_the_files(name, loader):
    store, lazy = _ext.Store(), ARRANGEMENTS[name](*loader())
    source = store.locate(lazy)
    assert source.is_in_files
    ((stand_in,),) = store.arena(2 * lazy[0].nbytes).add_layer([[source]])
    x, ids = mx.random.normal((1, lazy.shape[-1])), mx.arange(len(lazy))
    got, expected = (matmul(x, mlx_moe.ExpertWeights(w), ids, True, None) for w in (stand_in, lazy))
    assert_same_bits(got, expected)
    assert store.bytes_read == lazy.nbytes


def test_what_is_computed_or_transposed_is_not_in_the_files(loader):
    a, b = loader()
    mx.eval(b)
    for array in (a.swapaxes(1, 2), a[..., ::2], a[::-1], a * 2, a.astype(mx.float16), b):
        assert not _ext.Store().locate(array).is_in_files


def cut_short(file):
    os.truncate(file, file.stat().st_size // 2)


def overwritten(file):
    data = file.read_bytes()
    file.write_bytes(data[:2000] + data[:1999:-1])


def replaced(file):
    other = file.with_name("other")
    other.write_bytes(file.read_bytes())
    overwritten(other)
    other.replace(file)


def a_pipe(file):
    file.unlink()
    os.mkfifo(file)


def unreadable(file):
    if os.geteuid() == 0:
        pytest.skip("root can read any file")
    file.chmod(0)


@pytest.mark.parametrize("places", [6, 12])
@pytest.mark.parametrize(
    "damage", [cut_short, overwritten, replaced, os.unlink, a_pipe, unreadable]
)
def test_a_damaged_file_is_named_and_can_be_put_back(damage, places, layer, rng):
    (streamed, _), data = layer.on_disk(places), layer.file.read_bytes()
    if places < layer.experts:
        layer.assert_same(streamed, *layer.inputs(rng, 1))
    inputs = layer.inputs(rng, 50)
    damage(layer.file)
    for evaluate in (mx.eval, mx.async_eval):
        with pytest.raises(RuntimeError, match=re.escape(str(layer.file))):
            evaluate(mlx_moe.expert_mlp(*inputs, **streamed) + 1)
    layer.file.unlink(missing_ok=True)
    layer.file.write_bytes(data)
    layer.assert_same(streamed, *inputs)


@pytest.fixture
def large(rng, tmp_path):
    """Most of its blocks lie between those that are sampled as it is opened."""
    return Layer.make(rng, tmp_path / "large.safetensors", 16, 512, 512)


def edit(layer, expert):
    """The file's bytes with one bit of an expert changed, in a block that is not sampled."""
    data = bytearray(layer.file.read_bytes())
    start = data.index(bytes(mx.contiguous(layer.resident["up"].weight[expert])))
    last = (len(data) - 1) // 4096
    sampled = {last * index // 255 for index in range(256)}
    data[next(at for at in range(start, len(data), 4096) if at // 4096 not in sampled)] ^= 1
    return data


def call_with(layer, expert):
    return mx.ones((1, layer.resident["down"].weight.shape[1])), mx.array([[expert]]), None


def test_one_bit_of_an_unread_expert_is_not_edited_in_silence(large):
    (streamed, _), original = large.on_disk(6), large.file.read_bytes()
    large.file.write_bytes(edit(large, 3))
    for _ in range(2):
        with pytest.raises(RuntimeError, match="has been written to"):
            mx.eval(mlx_moe.expert_mlp(*call_with(large, 3), **streamed))
    large.file.write_bytes(original)
    large.assert_same(streamed, *call_with(large, 3))


def test_a_repair_has_to_hold_every_expert_that_was_read(large):
    (streamed, _), original, edited = large.on_disk(6), large.file.read_bytes(), edit(large, 3)
    large.assert_same(streamed, *call_with(large, 3))
    for data, why in ((original[:9], "cut short"), (edited, "has changed")):
        large.file.write_bytes(data)
        with pytest.raises(RuntimeError, match=why):
            mx.eval(mlx_moe.expert_mlp(*call_with(large, 4), **streamed))
    large.file.write_bytes(original)
    large.assert_same(streamed, *call_with(large, 4))


def test_an_edited_copy_that_takes_the_files_name_is_not_read(large):
    (streamed, _), other = large.on_disk(6), large.file.with_name("other")
    other.write_bytes(edit(large, 3))
    other.replace(large.file)
    large.assert_same(streamed, *call_with(large, 3))


def test_a_file_may_be_moved_back_or_get_other_permissions(large):
    streamed, _ = large.on_disk(6)
    large.file.rename(large.file.with_name("away")).rename(large.file)
    large.file.chmod(0o444)
    large.assert_same(streamed, *call_with(large, 3))


def cached_bytes(file):
    pages = np.zeros(-(-file.stat().st_size // mmap.PAGESIZE), np.uint8)
    mapped = np.memmap(file, np.uint8, "r")
    arguments = mapped.ctypes.data, len(mapped), pages.ctypes.data
    assert ctypes.CDLL(None).mincore(*map(ctypes.c_void_p, arguments)) == 0
    return int((pages & 1).sum()) * mmap.PAGESIZE


@pytest.mark.skipif(sys.platform != "linux", reason="empties the page cache as Linux does")
def test_the_page_cache_is_not_filled(rng, tmp_path):
    layer = Layer.make(rng, tmp_path / "l.safetensors", 16, 512, 512)
    streamed, store = layer.on_disk(6)
    with layer.file.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if cached_bytes(layer.file):
        pytest.skip("this file system keeps its files in memory")
    layer.assert_same(streamed, *layer.inputs(rng, 60))
    assert store.bytes_read > 5e6 and cached_bytes(layer.file) < 1e5
