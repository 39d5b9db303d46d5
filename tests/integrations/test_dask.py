"""One job on a local cluster of two processes with different instruction sets."""

import os
import sys
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
from distributed import Client, Nanny, Scheduler, SpecCluster
from distributed.protocol.pickle import cloudpickle
from onnx import TensorProto, helper, numpy_helper

import cpudispatch as cd

MEMORY_LIMIT = 600e6  # bytes for each worker
CAPS = {"best": cd.detect_cpu().isa, "portable": "uni"}


def draw(seed, shape):
    """Small integers, whose sums are the same in any order, and so on any instruction set."""
    return np.random.default_rng(seed).integers(-3, 4, shape, "int8").astype("float32")


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    local = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
    options = local | {"nthreads": 1, "memory_limit": MEMORY_LIMIT}
    options["local_directory"] = str(tmp_path_factory.mktemp("dask"))
    variables = {"PYTHONPATH": str(Path(__file__).parents[2])}
    workers = {
        name: {"cls": Nanny, "options": options | {"env": variables | {"CPUDISPATCH_MAX_ISA": cap}}}
        for name, cap in CAPS.items()
    }
    before = dict(os.environ)
    with SpecCluster(workers, {"cls": Scheduler, "options": local | {"port": 0}}) as cluster:
        os.environ.clear()  # Dask has set the workers' variables in this process too
        os.environ.update(before)
        with Client(cluster, set_as_default=False) as client:
            yield client


def on_each_worker(client, function, *arguments):
    futures = {name: client.submit(function, *arguments, workers=[name], pure=False) for name in CAPS}
    return client.gather(futures)


def test_each_worker_selects_its_own_kernel(client):
    node = cd.ConvNode((4, 16, 20, 20), (16, 16, 3, 3), padding=1, strict=True)
    x, run = draw(0, node.input_shape), cd.select_impl(node).prepare(draw(1, node.weight_shape))
    for name, (impl, y) in on_each_worker(client, lambda run, x: (run.impl.name, run(x)), run, x).items():
        assert impl == cd.select_impl(node, max_isa=CAPS[name]).name
        np.testing.assert_array_equal(y, run(x))


def test_workers_do_not_oversubscribe_the_cores(client):
    assert on_each_worker(client, cd.get_num_threads) == dict.fromkeys(CAPS, 1)


def test_batch_inference_with_a_model(client):
    nodes = [
        helper.make_node("Conv", ["x", "w"], ["c"], strides=[2, 2]),
        helper.make_node("Relu", ["c"], ["y"]),
    ]
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["n", 8, 15, 15])
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, ["n", 16, 7, 7])
    weights = [numpy_helper.from_array(draw(0, (16, 8, 3, 3)), "w")]
    model = cd.load(helper.make_model(helper.make_graph(nodes, "net", [x], [y], weights)))
    batches = [draw(seed, (1 + seed, 8, 15, 15)) for seed in range(4)]

    def infer(model, batches):
        outputs = [model.run(None, {"x": batch})[0] for batch in batches]
        return " ".join(row.impl for row in model.explain({"x": batches[0].shape})), outputs

    for name, (impls, outputs) in on_each_worker(client, infer, model, batches).items():
        assert f"jit_{CAPS[name]}" in impls or f"gemm_{CAPS[name].replace('uni', 'any')}" in impls
        for output, expected in zip(outputs, infer(model, batches)[1], strict=True):
            np.testing.assert_array_equal(output, expected)


@pytest.mark.slow
def test_map_overlap_of_an_array_larger_than_a_workers_memory(client):
    blocks, height, width = 40, 1024, 4096
    w = draw(blocks, (1, 1, 3, 3))

    def convolve(image):
        return cd.conv(image[None, None], w, padding=1, strict=True)[0, 0]

    def fingerprints(rows):
        """One number for each row, which any wrong or misplaced pixel changes."""
        return np.einsum("ij,j->i", rows, np.arange(1.0, width + 1))

    chunks = ((height,) * blocks, (width,))
    image = da.map_blocks(lambda block_id: draw(block_id[0], (height, width)), chunks=chunks, meta=w[0, 0])
    assert image.nbytes > MEMORY_LIMIT
    result = image.map_overlap(convolve, depth=(1, 0), boundary="none", meta=w[0, 0])
    found = client.compute(result.map_blocks(fingerprints, drop_axis=1, meta=np.empty(0)), sync=True)

    whole = np.empty(image.shape, "float32")
    for block in range(blocks):
        whole[block * height : (block + 1) * height] = draw(block, (height, width))
    np.testing.assert_array_equal(found, fingerprints(convolve(whole)))
