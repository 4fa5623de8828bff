import os

import pytest

from tests.support.kernels import each_implementation  # noqa: F401


@pytest.fixture(scope="session")
def transformers4():
    """The folder that makes the peers' interpreter import transformers 4."""
    if "PADDLE_RL_TRANSFORMERS4" not in os.environ:
        pytest.skip("PADDLE_RL_TRANSFORMERS4 is not set")
    return os.environ["PADDLE_RL_TRANSFORMERS4"]


@pytest.fixture(scope="session")
def paddlenlp_python():
    """The interpreter of an environment that holds this project with its `paddlenlp` extra."""
    if "PADDLE_RL_PADDLENLP_PYTHON" not in os.environ:
        pytest.skip("PADDLE_RL_PADDLENLP_PYTHON is not set")
    return os.environ["PADDLE_RL_PADDLENLP_PYTHON"]
