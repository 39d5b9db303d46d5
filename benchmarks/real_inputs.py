"""Inputs for pretrained models: crops of scikit-image's photographs, and text from Python's own help."""

from __future__ import annotations

from pydoc_data.topics import topics
from typing import Any

import numpy as np

Feed = dict[str, np.ndarray]

PHOTOGRAPHS = ["astronaut", "chelsea", "coffee", "rocket", "immunohistochemistry", "hubble_deep_field"]


def crops(photographs: list[str], each: int) -> list[Feed]:
    from skimage import data

    random, feeds = np.random.default_rng(0), []
    for name in photographs:
        photo = (getattr(data, name)() / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        for top, left in random.integers(0, np.array(photo.shape[:2]) - 224, (each, 2)):
            crop = photo[top : top + 224, left : left + 224].transpose(2, 0, 1)
            feeds.append({"x": np.ascontiguousarray(crop[None], np.float32)})
    return feeds


def _tokenizer(repository: str) -> Any:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))
    tokenizer.no_padding()
    return tokenizer


def paragraphs(repository: str, count: int) -> list[np.ndarray]:
    texts = [" ".join(text.split("\n\n")[1].split()) for _, text in sorted(topics.items())[:count]]
    return [np.array(each.ids[:64]) for each in _tokenizer(repository).encode_batch(texts)]


def passages(repository: str, count: int, tokens: int) -> list[np.ndarray]:
    """The first so many tokens of each topic that has them, after its heading."""
    texts = [" ".join(text.partition("\n\n")[2].split()) for _, text in sorted(topics.items())]
    encoded = _tokenizer(repository).encode_batch(texts)
    return [np.array(each.ids[:tokens]) for each in encoded if len(each.ids) >= tokens][:count]
