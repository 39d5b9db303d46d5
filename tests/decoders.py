"""Tiny decoders in the forms that exporters write, and the loop that runs one without `stateful`."""

import numpy as np
from onnx import TensorProto, helper
from onnx_support import Sketch

WORDS, HEADS, KEY_HEADS, SIZE = 50, 4, 2, 16
WIDTH = HEADS * SIZE
MS = "com.microsoft."
FORMS = ["decomposed", "Attention", "MultiHeadAttention", "GroupQueryAttention"]


def declared(name, *shape, dtype="float32"):
    return helper.make_tensor_value_info(
        name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape or None
    )


def finished(s, inputs, outputs):
    """`outputs` maps names to values, which are renamed."""
    names = {value: name for name, value in outputs.items()}
    for node in s.nodes:
        node.input[:], node.output[:] = ([names.get(x, x) for x in own] for own in (node.input, node.output))
    proto = s.model(*outputs)
    proto.graph.input.extend(inputs)
    return proto


def heads_of(s, x, count):
    return s.node("Transpose", s.node("Reshape", x, [0, 0, count, SIZE]), perm=[0, 2, 1, 3])


def merged(s, x):
    return s.node("Reshape", s.node("Transpose", x, perm=[0, 2, 1, 3]), [0, 0, WIDTH])


def length_of(s, x):
    return s.node("Gather", s.node("Shape", x), 1)


def causal_bias(s, dtype):
    total = length_of(s, "attention_mask")
    queries = s.node("Range", s.node("Sub", total, length_of(s, "input_ids")), total, 1)
    is_before = s.node("LessOrEqual", s.node("Range", 0, total, 1), s.node("Unsqueeze", queries, [1]))
    is_real = s.node("Unsqueeze", s.node("Cast", "attention_mask", to=TensorProto.BOOL), [1, 2])
    return s.node("Where", s.node("And", is_before, is_real), np.zeros((), dtype), np.finfo(dtype).min)


def repeated(s, x):
    wide = s.node("Expand", s.node("Unsqueeze", x, [2]), [1, 1, HEADS // KEY_HEADS, 1, 1])
    return s.node(
        "Reshape",
        wide,
        s.node("Concat", s.node("Shape", x, end=1), [HEADS], s.node("Shape", x, start=2), axis=0),
    )


def spelt_out(s, q, k, v, bias, dtype=np.float32):
    scores = s.node("Mul", s.node("MatMul", q, s.node("Transpose", k, perm=[0, 1, 3, 2])), dtype(0.25))
    return merged(s, s.node("MatMul", s.node("Softmax", s.node("Add", scores, bias) if bias else scores), v))


def decoder(form, layers=2, dtype=np.float32, is_staged=False, borrows=False, **options):
    """`is_staged` has a size depend on data. With `borrows`, a last layer reads the cache before it."""
    s, is_grouped = Sketch(opset=23), form == "GroupQueryAttention"
    key_heads = HEADS if form == "MultiHeadAttention" else KEY_HEADS

    def product(x, outputs, inputs=WIDTH):
        return s.node("MatMul", x, (s.normal(inputs, outputs) / inputs**0.5).astype(dtype))

    inputs = [declared("input_ids", "batch", "tokens", dtype="int64")]
    inputs.append(declared("attention_mask", "batch", "total", dtype="int64"))
    x, outputs = s.node("Gather", s.normal(WORDS, WIDTH, dtype=dtype), "input_ids"), {}
    if is_grouped:
        counts = s.node("ReduceSum", "attention_mask", [1], keepdims=0)
        total = s.node("ReduceMax", counts, keepdims=0) if is_staged else length_of(s, "attention_mask")
        sizes = [s.node("Cast", n, to=TensorProto.INT32) for n in (s.node("Sub", counts, 1), total)]
        angles = np.arange(4096)[:, None] * 0.7 ** np.arange(SIZE // 2)
        sizes += [np.cos(angles).astype(dtype), np.sin(angles).astype(dtype)]
        options |= {"num_heads": HEADS, "kv_num_heads": KEY_HEADS, "do_rotary": 1}
    else:
        inputs.append(declared("position_ids", "batch", "tokens", dtype="int64"))
        x = s.node("Add", x, s.node("Gather", s.normal(4096, WIDTH, dtype=dtype), "position_ids"))
        bias = causal_bias(s, dtype)
    for layer in range(layers):
        pasts = [f"past_key_values.{layer}.{part}" for part in ("key", "value")]
        size = "kv_cache_dim" if is_grouped else SIZE
        inputs += [declared(name, "batch", key_heads, "past", size, dtype=dtype) for name in pasts]
        q, k, v = (product(x, count * SIZE) for count in (HEADS, key_heads, key_heads))
        if is_grouped:
            y, k, v = s.node(MS + form, q, k, v, *pasts, *sizes, outputs=3, **options)
        elif form == "MultiHeadAttention":
            y, k, v = s.node(MS + form, q, k, v, "", "", bias, *pasts, outputs=3, num_heads=HEADS)
        elif form == "Attention":
            y, k, v = s.node(
                form, q, k, v, bias, *pasts, outputs=3, q_num_heads=HEADS, kv_num_heads=KEY_HEADS
            )
        else:
            k, v = (
                s.node("Concat", past, heads_of(s, new, KEY_HEADS), axis=-2)
                for past, new in zip(pasts, (k, v), strict=True)
            )
            y = spelt_out(s, heads_of(s, q, HEADS), repeated(s, k), repeated(s, v), bias, dtype)
        x = s.node("Add", x, product(y, WIDTH))
        outputs |= {f"present.{layer}.key": k, f"present.{layer}.value": v}
    if borrows:
        nothing = s.node("Slice", product(x, KEY_HEADS * SIZE), [0], [0], [1])
        y = s.node(MS + form, product(x, WIDTH), nothing, nothing, k, v, *sizes, outputs=3, **options)[0]
        x = s.node("Add", x, y)
    return finished(s, inputs, {"logits": product(x, WORDS)} | outputs)


def merged_decoder():
    """As optimum joins the decoders for the first call and for the others, with cross-attention."""
    s = Sketch()
    weights = [s.node("Identity", s.normal(WIDTH, WIDTH) / 8) for _ in range(6)]
    x = s.node("Gather", s.normal(WORDS, WIDTH), "input_ids")
    parts = [f"0.{side}.{part}" for side in ("decoder", "encoder") for part in ("key", "value")]
    pasts, branches = [f"past_key_values.{part}" for part in parts], {}
    for name in ("else_branch", "then_branch"):
        start = len(s.nodes)
        q, k, v = (heads_of(s, s.node("MatMul", x, w), HEADS) for w in weights[:3])
        if name == "then_branch":
            k, v = (s.node("Concat", past, new, axis=2) for past, new in zip(pasts, (k, v), strict=False))
            empty = helper.make_tensor("empty", TensorProto.FLOAT, (0, HEADS, 1, SIZE), [])
            cross, given = pasts[2:], [s.node("Constant", value=empty) for _ in "kv"]
        else:
            cross = given = [
                heads_of(s, s.node("MatMul", "encoder_hidden_states", w), HEADS) for w in weights[3:5]
            ]
        y = s.node("Add", x, spelt_out(s, q, k, v, None))
        y = s.node("Add", y, spelt_out(s, heads_of(s, y, HEADS), *cross, None))
        results = [declared(value) for value in (s.node("MatMul", y, weights[5]), k, v, *given)]
        branches[name] = helper.make_graph(s.nodes[start:], name, [], results)
        s.nodes[start:] = [
            helper.make_node("Identity", [x], [f"{name}{i}"]) for i in range(len(s.nodes) - start)
        ]
    inputs = [
        declared("input_ids", "batch", "tokens", dtype="int64"),
        declared("use_cache_branch", 1, dtype="bool"),
    ]
    inputs.append(declared("encoder_hidden_states", "batch", "frames", WIDTH))
    inputs += [declared(x, "batch", HEADS, "past" if "decoder" in x else "frames_out", SIZE) for x in pasts]
    results = s.node("If", "use_cache_branch", outputs=5, **branches)
    return finished(
        s, inputs, dict(zip(["logits", *(f"present.{part}" for part in parts)], results, strict=True))
    )


class Loop:
    """Carries the caches of a session by hand. They start with so much `room`."""

    def __init__(self, session, room=0):
        self.session, self.room, self.past, self.mask = session, room, None, None

    def __call__(self, ids, mask=None):
        inputs, ids = {item.name: item for item in self.session.get_inputs()}, np.array(ids)
        caches = [item for name, item in inputs.items() if name.startswith("past")]
        mask = np.ones_like(ids) if mask is None else np.int64(mask)
        if self.past is None:
            dtype = np.float16 if "16" in caches[0].type else np.float32
            self.past = [np.zeros((len(ids), item.shape[1], self.room, SIZE), dtype) for item in caches]
        self.mask = mask if self.mask is None else np.hstack([self.mask, mask])
        positions = np.maximum(self.mask.cumsum(1) - 1, 0)[:, -ids.shape[1] :]
        feed = {"input_ids": ids, "attention_mask": self.mask, "position_ids": positions}
        feed |= {item.name: array for item, array in zip(caches, self.past, strict=True)}
        logits, *self.past = self.session.run(None, {name: feed[name] for name in inputs})
        return logits
