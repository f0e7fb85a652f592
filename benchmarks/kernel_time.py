"""An NVIDIA GPU's time inside kernels, from PyTorch's profiler, which sees MLX's too."""

import mlx.core as mx
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from mlx_moe._bench.timing import Chain


def seconds_in_kernels(chain: Chain, calls: int) -> float:
    mx.synchronize()
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as recorded:
        mx.eval(chain(calls))
        mx.synchronize()
    events = (event for event in recorded.events() if event.device_type == DeviceType.CUDA)
    return float(sum(event.device_time for event in events)) / 1e6 / calls
