import pytest
import torch

from tests.support.ptx import executing_ptx


@pytest.fixture
def gpu(capability):
    """The device on which Triton's kernels run: a real GPU, or else a CPU that executes that card's PTX."""
    if torch.cuda.is_available():
        yield torch.device("cuda")
    else:
        with executing_ptx(capability):
            yield torch.device("cpu")
