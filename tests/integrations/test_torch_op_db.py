"""PyTorch's own sample inputs, through the back end and eagerly. Every operator that we claim must run."""

from functools import cache
from itertools import islice

import pytest

import cpudispatch as cd

torch = pytest.importorskip("torch")
pytest.importorskip("expecttest")  # for PyTorch's test package

from torch.utils import _pytree as pytree  # noqa: E402

from cpudispatch.torch.gradients import TRAINING  # noqa: E402
from cpudispatch.torch.operators import OPERATORS  # noqa: E402

# Names in `op_db`, without "nn.functional.". The default run takes the gradients of the first group only.
WITH_GRADIENTS = """
    relu hardtanh leaky_relu hardsigmoid hardswish sigmoid tanh silu gelu softmax log_softmax narrow select
    conv2d batch_norm instance_norm _native_batch_norm_legit group_norm layer_norm
""".split()
OTHERS = """
    view reshape squeeze unsqueeze clone double expand permute transpose t cat repeat flip roll pixel_shuffle
    pixel_unshuffle tril triu embedding index_select gather index_copy topk pad.constant pad.reflect
    pad.replicate full scalar_tensor arange __getitem__ interpolate.nearest exp expm1 log sqrt erf floor ceil
    neg abs sign sin cos rsqrt reciprocal prelu elu celu softplus mish logsigmoid glu threshold hardshrink
    softshrink clamp add sub mul maximum minimum div.no_rounding_mode square eq ne lt le gt ge logical_and
    logical_or logical_not bitwise_and bitwise_or bitwise_not where mean sum amax amin cumsum mm bmm addmm
    max_pool2d avg_pool2d adaptive_avg_pool2d _safe_softmax.default
""".split()
aten, F = torch.ops.aten, torch.nn.functional
# For what no sample leads to: a function, and the shapes of its inputs.
OWN_CASES = {
    "alias": (lambda x: aten.alias(x.detach()), [(2, 3)]),
    "constant": (lambda x: x + torch.tensor([1.0, 2, 3]), [(2, 3)]),
    "conversion": (lambda x: torch.ops.prims.convert_element_type(x, torch.float64), [(2, 3)]),
    "copy": (lambda x, y: x.clone().copy_(y), [(2, 3), (3,)]),
    "unsafe view": (lambda x: aten._unsafe_view(x, [6]), [(2, 3)]),
    "attention": (F.scaled_dot_product_attention, [(1, 2, 3, 8)] * 3),
    "cache": (lambda x, y: x.index_copy_(0, torch.arange(2), y), [(4, 3), (2, 3)]),
    "frozen norm": (lambda x, mean: F.batch_norm(x, mean, mean.abs()), [(2, 3, 4), (3,)]),
    "linear": (F.linear, [(2, 3), (4, 3), (4,)]),
    "pools": (lambda x: (F.max_pool2d(x, 2), F.avg_pool2d(x, 2)), [(1, 2, 4, 4)]),
    "instance norm": (
        lambda x: (F.instance_norm(x), aten._native_batch_norm_legit(x, None, None, True, 0.1, 1e-5)),
        [(2, 3, 4)],
    ),
    "dropout": (lambda dy, x: aten.native_dropout_backward(dy, x > 0, 2.0), [(2, 3)] * 2),
    "reflection": (
        lambda x: [F.pad(x[(0,) * (3 - n)], [1, 2] * n, "reflect") for n in (1, 2, 3)],
        [(2, 2, 3, 3, 3)],
    ),
    "replication": (
        lambda x: [F.pad(x[(0,) * (3 - n)], [1, 2] * n, "replicate") for n in (1, 2, 3)],
        [(2, 2, 3, 3, 3)],
    ),
}


@cache
def op_infos():
    """Imported late, since it takes seconds and changes the default settings of Hypothesis."""
    from torch.testing._internal.common_methods_invocations import op_db

    return {
        info.full_name.removeprefix("nn.functional.").removeprefix("torch.ops.aten."): info for info in op_db
    }


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    cd.torch.report(clear=True)


def cases_of(name, dtype, *, gradients=False):
    """Each is a name, a function of tensors, and those."""
    info = op_infos()[name]
    for number, sample in enumerate(info.sample_inputs("cpu", dtype, requires_grad=gradients)):
        leaves, tree = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))

        def function(*tensors, leaves=leaves, tree=tree):
            given = iter(tensors)
            x, args, kwargs = pytree.tree_unflatten(
                [next(given) if torch.is_tensor(x) else x for x in leaves], tree
            )
            return info.op(x, *args, **kwargs)

        yield f"{name} {number}", function, list(filter(torch.is_tensor, leaves))


def outcomes(function, groups):
    """For each case its results, its inputs afterwards, and their gradients."""
    groups = [[x.detach().clone().requires_grad_(x.requires_grad) for x in group] for group in groups]
    results, draw = function(groups), torch.Generator().manual_seed(0)
    if ys := [y for y in pytree.tree_leaves(results) if y.requires_grad]:
        torch.autograd.backward(ys, [torch.randn(y.shape, generator=draw).to(y.dtype) for y in ys])
    gradients = [[torch.zeros_like(x) if x.grad is None else x.grad for x in group] for group in groups]
    return list(zip(results, groups, gradients, strict=True))


def check(cases, tolerance=1e-4):
    """All in one graph, which is much quicker. Results are cloned, since PyTorch would make the views."""
    names, functions, groups = zip(*cases, strict=True)

    def run_all(groups):
        results = (function(*group) for function, group in zip(functions, groups, strict=True))
        return [[y.clone() for y in pytree.tree_leaves(each)] for each in results]

    torch.compiler.reset()
    torch.compiler.allow_in_graph(run_all)
    compiled = torch.compile(
        lambda groups: run_all(groups), backend="cpudispatch", fullgraph=True, dynamic=False
    )
    for name, found, expected in zip(
        names, outcomes(compiled, groups), outcomes(run_all, groups), strict=True
    ):
        # Half types and integers have equal elements, and which of them `topk` takes is not defined.
        if name.startswith("topk") and expected[0][0].dtype not in (torch.float32, torch.float64):
            found, expected = found[0][0], expected[0][0]
        largest = [
            x.nan_to_num(0, 0, 0).abs().max().item()
            for x in pytree.tree_leaves(expected)
            if x.is_floating_point() and x.numel()
        ]
        limits = {"rtol": tolerance, "atol": tolerance * max(largest, default=0) / 10}
        torch.testing.assert_close(
            found, expected, **limits, equal_nan=True, msg=lambda text, name=name: f"{name}: {text}"
        )


def one_case(name, **keywords):
    """Of the first samples, the one with the most axes that is not empty."""
    dtype = torch.bool if name.startswith("bitwise") else torch.float32
    cases = [case for case in islice(cases_of(name, dtype, **keywords), 8) if all(x.numel() for x in case[2])]
    return max(cases, key=lambda case: sum(x.ndim for x in case[2]))


def test_every_operator_that_we_claim_runs_and_agrees():
    own = [(name, function, list(map(torch.randn, shapes))) for name, (function, shapes) in OWN_CASES.items()]
    check([*map(one_case, OTHERS), *own])
    check([one_case(name, gradients=True) for name in WITH_GRADIENTS])
    report = cd.torch.report()
    assert not report.refused_calls
    missing = (OPERATORS | TRAINING).keys() - {name.split(".")[1] for name in report.ours}
    assert not missing, f"no case runs {sorted(missing)}"


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["float32", "gradients", "float64", "bfloat16", "float16", "int64", "bool"])
@pytest.mark.parametrize(
    "name", [*WITH_GRADIENTS, *OTHERS, "conv1d", "conv3d", "conv_transpose2d", "linear", "matmul"]
)
def test_all_samples(name, kind):
    info, dtype = op_infos()[name], getattr(torch, kind, torch.float32)
    if not info.supports_dtype(dtype, "cpu") or (kind == "gradients" and not info.supports_autograd):
        pytest.skip("PyTorch has no such samples")
    cases = list(cases_of(name, dtype, gradients=kind == "gradients"))
    for start in range(0, len(cases), 50):
        check(cases[start : start + 50], {"bfloat16": 5e-2, "float16": 1e-2}.get(kind, 1e-4))
