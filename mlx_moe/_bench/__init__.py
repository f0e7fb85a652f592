"""Realistic layers and fair timing, for `mlx-moe compare` and the benchmarks."""
