"""Launches a shader of a few lines, with one input, one output and the usual positions."""

import numpy as np
from metalsim import Buffer, Launch, Options, execute

KERNEL = """#include <metal_stdlib>
using namespace metal;
{before}
template <typename T>
[[kernel]] void tiny(const device float* x [[buffer(0)]], device float* y [[buffer(1)]],
                     uint3 group [[threadgroup_position_in_grid]],
                     uint id [[thread_index_in_threadgroup]],
                     uint simd [[simdgroup_index_in_threadgroup]],
                     uint lane [[thread_index_in_simdgroup]]) {{
{body}
}}
template [[host_name("tiny")]] [[kernel]] decltype(tiny<{type}>) tiny<{type}>;
"""


def launch(body, buffers, *, before="", type="float", threads=64, groups=1, **fields):
    source = KERNEL.format(before=before, body=body, type=type)
    return Launch("tiny", f"tiny<{type}>", source, buffers, (groups, 1, 1), threads, **fields)


def run(body, *, x=range(64), outputs=64, offset=0, options=None, **settings):
    """Returns y and the launch's record."""
    y = np.full(outputs, np.nan, np.float32)
    buffers = [Buffer.of(np.array(x, np.float32), offset=offset), Buffer.of(y, is_output=True)]
    return y, execute(launch(body, buffers, **settings), options or Options())
