"""Pretrained networks from Hugging Face, as PyTorch's exporters and ONNX Runtime's tools write them.

They need `transformers` and `onnxscript`, and SSDlite needs `torchvision`.
"""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
T5 = "google-t5/t5-small"
SMOLLM2_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"


def _export(
    path: Path, module: Any, forward: Callable[..., Any], inputs: dict[str, Any], **options: Any
) -> None:
    import torch

    class Wrapped(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.inner = module

        def forward(self, *arguments: Any) -> Any:
            return forward(*arguments)

    options = {"dynamo": False, "opset_version": 18} | options
    with torch.no_grad():
        torch.onnx.export(Wrapped().eval(), tuple(inputs.values()), path, input_names=list(inputs), **options)


def smollm2(path: Path, repository: str = SMOLLM2) -> None:
    """With a key-value cache, and the names that optimum gives its inputs and outputs."""
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache

    model = AutoModelForCausalLM.from_pretrained(repository, dtype=torch.float32).eval()
    config = model.config
    parts = [f"{layer}.{part}" for layer in range(config.num_hidden_layers) for part in ("key", "value")]

    def forward(tokens: Any, mask: Any, positions: Any, *past: Any) -> Any:
        cache = DynamicCache()
        for layer, pair in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(*pair, layer)
        # The mask is made here, since the library's own takes shortcuts that a trace would keep.
        seen = (torch.arange(mask.shape[1]) <= positions[:, None, :, None]) & mask[:, None, None].bool()
        added = torch.where(seen, 0.0, torch.finfo(torch.float32).min)
        logits = model(tokens, attention_mask=added, position_ids=positions, past_key_values=cache).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))

    inputs = {
        "input_ids": torch.ones(1, 3, dtype=torch.int64),
        "attention_mask": torch.ones(1, 5, dtype=torch.int64),
        "position_ids": torch.arange(2, 5)[None],
    }
    axes = {name: {0: "batch", 1: "total" if "mask" in name else "tokens"} for name in inputs}
    for part in parts:
        inputs[f"past_key_values.{part}"] = torch.zeros(1, config.num_key_value_heads, 2, config.head_dim)
        axes[f"past_key_values.{part}"] = {0: "batch", 2: "past"}
    names = ["logits", *(f"present.{part}" for part in parts)]
    _export(path, model, forward, inputs, output_names=names, dynamic_axes=axes)


def smollm2_360m(path: Path) -> None:
    smollm2(path, SMOLLM2_360M)


def whisper_encoder(path: Path, **options: Any) -> None:
    import torch
    from transformers import WhisperModel

    model = WhisperModel.from_pretrained("openai/whisper-tiny").encoder.eval()
    _export(path, model, lambda x: model(x)[0], {"x": torch.zeros(1, 80, 3000)}, **options)


def vit(path: Path, **options: Any) -> None:
    import torch
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224").eval()
    _export(path, model, lambda x: model(x).logits, {"x": torch.zeros(1, 3, 224, 224)}, **options)


def resnet50_pretrained(path: Path) -> None:
    import onnx
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    from benchmarks.model_builders import resnet50

    checkpoint = load_file(hf_hub_download("microsoft/resnet-50", "model.safetensors"))
    onnx.save(resnet50(checkpoint=checkpoint), path)


def t5_encoder(path: Path) -> None:
    """T5-small's, whose feed-forward layers use ReLU."""
    import torch
    from transformers import T5EncoderModel

    model = T5EncoderModel.from_pretrained(T5).eval()
    inputs, axes = {"input_ids": torch.ones(1, 8, dtype=torch.int64)}, {"input_ids": {1: "tokens"}}
    _export(path, model, lambda tokens: model(tokens)[0], inputs, dynamic_axes=axes)


def ssdlite(path: Path) -> None:
    """With its post-processing. Its weights are random, and its statistics those of noise."""
    import torch
    from torchvision.models.detection import ssdlite320_mobilenet_v3_large

    torch.manual_seed(0)
    model = ssdlite320_mobilenet_v3_large(weights=None, weights_backbone=None)
    with torch.no_grad():
        for _ in range(100):
            model.head(list(model.backbone(torch.randn(2, 3, 320, 320)).values()))
    _export(path, model.eval(), lambda x: model([x])[0]["scores"], {"x": torch.rand(3, 320, 320)})


def in_4_bits(original: Path, path: Path) -> None:
    import onnx
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(original), block_size=32, is_symmetric=True, accuracy_level=4)
    quantizer.process()
    onnx.save(quantizer.model.model, path)


def optimized(original: Path, path: Path) -> None:
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(str(original), opt_level=0).save_model_to_file(str(path))


def decoder_feed(
    inputs: list[Any], tokens: np.ndarray, past: list[np.ndarray] | None
) -> dict[str, np.ndarray]:
    """For one row of new tokens. `inputs` describe a decoder's, and `past` is what its last call gave."""
    caches = [item for item in inputs if item.name.startswith("past")]
    past = past or [np.zeros((1, item.shape[1], 0, item.shape[3]), np.float32) for item in caches]
    start, stop = past[0].shape[2], past[0].shape[2] + len(tokens)
    feed = {"input_ids": tokens[None], "attention_mask": np.ones((1, stop), np.int64)}
    feed |= {item.name: array for item, array in zip(caches, past, strict=True)}
    return feed | {"position_ids": np.arange(start, stop)[None]}


EXPORTS = {
    export.__name__: export
    for export in (smollm2, smollm2_360m, whisper_encoder, vit, resnet50_pretrained, t5_encoder, ssdlite)
}
DERIVED = {"_4bit": in_4_bits, "_optimized": optimized}
