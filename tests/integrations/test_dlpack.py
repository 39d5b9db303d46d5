"""Other libraries' tensors go in without a copy, or get a clear error."""

import ml_dtypes
import numpy as np
import pytest

import cpudispatch as cd
from cpudispatch.base.arrays import as_array


class OnlyDLPack:
    def __init__(self, tensor, device=(1, 0)):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, lambda: device


class OldDLPack:
    """A producer from before the protocol had versions."""

    def __init__(self, tensor):
        self.__dlpack__ = lambda stream=None: tensor.__dlpack__()


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize("wrap", [OnlyDLPack, OldDLPack])
def test_dlpack_alone_is_enough(wrap):
    a = np.arange(24, dtype="float32").reshape(4, 6)[:, ::2]
    assert np.shares_memory(as_array(wrap(a), "a"), a)
    np.testing.assert_array_equal(cd.matmul(wrap(a), wrap(a.T)), a @ a.T, strict=True)


def test_another_device_is_named():
    with pytest.raises(
        ValueError, match="b must be in the CPU's memory, but is on the device 1 of DLPack type 2"
    ):
        cd.matmul(np.eye(2), OnlyDLPack(np.eye(2), device=(2, 1)))


@pytest.mark.parametrize("name", ["float32", "float16", "bfloat16"])
def test_torch_tensors_are_read_and_written_in_place(torch, name):
    a = (torch.arange(12) % 5).reshape(3, 4).to(getattr(torch, name))
    for given in (a, OnlyDLPack(a), OldDLPack(a)):
        assert as_array(given, "a").ctypes.data == a.data_ptr()
    out = torch.zeros(3, 3, dtype=a.dtype)
    y = cd.matmul(a, a.T, out=out)
    assert type(y) is np.ndarray and y.dtype == getattr(ml_dtypes, name, name)
    assert out.tolist() == (a.numpy() if name == "float32" else a.float().numpy()).dot(a.T.tolist()).tolist()


def test_tensors_that_cannot_be_read(torch):
    a = torch.ones(2, 2)
    with pytest.raises(ValueError, match=r"b requires gradients.*b\.detach\(\)"):
        cd.matmul(a, torch.nn.Parameter(a))
    with pytest.raises(ValueError, match="a must be in the CPU's memory, but is on the device meta"):
        cd.matmul(a.to("meta"), a)
    for tensor in (a.to_sparse(), a.to(torch.float8_e5m2), (a * 1j).conj().imag):
        with pytest.raises(TypeError, match="a cannot be read as an array"):
            cd.matmul(tensor, a)
