"""Counts what our shaders and MLX's cost on an M1, with Mesa's compiler for Apple GPUs."""
