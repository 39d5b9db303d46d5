"""A pretrained ResNet-50, layer by layer through `select_impl`, finds the cat."""

import numpy as np
import oracle
import pytest
from hub import download
from numpy.lib.stride_tricks import sliding_window_view
from safetensors.numpy import load_file
from skimage.data import chelsea

import cpudispatch as cd

HOUSE_CATS = range(281, 286)  # among ImageNet's classes


@pytest.fixture(scope="module")
def checkpoint():
    path = download("microsoft/resnet-50", "model.safetensors")
    return {name: array.astype("float64") for name, array in load_file(path).items()}


def resnet50(checkpoint, x, run):
    """The logits of a channels-last image. `run(node, x, weights, bias, residual)` computes a layer."""

    def layer(name, x, stride=1, activation="relu", residual=None):
        gain, shift, mean, variance = (
            checkpoint[f"resnet.{name}.normalization.{part}"]
            for part in ("weight", "bias", "running_mean", "running_var")
        )
        scale = gain / np.sqrt(variance + 1e-5)
        w = checkpoint[f"resnet.{name}.convolution.weight"] * scale[:, None, None, None]
        options = {"channels_last": True, "activation": activation, "residual": residual is not None}
        node = cd.ConvNode(x.shape, w.shape, stride, w.shape[-1] // 2, **options)
        return run(node, x, w, shift - mean * scale, residual)

    x = np.pad(layer("embedder.embedder", x, 2), [(0, 0), (1, 1), (1, 1), (0, 0)])
    x = sliding_window_view(x, (3, 3), axis=(1, 2))[:, ::2, ::2].max(axis=(-2, -1))
    for stage, blocks in enumerate([3, 4, 6, 3]):
        for block in range(blocks):
            name, stride = f"encoder.stages.{stage}.layers.{block}", 2 if stage and not block else 1
            shortcut = x if block else layer(f"{name}.shortcut", x, stride, None)
            x = layer(f"{name}.layer.1", layer(f"{name}.layer.0", x), stride)
            x = layer(f"{name}.layer.2", x, residual=shortcut)
    x, w = x.mean(axis=(1, 2)), checkpoint["classifier.1.weight"]
    return run(cd.FullyConnectedNode(x.shape, w.shape), x, w, checkpoint["classifier.1.bias"], None)


def test_resnet50_finds_the_cat(checkpoint):
    names = []

    def ours(node, x, w, bias, residual):
        impl = cd.select_impl(node)
        names.append(impl.name)
        return impl.prepare(w.astype("float32"), bias)(x, residual=residual)

    def in_float64(node, x, w, bias, residual):
        return oracle.convolve(node, x, w, bias, residual) if w.ndim == 4 else x @ w.T + bias

    photo = (chelsea()[None, 38:262, 100:324] / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    logits = resnet50(checkpoint, photo.astype("float32"), ours)
    assert logits.dtype == np.float32 and logits.argmax() in HOUSE_CATS
    oracle.assert_close(logits, resnet50(checkpoint, photo, in_float64), 1e-4)
    assert len(names) == 54 and all(cd.detect_cpu().isa in name.split("_") for name in names), names
