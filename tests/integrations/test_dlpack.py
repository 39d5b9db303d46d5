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
    for tensor in (a.to_sparse(), a.to(torch.float8_e5m2), torch._subclasses.FakeTensorMode().from_tensor(a)):
        with pytest.raises(TypeError, match="a cannot be read as an array"):
            cd.matmul(tensor, a)


A = np.arange(4, dtype="float32").reshape(2, 2)
IMAGE, TAP = A.reshape(1, 1, 2, 2), np.full((1, 1, 1, 1), 2, "float32")
each_writer = pytest.mark.parametrize(
    ("write", "expected"),
    [
        (lambda out: cd.matmul(A, A, out=out), A @ A),
        (lambda out: cd.linear(A, A, out=out), A @ A.T),
        (lambda out: cd.conv(IMAGE, TAP, out=out), 2 * IMAGE),
        (lambda out: cd.select_impl(cd.GemmNode(2, 2, 2)).prepare()(A, A, out), A @ A),
    ],
)


def tensor_of(array, dlpack, copies):
    """An object with an `__array__` that copies or not, and with DLPack as a wrapper gives it, if any."""
    members = {"__array__": lambda self, dtype=None, copy=None: array.copy() if copies else array}
    if dlpack:
        members["__dlpack__"] = staticmethod(dlpack(array).__dlpack__)
    return type("Tensor", (), members)()


@each_writer
@pytest.mark.parametrize(("dlpack", "copies"), [(OnlyDLPack, True), (OldDLPack, False), (None, False)])
def test_out_is_written_by_whichever_protocol_gives_its_memory(write, expected, dlpack, copies):
    memory = np.zeros_like(expected)
    if copies and not np.from_dlpack(memory).flags.writeable:
        pytest.skip("this NumPy takes every DLPack tensor as read-only")
    write(tensor_of(memory, dlpack, copies))
    np.testing.assert_array_equal(memory, expected)


@each_writer
def test_an_out_that_cannot_hold_the_result_is_refused(write, expected):
    memory = np.zeros_like(expected)
    with pytest.raises(cd.Error, match="out cannot be written: a Tensor hands out only copies"):
        write(tensor_of(memory, None, copies=True))
    with pytest.raises(cd.Error, match="out must be writable"):
        write(tensor_of(memory, OldDLPack, copies=True))
    with pytest.raises(cd.Error, match="broadcast view"):
        write(np.lib.stride_tricks.as_strided(memory, strides=[0] * memory.ndim))


def test_a_type_that_dlpack_lacks_is_read_all_the_same():
    swapped = tensor_of(A.astype(">f4"), OnlyDLPack, copies=True)
    np.testing.assert_array_equal(cd.matmul(swapped, A), A @ A)


def test_lazy_views_are_read_as_their_values_and_never_written(torch):
    z = torch.tensor([[1 + 2j, 3j], [-1j, 4]])
    for lazy in (z.conj(), z.conj().imag, torch._neg_view(z.imag.bfloat16())):
        values = np.array(lazy.tolist())
        np.testing.assert_array_equal(cd.matmul(lazy, A), values @ A)
        with pytest.raises(cd.Error, match="out is a lazily negated or conjugated view"):
            cd.matmul(lazy, lazy, out=lazy)


def test_writing_a_lazy_clone_leaves_its_original(torch):
    original = torch.zeros(2, 2)
    clone = torch._lazy_clone(original)
    cd.matmul(A, A, out=clone)
    assert (clone.tolist(), original.any()) == ((A @ A).tolist(), False)


def test_autograd_notices_that_a_saved_tensor_was_overwritten(torch):
    saved, weights = torch.ones(2, 2), torch.ones(2, 2, requires_grad=True)
    loss = (saved * weights).sum()
    cd.matmul(A, A, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("mode", ["no_grad", "inference_mode"])
def test_parameters_are_accepted_where_no_gradient_is_wanted(torch, mode):
    layer = torch.nn.Linear(2, 3)
    with getattr(torch, mode)():
        x, out = torch.from_numpy(A), torch.empty(2, 3)
        cd.linear(x, layer.weight, layer.bias, out=out)
        torch.testing.assert_close(out, layer(x))
