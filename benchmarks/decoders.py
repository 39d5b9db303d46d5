"""A language model in cpudispatch and in llama.cpp, behind one interface. Each imports its library itself."""

from __future__ import annotations

import ctypes
import json
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

CONTEXT = 2048
_GGUF_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
}


class Ours:
    def __init__(self, path: Path, cache_dtype: str = "float32", **options: Any) -> None:
        import cpudispatch as cd

        self.set_threads, self._model = cd.set_num_threads, cd.load(path, **options)
        self._chat, self.cache_itemsize = (
            self._model.stateful(cache_dtype=cache_dtype),
            np.dtype(cache_dtype).itemsize,
        )
        self.truncate = self._chat.truncate

    def logits(self, tokens: np.ndarray, *, last: bool = True) -> np.ndarray:
        return self._chat.run(None, {"input_ids": tokens[None]}, last=last)[0][0]

    def weight_bytes(self) -> int:
        """That a step reads."""
        inputs = self._model.get_inputs()
        shapes = {item.name: [n if isinstance(n, int) else 1 for n in item.shape] for item in inputs}
        problems = self._model.problems(shapes | {"attention_mask": [1, 2]})
        return sum(
            n * prod(node.blocks.stored_shape(node.weight_shape)) for node, n in problems if node.blocks
        )


class LlamaCpp:
    cache_itemsize = 2

    def __init__(self, path: Path, *, flash_attention: bool) -> None:
        self._api = api = _llama_cpp()
        options = api.llama_context_default_params()
        options.n_ctx, options.n_batch, options.flash_attn_type = CONTEXT, CONTEXT, int(flash_attention)
        model = api.llama_model_load_from_file(bytes(path), api.llama_model_default_params())
        self._context, self._path = api.llama_init_from_model(model, options), path
        self._words, self._length = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model)), 0
        self._batch = api.llama_batch_init(CONTEXT, 0, 1)

    def set_threads(self, count: int) -> None:
        self._api.llama_set_n_threads(self._context, count, count)

    def truncate(self, length: int) -> None:
        self._api.llama_memory_seq_rm(self._api.llama_get_memory(self._context), 0, length, -1)
        self._length = length

    def logits(self, tokens: np.ndarray, *, last: bool = True) -> np.ndarray:
        batch, count = self._batch, len(tokens)
        batch.n_tokens = count
        for i, token in enumerate(tokens.tolist()):
            batch.token[i], batch.pos[i], batch.logits[i] = (
                token,
                self._length + i,
                not last or i == count - 1,
            )
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, 0
        if status := self._api.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode gave {status}")
        self._length += count
        return np.ctypeslib.as_array(
            self._api.llama_get_logits(self._context), (1 if last else count, self._words)
        )

    def weight_bytes(self) -> int:
        """The embeddings are the last layer too, so a step reads the whole file."""
        return self._path.stat().st_size


def _llama_cpp() -> Any:
    import llama_cpp
    from llama_cpp._logger import set_verbose

    set_verbose(False)
    llama_cpp.llama_backend_init()
    return llama_cpp


def configuration(repository: str) -> dict[str, Any]:
    from huggingface_hub import hf_hub_download

    return json.loads(Path(hf_hub_download(repository, "config.json")).read_text())


def write_gguf(repository: str, path: Path, *, is_pure: bool) -> None:
    """A Llama with tied embeddings, by llama.cpp's own Q4_0. Unless `is_pure`, that leaves those 8 bits.

    It has no tokenizer, since we load none either.
    """
    import gguf
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    config, floats = configuration(repository), path.with_suffix(".floats")
    writer, heads = gguf.GGUFWriter(floats, "llama"), config["num_attention_heads"]
    size = config["hidden_size"] // heads
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(size)
    for name, tensor in load_file(hf_hub_download(repository, "model.safetensors")).items():
        w = tensor.float().numpy()
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, not the halves of a head
            w = w.reshape(-1, 2, size // 2, w.shape[1]).swapaxes(1, 2).reshape(w.shape)
        for theirs, its in _GGUF_NAMES.items():
            name = name.replace(theirs, its)
        writer.add_tensor(name, w)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    api = _llama_cpp()
    options = api.llama_model_quantize_default_params()
    options.ftype, options.pure = api.LLAMA_FTYPE_MOSTLY_Q4_0, is_pure
    status = api.llama_model_quantize(bytes(floats), bytes(path), ctypes.byref(options))
    floats.unlink()
    if status:
        raise RuntimeError(f"llama_model_quantize gave {status}")
