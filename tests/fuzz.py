"""A seeded fuzzer: random nodes, plans, instruction sets, layouts and thread counts against float64.

    python tests/fuzz.py --cases 100000         # a long run
    python tests/fuzz.py --seed 1234 --seeds 1  # one that failed, again
    python tests/fuzz.py --numba                # our Numba families, whose kernels take seconds to compile

A case is one node on one implementation with one plan. Generating a kernel takes as long as twenty cases, so
a seed fixes what kernels are made for (types, filter, outputs, tile), and its nodes differ in the rest.
Where a plan can skip zeros, it is run with and without that, on special values, and must give the same bits.
Each seed ends with a few calls of `cd.conv` and its like.
Every buffer lies against an unmapped page. Seeds run in a child process, so the run goes on after a crash.
"""

import argparse
import collections
import itertools
import math
import multiprocessing
import sys
import time
import traceback
from contextlib import suppress
from dataclasses import fields, replace
from functools import partial
from unittest import mock

import attention_cases
import backward_cases
import fences
import numpy as np
import one_calls
import skipping
from cases import Case, channel_axis, crowded, is_quantized

import cpudispatch as cd
from cpudispatch.dispatch.impl import Impl
from cpudispatch.dispatch.ranking import Ranking, target_for
from cpudispatch.kernels.tile.walks import Skipping
from cpudispatch.machine.cpu import usable_isas
from cpudispatch.runtime import program, shortcut

# (input, weights): how often
TYPES = {
    ("float32", "float32"): 40,
    ("float64", "float64"): 8,
    ("float16", "float16"): 4,
    ("bfloat16", "bfloat16"): 3,
    ("float32", "float16"): 2,
    ("float32", "bfloat16"): 2,
    ("float32", "float64"): 1,
    ("float64", "float32"): 1,
    ("float16", "float32"): 1,
    ("uint8", "float32"): 2,
    ("int16", "float32"): 1,
    ("int32", "float32"): 1,
    ("float32", "int8"): 1,
    ("uint8", "int8"): 6,
    ("int8", "int8"): 3,
    ("uint8", "uint8"): 2,
    ("int8", "uint8"): 1,
    ("int16", "int8"): 1,
    ("int32", "int32"): 1,
    ("int64", "int64"): 1,
    ("complex64", "float32"): 1,
    ("complex128", "complex64"): 1,
}
CLAMPS = ["relu", "relu6", ("clip", -1, 2)]
CURVES = ["sigmoid", "tanh", "silu", "gelu", "hardswish", ("leaky_relu", 0.1)]
ATTENTION_SHARE = 0.1  # of the seeds
BACKWARD_SHARE = 0.15
NODES_PER_SEED = 12
PLANS_PER_FAMILY = 8
CALLS_PER_SEED = 2  # of one-call functions
# The fields of plans that kernels are generated for.
TILE_FIELDS = {"rows", "vectors", "channels", "pixels", "points", "kernel", "tile_rows", "tile_columns"}
TILE_FIELDS |= {"arithmetic", "decode", "step"}
SECONDS_UNTIL_HUNG = 120


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def extent(rng, most):
    """From 1 to `most`, with every order of magnitude as likely. Now and then 0."""
    return 0 if rng.random() < 0.01 else int((most + 1) ** rng.random())


def is_for_splitting(layer, options):
    """Such layers are deeper and wider than most here."""
    return "8" in options["dtype"] and options["weight_dtype"] == "int8" and layer.random() < 0.3


def is_for_skipping(layer, options):
    """Likewise."""
    return options["dtype"] == options["weight_dtype"] in ("float32", "float64") and layer.random() < 0.3


def random_convolution(layer, rng, options, kind):
    rank = pick(layer, [1, 2, 2, 2, 3])
    groups = pick(layer, [1, 1, 1, 1, 2, 3, 1 + extent(layer, 40), 1 + extent(layer, 40)])
    inputs, outputs = extent(rng, 70 // groups), extent(layer, 70 // groups)
    if groups > 1 and layer.random() < 0.6:
        inputs, outputs = 1, pick(layer, [1, 1, 1, 2, 3])
    kernel = layer.choice([[1, 2, 3, 3, 5, 7, 24, 77], [1, 2, 3, 3, 4, 5, 7], [1, 2, 3]][rank - 1], rank)
    kernel = pick(layer, [kernel, kernel, kernel, [1] * rank, [3] * rank])
    stride, dilation = (layer.choice([1, 2, 2, 3, 5], rank) if layer.random() < 0.3 else 1 for _ in range(2))
    if inputs == outputs == 1 and layer.random() < 0.3:  # or dilated depthwise layers would be too rare
        stride, dilation = 1, [1] * (rank - 1) + [2]
    if kind is cd.ConvNode and layer.spawn(1)[0].random() < 0.08:  # or interleaved images would be too rare
        groups, inputs, outputs = pick(layer, [2, 3, 3, 4, 5, 6]), 1, 1
    if kind is cd.ConvTransposeNode and layer.random() < 0.4:  # or phases could too seldom be merged
        stride, dilation, groups = layer.integers(1, 4, rank), 1, 1
        kernel = stride * layer.integers(1, 4, rank)
    elif rank == 2 and layer.random() < 0.04:  # likewise for input phases
        kernel, stride, dilation, groups = layer.integers(3, 6, 2), 2, 1, 1
        inputs, outputs = 64 + extent(rng, 4), 64 + extent(layer, 4)
    if is_for_splitting(layer, options):
        kernel, groups = np.minimum(kernel, 2), 1
        inputs, outputs = pick(rng, [64, 80]), 64 + extent(layer, 20)
    elif is_for_skipping(layer, options):
        kernel, groups = np.minimum(kernel, pick(layer, [1, 2, 3])), pick(layer, [1, 1, 1, 2])
        inputs, outputs = 16 + extent(rng, 150), 32 + extent(layer, 130)
    padding = pick(rng, [0, 1, "same", rng.choice([0, 0, 1, 2, 3, 9 if rank < 3 else 4], (rank, 2))])
    size = [extent(rng, [400, 36, 9][rank - 1]) for _ in range(rank)]
    batch, channels_last = extent(rng, pick(rng, [1, 1, 3, 9])), rng.random() < 0.5
    shape = (batch, *size, groups * inputs) if channels_last else (batch, groups * inputs, *size)
    weights = (groups * outputs, inputs, *kernel)
    if kind is cd.ConvTransposeNode:
        weights = (groups * inputs, outputs, *kernel)
        options["output_padding"] = rng.integers(0, np.maximum(stride, dilation), rank)
    elif "activation" in options:  # a gradient's layer has none, and is padded with zeros
        options["padding_mode"] = pick(rng.spawn(1)[0], ["zeros"] * 6 + ["reflect", "replicate", "circular"])
    options |= {"channels_last": channels_last, "residual": rng.random() < 0.3}
    return kind(shape, weights, stride, padding, dilation, groups, **options)


def random_gemm(layer, rng, options):
    columns, depth = extent(layer, 150), extent(rng, 600)
    if is_for_splitting(layer, options):
        columns, depth = 64 + columns // 4, 144 + depth // 32 * 16
    elif is_for_skipping(layer, options):
        columns, depth = 32 + columns, 32 + depth // 4 * pick(rng, [1, 4])
    options["rhs_dtype"] = options.pop("weight_dtype")
    options["is_rhs_constant"] = options.pop("constant_weights")
    options |= {name: layer.random() < 0.3 for name in ("transpose_a", "transpose_b", "residual")}
    batch = [extent(rng, 3) for _ in range(pick(rng, [0, 0, 1, 2]))]
    return cd.GemmNode(extent(rng, 100), columns, depth, batch=batch, **options)


def random_fully_connected(layer, rng, options):
    shape = [extent(rng, 20), *(extent(rng, most) for most in [40, 6, 6][: rng.integers(1, 4)])]
    weights = (extent(layer, 100), math.prod(shape[1:]))
    return cd.FullyConnectedNode(shape, weights, channels_last=rng.random() < 0.5, **options)


def random_block_product(layer, rng):
    words = [pick(layer, ["int4", "uint4", "uint4", "offset4", "int8", "uint8"])]
    words += [f"block{pick(layer, [16, 32, 32, 32, 48, 64, 128, 256])}"]
    words += pick(layer, [[], ["float16"], ["float32"]]) + pick(
        layer, [[], ["level3"], ["level4"], ["level4"]]
    )
    options = {
        "dtype": pick(layer, ["float32"] * 4 + ["float16", "bfloat16"]),
        "weight_blocks": "_".join(words),
    }
    options["activation"] = pick(rng, [None, pick(rng, CLAMPS), pick(layer, CURVES)])
    if layer.random() < 0.2:
        return random_fully_connected(layer, rng, options)
    options |= {"is_rhs_constant": True, "transpose_b": True, "residual": rng.random() < 0.3}
    depth = pick(rng, [extent(rng, 900), 16 * extent(rng, 60), 128 * extent(rng, 8)])
    return cd.GemmNode(extent(rng, 40), extent(layer, 150), depth, batch=pick(rng, [(), (), (2,)]), **options)


def random_gradient(layer, rng):
    options = {"dtype": pick(layer, ["float32"] * 6 + ["float64", "float64", "float16"])}
    options |= {"weight_dtype": options["dtype"], "constant_weights": layer.random() < 0.5}
    options["precision"] = pick(layer, ["highest", "highest", "high"])
    kind = pick(layer, [cd.ConvNode, cd.ConvNode, cd.ConvTransposeNode])
    return pick(layer, backward_cases.NODES)(random_convolution(layer, rng, options, kind))


def random_node(layer, rng):
    """`layer` draws what the nodes of one seed have in common, and `rng` the rest."""
    if layer.random() < ATTENTION_SHARE:
        return attention_cases.random_node(layer, rng, extent, pick)
    if layer.spawn(1)[0].random() < 0.08:
        return random_block_product(layer, rng)
    if layer.spawn(1)[0].random() < BACKWARD_SHARE:
        return random_gradient(layer, rng)
    shares = np.array(list(TYPES.values()))
    dtype, weight_dtype = list(TYPES)[layer.choice(len(TYPES), p=shares / shares.sum())]
    options = {"dtype": dtype, "weight_dtype": weight_dtype, "constant_weights": layer.random() < 0.6}
    options["precision"] = pick(layer, ["highest", "highest", "high", "medium"])
    if "8" in dtype and "8" in weight_dtype:
        options["output_dtype"] = pick(layer, [None, None, "uint8", "int8"])
    options["activation"] = pick(rng, [None, pick(rng, CLAMPS), pick(layer, CURVES)])
    forward, transposed = (partial(random_convolution, kind=k) for k in (cd.ConvNode, cd.ConvTransposeNode))
    make = pick(layer, [forward] * 6 + [transposed, random_gemm, random_gemm, random_fully_connected])
    return make(layer, rng, options)


def random_nodes(seed, rng):
    for _ in range(20 * NODES_PER_SEED):
        # A kernel may be larger than its input, and a type may lack the activation.
        with suppress(cd.Error):
            node = random_node(np.random.default_rng([seed, 1]), rng)
            if node.flops < 3e6 and math.prod(node.output_shape) < 2e4:
                yield node


def random_quantization(node, rng):
    if not is_quantized(node):
        return {}
    channels = node.output_shape[channel_axis(node)]
    x, w = np.iinfo(node.dtype), np.iinfo(node.weight_dtype)
    choices = {
        "input_zero_point": int(rng.integers(x.min, x.max + 1)),
        "weight_zero_point": rng.integers(w.min, w.max + 1, pick(rng, [None, channels or None])),
        "scale": np.float32(rng.uniform(1e-5, 1e-3, pick(rng, [None, channels]))),
    }
    if node.is_requantized:
        y = np.iinfo(node.output_dtype)
        choices |= {
            f"{name}_zero_point": int(rng.integers(y.min, y.max + 1)) for name in ("output", "residual")
        }
        choices |= {f"{name}_scale": np.float32(rng.uniform(0.01, 0.3)) for name in ("output", "residual")}
    needed = "scale" if node.activation in CURVES else None
    return {name: value for name, value in choices.items() if name == needed or rng.random() < 0.5}


def make_hard_to_round(array, rng):
    """Outliers, equal elements, whose sums reach the limit of int32, and parts that are 0, tiny or huge."""
    if array.size and rng.random() < 0.6:
        axis = rng.integers(array.ndim)
        part = np.moveaxis(array, axis, 0)[rng.integers(array.shape[axis]), ...]
        match rng.integers(4):
            case 0:
                array.flat[rng.integers(array.size, size=3)] *= 1000
            case 1:
                array[...] = pick(rng, [-1, 0.3])
            case _:
                part *= np.float32(pick(rng, [0, 1e-42, 1e-25, 1e-14, 1e15]))


def make_uneven(case, rng):
    """Outliers in pixels, channels and weights, regions of zeros, and channels in other units."""
    x, w, node = case.x, case.w, case.node
    if not (x.size and w.size and all(a.dtype.kind in "fV" and a.dtype != np.float16 for a in (x, w))):
        return

    def box(array):
        ends = [sorted(rng.integers(0, n + 1, 2)) if rng.random() < 0.6 else (0, n) for n in array.shape]
        return tuple(slice(low, high + 1) for low, high in ends)

    factors = [0, 0, 1e-42, 1e-20, 1e-6, 0.02, 50, 1e3, 1e6, 1e12]
    if rng.random() < 0.2 and not node.is_transposed and node.groups == 1:
        units = 10 ** rng.uniform(-5, 5, node.in_channels)
        x[...] = x * (units if node.channels_last else units.reshape(-1, *[1] * node.rank))
        w[...] = w / units.reshape(-1, *[1] * node.rank)
    if rng.random() < 0.2:
        x[x < pick(rng, [0, 2])] = 0
    if rng.random() < 0.4:
        part = box(x)
        x[part] = x[part] * np.float64(pick(rng, factors))
    if rng.random() < 0.4:
        x.flat[rng.integers(x.size, size=2)] = pick(rng, [100, -9999, 1e6, 1e20])
    if rng.random() < 0.15:
        part = pick(rng, [box(w), tuple(rng.integers(w.shape))])
        w[part] = w[part] * np.float64(pick(rng, factors[:-1]))


def random_case(node, rng):
    if isinstance(node, cd.AttentionNode):
        return attention_cases.AttentionCase.random(node, rng)
    if isinstance(node, backward_cases.NODES):
        case = backward_cases.BackwardCase.random(node, rng)
        return case.with_outliers(rng) if rng.random() < 0.5 else case
    case = Case.random(node, rng, has_bias=rng.random() < 0.7, quantization=random_quantization(node, rng))
    if is_quantized(node) and rng.random() < 0.5:
        centre = pick(rng, [case.quantization.get("input_zero_point", 0), np.iinfo(node.dtype).min])
        x = crowded(rng, node.input_shape, node.dtype, centre, spread=pick(rng, [20, 20, 60]))
        case = replace(case, x=x, w=case.w // pick(rng, [1, 2]))  # as with a quantizer's reduced range
    if node.dtype.kind == "f" and not node.blocks and rng.random() < 0.4:
        case = skipping.with_zeros(case, rng, pick(rng, [0.3, 0.6, 0.9, 1]))
    if node.blocks or node.activation in CURVES:
        pass
    elif isinstance(node, cd.ConvNode | cd.ConvTransposeNode) and rng.random() < 0.6:
        make_uneven(case := replace(case, is_uneven=True), rng)
    elif node.may_round:
        make_hard_to_round(case.x, rng)
        make_hard_to_round(case.w, rng)
    if case.x.size and case.x.dtype.kind in "fV" and rng.random() < 0.15:
        # A curve's limit at infinity depends on how its formula is written.
        # Rounding an input turns an infinity into NaN.
        values = [np.nan] if node.activation in CURVES or node.blocks else [np.nan, np.inf, -np.inf]
        case.x.flat[rng.integers(case.x.size)] = pick(rng, values)
    return case


def random_isa(rng):
    """A real instruction set, or the host's code in the vectors and registers of AVX-512 or of Arm."""
    isas = usable_isas()
    if rng.random() < 0.85:
        return pick(rng, [isas[0], pick(rng, isas)])
    wide = replace(isas[0], vector_bytes=64, registers=32, has_vnni=False, has_dotprod=False, has_mmla=False)
    arm = replace(wide, vector_bytes=16, has_dotprod=rng.random() < 0.5, has_mmla=rng.random() < 0.5)
    return pick(rng, [arm, wide, wide])


def mutated(plan, rng):
    """`plan` with some fields drawn anew from all that a tuning file may hold."""
    changes = {}
    for field in fields(plan):
        if rng.random() < 0.3:
            allowed = plan.ALLOWED[field.name]
            reach = pick(rng, [min(len(allowed), 12), min(len(allowed), 12), extent(rng, len(allowed))])
            changes[field.name] = allowed[rng.integers(max(reach, 1))]
    return replace(plan, **changes)


def random_impls(node, isa, tiles, rng, numba):
    """Each family's plans. `tiles` keeps the tile that was first drawn for a family, for the next node."""
    ranking, target = Ranking(node, None), target_for(isa)
    if rng.random() < 0.3:  # with tiny caches, small nodes are cut up as large ones are
        target = replace(target, l1_bytes=pick(rng, [4 << 10, 32 << 10]), l2_bytes=16 << 10)
    for family in ranking.families:
        if bool(family.flags & cd.ImplDescType.numba) != numba or ranking.refusal(family, target) is not None:
            continue
        variants = family.variants(node, target)
        is_first = family not in tiles
        plans = [pick(rng, family.plans(node, target))] if is_first or rng.random() < 0.1 else []
        for _ in range(2 * PLANS_PER_FAMILY):
            plan = pick(rng, variants)
            plan = replace(mutated(plan, rng) if rng.random() < 0.75 else plan, **tiles.get(family, {}))
            if not (plan.fault() or family.validate_plan(node, plan, target)):
                tiles[family] = {name: value for name, value in vars(plan).items() if name in TILE_FIELDS}
                plans.append(plan)
        for plan in list(dict.fromkeys(plans))[:PLANS_PER_FAMILY]:
            yield Impl(node, family, plan, target, 0.0)


def run_case(case, impl, rng):
    at_end = rng.random() < 0.7
    # Small programs would never be shared between threads, or cut into several launches.
    limits = {"_SECONDS_PER_THREAD": 1e-30, "_SECONDS_PER_LAUNCH": pick(rng, [1, 1, 1e-5])}
    with (
        fences.around_own_memory(at_end=at_end),
        mock.patch.multiple(program, **limits),
        mock.patch.object(shortcut, "_MAX_SECONDS", pick(rng, [-1, -1, -1, 1])),
    ):

        def run(case):
            out = fences.empty(case.node.output_shape, case.dtype, at_end=at_end)
            case.prepare(impl, partial(fences.copy, at_end=at_end))(out)
            assert fences.is_untouched_around(out), "it wrote outside the output"
            return out

        with mock.patch.object(Skipping, "record", autospec=True, side_effect=Skipping.record) as skips:
            case.check(impl, run(case))
        if (
            skips.called
            and isinstance(case, Case)
            and case.x.dtype == case.w.dtype in (np.float32, np.float64)
        ):
            special = skipping.with_special_values(skipping.with_zeros(case, rng, rng.random()), rng)
            skipping.assert_same_bits(*skipping.in_both_forms(partial(run, special)), impl)


def cases_of(seed, numba=False):
    """(family name, description, function that runs and checks it) for each case. Sets the thread count."""
    rng = np.random.default_rng(seed)
    isa, tiles = random_isa(rng), {}
    isa = pick(rng, [usable_isas()[0]] * 5 + [isa]) if numba else isa
    for node in itertools.islice(random_nodes(seed, rng), NODES_PER_SEED):
        case, threads = random_case(node, rng), pick(rng, [1, 1, 1, 1, 1, 2, 3, 7])
        cd.set_num_threads(threads)
        for impl in random_impls(node, isa, tiles, rng, numba):
            where = f"{threads} threads, {isa} with {isa.vector_bytes}-byte vectors"
            description = f"{impl.family.name} ({impl.plan}) on {where}: {node!r}"
            yield impl.family.name, description, partial(run_case, case, impl, rng)
    for node in itertools.islice(one_calls.random_nodes(rng, extent, pick), 0 if numba else CALLS_PER_SEED):
        yield "one call", f"one call of {node!r}", partial(one_calls.run_case, random_case(node, rng))


def _work(seeds, numba, pipe):
    """The child's side: announce each seed and case before it starts, and each failure."""
    for seed in seeds:
        pipe.send(("seed", seed))
        for family, description, run in cases_of(seed, numba):
            pipe.send(("case", (family, description)))
            try:
                run()
            except AssertionError as error:
                pipe.send(("failure", str(error)))
            except Exception:
                pipe.send(("failure", f"{description}\n{traceback.format_exc(-3)}"))
    pipe.send(("seed", seeds.stop))


def _events(seeds, numba):
    """What children report about these seeds. A child that dies or hangs is a failure of its last case."""
    while seeds:
        ours, theirs = multiprocessing.Pipe(duplex=False)
        child = multiprocessing.Process(target=_work, args=(seeds, numba, theirs), daemon=True)
        child.start()
        theirs.close()
        last = {"seed": seeds.start}
        try:
            while ours.poll(SECONDS_UNTIL_HUNG):
                kind, value = ours.recv()
                last = {"seed": value} if kind == "seed" else last | {kind: value}
                yield kind, value
        except EOFError:
            child.join()
        finally:
            child.kill()
            child.join()
        if last["seed"] < seeds.stop:
            yield "failure", f"crashed or hung, with status {child.exitcode}: {last.get('case')}"
        seeds = range(last["seed"] + 1, seeds.stop)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, default=1 << 40, help="stop after this many seeds")
    parser.add_argument("--cases", type=int, default=100_000, help="or after this many cases")
    parser.add_argument("--seconds", type=float, default=math.inf, help="or after this time")
    parser.add_argument("--numba", action="store_true", help="the Numba families instead of the others")
    options = parser.parse_args(arguments)

    deadline, seed = time.monotonic() + options.seconds, options.seed
    counts, failed = collections.Counter(), 0
    for kind, value in _events(range(seed, seed + options.seeds), options.numba):
        if kind == "case":
            counts[value[0]] += 1
        elif kind == "failure":
            failed += 1
            print(f"seed {seed}: {value}", flush=True)
        else:
            seed = value
            if counts.total() >= options.cases or time.monotonic() > deadline:
                break
    print(", ".join(f"{family} {count}" for family, count in counts.most_common()))
    print(f"{counts.total()} cases, {failed} failed; the next seed is {seed}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
