import pytest
from support import targets

from streaming.layers import Layer


@pytest.fixture
def engine(request):
    if request.param == "stock":
        pytest.skip("stock MLX cannot read experts on disk")
    with targets.entered(request.param) as target:
        yield target


@pytest.fixture
def layer(rng, tmp_path):
    return Layer.make(rng, tmp_path / "layer.safetensors", bias=True)
