"""The fuzzer's way in through the one-call functions, which plan for a bucket of sizes and not for a node."""

import math
from contextlib import suppress
from functools import partial
from unittest import mock

import cpudispatch as cd
from cpudispatch.dispatch.runner import Runner
from cpudispatch.functional.buckets import MIN_FLOPS
from cpudispatch.runtime import shortcut


def _convolution(rng, extent, pick):
    """Often with a kernel, or a cropping, that leaves few outputs: smaller sizes of its bucket leave none."""
    rank, groups = pick(rng, [1, 1, 2, 2, 3]), pick(rng, [1, 1, 1, 2, 8])
    inputs, outputs = pick(rng, [1, 1, 8, 16]), pick(rng, [1, 1, 16])
    sizes = [
        pick(rng, [extent(rng, most), most >> rng.integers(3)]) for most in [[1024, 64, 16][rank - 1]] * rank
    ]
    stride, dilation = (pick(rng, [1, 1, 1, 2, 3]) for _ in range(2))
    options = {"channels_last": rng.random() < 0.5, "constant_weights": False, "residual": rng.random() < 0.2}
    batch, channels = pick(rng, [1, 1, 3, 4]), groups * inputs
    shape = (batch, *sizes, channels) if options["channels_last"] else (batch, channels, *sizes)
    if rng.random() < 0.25:
        kernel = rng.integers(1, 5, rank)
        padding = [pick(rng, [0, 1, max(n * stride // 2 - extent(rng, 8), 0)]) for n in sizes]
        weights = (channels, outputs, *kernel)
        return cd.ConvTransposeNode(shape, weights, stride, padding, dilation, groups, **options)
    kernel = [pick(rng, [1, 3, max(n // dilation + 1 - extent(rng, n // 4), 1)]) for n in sizes]
    weights, padding = (groups * outputs, inputs, *kernel), pick(rng, [0, 0, 1, "same"])
    options["padding_mode"] = pick(rng.spawn(1)[0], ["zeros"] * 3 + ["reflect", "replicate", "circular"])
    return cd.ConvNode(shape, weights, stride, padding, dilation, groups, **options)


def _product(rng, extent, pick):
    return cd.GemmNode(extent(rng, 300), pick(rng, [1, 48, 100]), extent(rng, 600))


def _attention(rng, extent, pick):
    queries, keys = ((2, extent(rng, most), 32) for most in (70, 300))
    return cd.AttentionNode(queries, keys, keys, causal=rng.random() < 0.5)


def random_nodes(rng, extent, pick):
    while True:
        with suppress(cd.Error):  # the kernel is larger than the input
            node = pick(rng, [_convolution] * 6 + [_product, _attention])(rng, extent, pick)
            if MIN_FLOPS <= node.flops < 1e7 and math.prod(node.output_shape) < 1e5:
                yield node


def _call(case):
    node = case.node
    if isinstance(node, cd.AttentionNode):
        return cd.attention(*case.operands, causal=node.causal)
    if isinstance(node, cd.GemmNode):
        return cd.matmul(case.x, case.w)
    function = cd.conv_transpose if node.is_transposed else partial(cd.conv, padding_mode=node.padding_mode)
    geometry = node.stride, node.padding, node.dilation, node.groups
    return function(
        case.x, case.w, case.bias, *geometry, channels_last=node.channels_last, residual=case.residual
    )


def run_case(case):
    """The result is held to the bound of the implementation that ran."""
    with (
        mock.patch.object(shortcut, "_MAX_SECONDS", -1),
        mock.patch.object(Runner, "run", autospec=True, side_effect=Runner.run) as run,
    ):
        y = _call(case)
    case.check(run.call_args.args[0].impl, y)
