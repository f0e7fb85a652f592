# CMake writes this module.
MLX_VERSION: str
