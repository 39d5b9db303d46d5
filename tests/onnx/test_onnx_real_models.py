"""Pretrained models against ONNX Runtime, and the light models that come with the onnx package."""

import math
from pathlib import Path

import numpy as np
import onnx
import pytest
from hub import download
from onnx import helper, numpy_helper
from onnx_support import assert_close, peer
from safetensors.numpy import load_file

import cpudispatch as cd
from benchmarks import model_builders

LIGHT_MODELS = sorted((Path(onnx.__file__).parent / "backend/test/data/light").glob("*.onnx"))


def assert_all_native(model, shapes=None):
    assert not [
        row for row in model.explain(shapes) if row.impl in ("ref_any", "gemm_blas", "chosen when run")
    ]


@pytest.mark.parametrize(
    ("repository", "build"),
    [("timm/resnet18.a1_in1k", model_builders.resnet18), ("microsoft/resnet-50", model_builders.resnet50)],
)
def test_pretrained_resnets(repository, build):
    from skimage.data import chelsea

    checkpoint = load_file(download(repository, "model.safetensors"))
    proto = build(("n", 3, "h", "w"), checkpoint)
    model, session = cd.load(proto), peer(proto)
    photo = (chelsea() / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    photo = photo.transpose(2, 0, 1).astype(np.float32)
    for x in (photo[None, :, 38:262, 100:324], np.stack([photo[:, ::2, ::2], photo[:, ::2, ::-2]])):
        logits = model.run(None, {"x": x})
        assert_close(logits, session.run(None, {"x": x}), tolerance=1e-4)
        assert set(logits[0].argmax(axis=1)) <= set(range(281, 286))  # ImageNet's house cats
    assert_all_native(model)


def sentences(batch, length, seed=0):
    random = np.random.default_rng([seed, length])
    tokens = random.integers(1000, 30000, (batch, length))
    mask = np.arange(length) < length - np.arange(batch)[:, None] * (length // 4)
    return {"input_ids": tokens, "attention_mask": mask.astype(np.int64), "token_type_ids": 0 * tokens}


SIZES = [(1, 128), (1, 1), (3, 17), (2, 64)]


def test_minilm():
    path = download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    model, session = cd.load(path), peer(path)
    for feed in (sentences(*size) for size in SIZES):
        assert_close(model.run(None, feed), session.run(None, feed), tolerance=1e-4)
    assert_all_native(model)


def test_quantized_minilm_is_as_close_to_the_float_model_as_onnx_runtimes():
    """A value that rounds to the other step changes all that follow, so only the mean over texts compares."""
    exact = peer(download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), optimise=True)
    path = download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    model, session = cd.load(path), peer(path, optimise=True)  # which its exact integer mode needs
    errors = []
    for seed, size in enumerate([(1, 1), (2, 64), *[(1, 9), (3, 17), (1, 40)] * 16]):
        feed = sentences(*size, seed)
        truth, *results = (runner.run(None, feed)[0] for runner in (exact, model, session))
        errors.append([np.linalg.norm(result - truth) / np.linalg.norm(truth) for result in results])
    ours, theirs = np.mean(errors, axis=0)
    print(f"\nmean error: ours {ours:.4f}, ONNX Runtime's {theirs:.4f}")
    assert ours <= 1.1 * theirs
    assert_all_native(model)


@pytest.mark.parametrize(
    "build",
    [
        lambda: model_builders.mobilenet_v2((1, 3, 64, 64)),
        lambda: model_builders.unet(48, 8),
        lambda: model_builders.deeplab(64),
        lambda: model_builders.yolo(96),
    ],
    ids=["mobilenet_v2", "unet", "deeplab", "yolo"],
)
def test_segmentation_and_detection_networks(build):
    proto = build()
    model = cd.load(proto)
    feed = {"x": np.random.default_rng(0).standard_normal(model.get_inputs()[0].shape, np.float32)}
    assert_close(model.run(None, feed), peer(proto).run(None, feed), tolerance=1e-4)
    assert_all_native(model)


def random_weights(name, shape, reader, position, random):
    """Nodes that repeat a few random numbers, which keeps the file light. They keep a signal's size."""
    numbers = random.standard_normal(10_007)  # a prime, so that no two filters are alike
    if reader.op_type in ("Conv", "Gemm") and position == 1:
        numbers *= math.sqrt(2 / max(math.prod(shape[1:]), 64))
    elif (reader.op_type, position) in (("BatchNormalization", 1), ("BatchNormalization", 4), ("Mul", 1)):
        numbers = np.exp(numbers / 10)
    else:
        numbers /= 10
    size = math.prod(shape)
    constants = {"numbers": np.float32(numbers), "repeats": [size // numbers.size + 1], "shape": shape}
    for key, value in constants.items():
        yield helper.make_node(
            "Constant", [], [f"{name}/{key}"], value=numpy_helper.from_array(np.array(value))
        )
    yield helper.make_node("Tile", [f"{name}/numbers", f"{name}/repeats"], [f"{name}/many"])
    yield helper.make_node("Slice", [f"{name}/many"], [f"{name}/enough"], starts=[0], ends=[size])
    yield helper.make_node("Reshape", [f"{name}/enough", f"{name}/shape"], [name])


def light_model(path):
    """As it comes, all of a layer's weights are equal, and so are all outputs. This one gives logits."""
    proto, random, nodes = onnx.load(path), np.random.default_rng(0), []
    graph = proto.graph
    arrays = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    readers = {name: (node, position) for node in graph.node for position, name in enumerate(node.input)}
    for node in graph.node:
        if node.op_type == "ConstantOfShape":
            reader, position = readers[node.output[0]]
            if reader.op_type in ("Unsqueeze", "Reshape"):
                reader, position = readers[reader.output[0]]
            nodes += random_weights(node.output[0], arrays[node.input[0]].tolist(), reader, position, random)
        elif node.op_type == "Softmax":
            nodes.append(helper.make_node("Identity", node.input, node.output))
        else:
            nodes.append(node)
    graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer))
    return proto


@pytest.mark.parametrize("path", LIGHT_MODELS, ids=lambda path: path.stem)
def test_light_models(path):
    proto = light_model(path)
    model, session = cd.load(proto), peer(proto)
    (declared,) = model.get_inputs()
    x = 10 * np.random.default_rng(0).standard_normal(declared.shape, np.float32)
    (y,), (dark,) = (model.run(None, {declared.name: image}) for image in (x, 0 * x))
    assert_close([y], session.run(None, {declared.name: x}), tolerance=1e-4)
    # A fault in any layer would show: the classes differ, and the image reaches them.
    assert min(y.std(), (y - dark).std()) > 0.01 * abs(y).max()
    assert_all_native(model)
