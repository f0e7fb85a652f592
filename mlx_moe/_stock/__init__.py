"""Each op in MLX's own operations: the last fallback, and the baseline for ops that MLX lacks."""
