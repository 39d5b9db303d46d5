"""Pretrained models against ONNX Runtime, and the light models that come with the onnx package."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download
from onnx_support import assert_close, peer
from safetensors.numpy import load_file

import cpudispatch as cd
from benchmarks import model_builders

LIGHT_MODELS = sorted((Path(onnx.__file__).parent / "backend/test/data/light").glob("*.onnx"))


def download(repository, file):
    try:
        return hf_hub_download(repository, file)
    except Exception as error:  # the hub's client raises its HTTP library's errors too
        pytest.skip(f"cannot download {repository}: {error}")


def assert_all_native(model, shapes=None):
    assert not [
        row for row in model.explain(shapes) if row.impl in ("ref_any", "gemm_blas", "chosen when run")
    ]


def torchvision_name(name):
    """The name that torchvision gives to a parameter of transformers' ResNet."""
    name = re.sub(r"resnet.encoder.stages.(\d).layers", lambda found: f"layer{int(found[1]) + 1}", name)
    name = re.sub(r"layer\.(\d)\.(\w+)", lambda found: f"{found[2]}{int(found[1]) + 1}", name)
    name = re.sub(r"resnet.embedder.embedder.(\w+)", r"\g<1>1", name)
    name = name.replace("shortcut.convolution", "downsample.0").replace(
        "shortcut.normalization", "downsample.1"
    )
    return name.replace("convolution", "conv").replace("normalization", "bn").replace("classifier.1", "fc")


@pytest.mark.parametrize(
    ("repository", "build"),
    [("timm/resnet18.a1_in1k", model_builders.resnet18), ("microsoft/resnet-50", model_builders.resnet50)],
)
def test_pretrained_resnets(repository, build):
    from skimage.data import chelsea

    checkpoint = load_file(download(repository, "model.safetensors"))
    proto = build(("n", 3, "h", "w"), {torchvision_name(name): array for name, array in checkpoint.items()})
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


@pytest.mark.parametrize("path", LIGHT_MODELS, ids=lambda path: path.stem)
def test_light_models(path):
    model = cd.load(path)
    (declared,) = model.get_inputs()
    size = np.prod(declared.shape)
    (y,) = model.run(
        None,
        {
            declared.name: (np.arange(size, dtype=np.float32) / size)
            .reshape(declared.shape)
            .astype(np.float32)
        },
    )
    expected = onnx.numpy_helper.to_array(onnx.load_tensor(path.with_name(f"{path.stem}_output_0.pb")))
    np.testing.assert_allclose(y, expected, rtol=2e-3, atol=1e-7)
