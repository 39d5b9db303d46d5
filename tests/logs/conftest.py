"""Fixtures that make log lines. The files in samples/ are real output of the libraries that they name."""

import pytest


@pytest.fixture
def line():
    """Makes a record in today's format: a convolution, unless fields are replaced."""

    def make(
        operation="exec",
        engine="cpu",
        kind="convolution",
        impl="jit:avx2",
        prop="forward_inference",
        src="f32::blocked:abcd",
        wei="f32::blocked:abcd",
        attrs="",
        aux="",
        problem="mb1_ic8oc16_ih9oh9kh3sh1dh0ph1_iw9ow9kw3sw1dw0pw1",
        ms="1.5",
    ):
        tensors = f"src:{src}::f0 wei:{wei}::f0 dst:f32::blocked:acdb::f0"
        fields = [operation, engine, kind, impl, prop, tensors, attrs, aux, problem, str(ms)]
        return f"onednn_verbose,v1,primitive,{','.join(fields)}\n"

    return make
