"""An attention node with data, its result in float64, and the error that an implementation is allowed."""

from dataclasses import dataclass
from functools import cached_property

import ml_dtypes
import numpy as np

import cpudispatch as cd

ERROR = 16  # epsilons of the type that is summed in; docs/guarantees.md states both bounds
ROUNDED_ERROR = 2**-12


def random_node(layer, rng, extent, pick):
    """For the fuzzer. `layer` draws what kernels are generated for."""
    types = [("float32", None)] * 6 + [("float64", None), ("float16", None), ("bfloat16", None)]
    dtype, kv_dtype = pick(
        layer, [*types, ("float32", "float16"), ("float64", "float32"), ("float32", "int8")]
    )
    options = {"dtype": dtype, "kv_dtype": kv_dtype, "softcap": pick(layer, [None, None, None, 1.5])}
    mask_dtype, value_size = pick(layer, [None, "bool", dtype]), extent(layer, 80)
    batch = [extent(rng, 3) for _ in range(pick(rng, [0, 1, 1, 2]))]
    heads, groups = extent(rng, 3), [pick(rng, [1, 1, 2, 3])] * 2
    groups[1] = pick(rng, [groups[0]] * 5 + [2])
    heads, queries, keys, size = heads * np.lcm(*groups), extent(rng, 150), extent(rng, 400), extent(rng, 70)

    def some_of(axes):
        return [1 if rng.random() < 0.3 else n for n in axes][
            pick(rng, [0, 0, rng.integers(len(axes) + 1)]) :
        ]

    if mask_dtype:
        options |= {"mask_shape": some_of([*batch, heads, queries, keys]), "mask_dtype": mask_dtype}
    if mask_dtype == "bool" and rng.random() < 0.2:
        options["hidden_score"] = -3.0
    if rng.random() < 0.4:
        options |= {"causal": True, "causal_offset": pick(rng, [0, keys - queries, rng.integers(-20, 20)])}
        options["window"] = pick(layer, [None, 1]) and extent(rng, 200)
    options |= {"key_lengths": pick(rng, [None, None, "padded", "shifted"]), "sinks": rng.random() < 0.2}
    return cd.AttentionNode(
        (*batch, heads, queries, size),
        (*some_of(batch), heads // groups[0], keys, size),
        (*some_of(batch), heads // groups[1], keys, value_size),
        scale=pick(rng, [None, None, -0.7]),
        precision=pick(layer, ["highest", "highest", "high"]),
        zero_hidden_rows=rng.random() < 0.8,
        **options,
    )


@dataclass(frozen=True, eq=False)
class AttentionCase:
    node: object
    operands: list

    @staticmethod
    def random(node, rng):
        operands = [rng.standard_normal(shape).astype(dtype) for shape, dtype, *_ in node.inputs.values()]
        for at, name in enumerate(node.inputs):
            if name == "lengths":
                operands[at] = np.asarray(rng.integers(0, node.keys + 1, node.batch))
            elif name in ("k", "v") and node.kv_dtype == np.int8:
                operands[at] = rng.integers(-127, 128, operands[at].shape, np.int8)
            elif name.endswith("scales"):
                operands[at] /= 64
        if node.mask_shape is not None:
            # Scattered holes, and a run of keys that hides whole blocks.
            is_seen = np.asarray(rng.random(node.mask_shape) < rng.choice([0.5, 0.9, 1]))
            is_seen.reshape(is_seen.shape or 1)[..., slice(*sorted(rng.integers(0, node.keys + 1, 2)))] = (
                False
            )
            additive = np.where(is_seen, operands[-1], -np.inf).astype(node.mask_dtype)
            operands[-1] = is_seen if node.mask_dtype.kind == "b" else additive
        return AttentionCase(node, operands)

    @property
    def dtype(self):
        return self.node.output_dtype

    def prepare(self, impl, place=np.asarray):
        primitive, operands = impl.prepare(), [place(array) for array in self.operands]
        return lambda out=None: primitive(*operands, out=out)

    @cached_property
    def _expected(self):
        """The result, and what its error is a multiple of."""
        node = self.node
        given = {
            name: array.astype("float64") for name, array in zip(node.inputs, self.operands, strict=True)
        }
        q, k, v = (given[name] * given.get(f"{name}_scales", 1) for name in "qkv")
        mask = [given["mask"]] if "mask" in given else []
        if k.ndim > 2:
            k, v = (a.repeat(node.heads // max(a.shape[-3], 1), axis=-3) for a in (k, v))
        scores, largest = node.scale * q @ k.mT, abs(node.scale) * abs(q) @ abs(k).mT
        if node.softcap:
            scores = node.softcap * np.tanh(scores / node.softcap)
        if mask:
            scores = (
                np.where(mask[0], scores, node.hidden_score)
                if node.mask_dtype.kind == "b"
                else scores + mask[0]
            )
        lengths = np.reshape(
            given.get("lengths", node.keys), (*node.batch, 1, 1, 1) if node.key_lengths else ()
        )
        scores = np.where(np.arange(node.keys) < lengths, scores, -np.inf)
        if node.causal:
            offset = node.causal_offset - (node.keys - lengths) * (node.key_lengths == "shifted")
            distances = np.arange(node.queries)[:, None] + offset - np.arange(node.keys)
            scores = np.where((distances < 0) | (distances >= (node.window or np.inf)), -np.inf, scores)
        sinks = given["sinks"][:, None, None] if node.sinks else -np.inf
        with np.errstate(invalid="ignore"):
            top = np.maximum(scores.max(-1, keepdims=True, initial=-np.inf), sinks)
            weights = np.exp(scores - top)
            weights /= weights.sum(-1, keepdims=True) + np.exp(sinks - top)
        y = np.where(top == -np.inf, 0 if node.zero_hidden_rows else np.nan, weights @ v)
        return y, (1 + largest.max(-1, keepdims=True, initial=0)) * (np.nan_to_num(weights) @ abs(v))

    def check(self, impl, y):
        context = f"{impl.family.name} {impl!r} on {self.node!r}"
        assert (y.shape, y.dtype) == (self.node.output_shape, self.dtype), context
        (expected, magnitude), limits = self._expected, ml_dtypes.finfo(self.dtype)
        error = ERROR * np.finfo("float64" if self.dtype == np.float64 else "float32").eps * magnitude
        error += float(limits.eps) / 2 * (abs(expected) + error) + float(limits.smallest_subnormal)
        if impl.arithmetic == "int16":
            q, k, v = (
                np.nan_to_num(array.astype("float64"), posinf=0, neginf=0) for array in self.operands[:3]
            )
            scores = abs(self.node.scale) * np.prod(
                [np.linalg.norm(a, axis=-1).max(initial=0) for a in (q, k)]
            )
            error += ROUNDED_ERROR * (
                scores * abs(v).max(initial=0) + np.linalg.norm(v, axis=-2).max(initial=0)
            )
        y = y.astype("float64")
        wrong = np.argwhere(~((abs(y - expected) <= error) | (np.isnan(y) & np.isnan(expected))))
        if len(wrong):
            first = tuple(wrong[0].tolist())
            raise AssertionError(
                f"{len(wrong)} of {y.size} outputs are wrong, first {y[first]} "
                f"for {expected[first]} at {first}: {context}"
            )
