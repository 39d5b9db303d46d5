"""The odd arguments and sizes of ATen's operators give what they give in eager PyTorch."""

from math import inf, nan

import pytest

import cpudispatch as cd

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

from cpudispatch.torch import operators  # noqa: E402


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()
    cd.torch.report(clear=True)
    with torch.no_grad():
        yield


def check(function, *cases, **options):
    run = torch.compile(function, backend="cpudispatch", **options)
    for x in cases:
        torch.testing.assert_close(run(x), function(x), rtol=1e-4, atol=1e-5, equal_nan=True)


def test_odd_numbers():
    def function(x):
        results = [x.clamp(2, 1), x.div(2, rounding_mode="floor"), x.div(2, rounding_mode=None), x * 1e39]
        for n in (nan, inf, -inf, 0):
            results += [x.clamp(max=n), x.clamp(n, 1), torch.ops.aten.hardtanh(x, -1, n), F.leaky_relu(x, n)]
            results += [x.add(x, alpha=n), x >= n, F.pad(x, (1, 1), value=n), x.masked_fill(x > 0, n)]
        return results

    check(function, torch.tensor([nan, inf, -inf, 0, -2.5, 0.5, 7]))
    assert cd.torch.report().ours["aten.clamp.default"] == 7


def test_numbers_and_sizes_that_the_type_cannot_hold():
    cases = [torch.arange(n).to(torch.int8) for n in (9, 300, 20)]
    check(lambda x: [x + 300, x < 300, x == -200, x < x.shape[0], x * x.shape[0]], *cases, dynamic=True)


def test_empty_tensors():
    def function(x):
        none = x[:, :0]
        return none.sum(1), none.mean(-1), none @ none.T, none.softmax(-1), torch.cat([none, x + 1], -1)

    check(function, torch.randn(3, 4))
    check(lambda x: x[5:].sum(0) + 1, *(torch.randn(n, 3) for n in (8, 5, 6, 3)), dynamic=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x @ x.double(),
        lambda x: torch.addmm(x[0].double(), x, x),
        lambda x: x - (x > 0),
        lambda x: x.clamp(max=1e39),
        lambda x: F.embedding((x > 0).long() - 1, x),
        lambda x: x[(x > 0).long() * 9],
    ],
)
def test_an_invalid_call_raises_what_pytorch_raises(function):
    x = torch.randn(4, 4)
    with pytest.raises((RuntimeError, IndexError)) as eager:
        function(x)
    with pytest.raises(eager.type):
        torch.compile(function, backend="cpudispatch")(x)


def test_adaptive_pools_take_any_size():
    check(nn.AdaptiveAvgPool2d(7), *(torch.randn(1, 3, n, n + n % 2 * 7) for n in (7, 14, 8, 3, 23)))
    assert cd.torch.report().in_pytorch == {} and not cd.torch.report().refused_calls


def test_what_a_later_size_rules_out_runs_in_pytorch(monkeypatch):
    tries, exp = [], operators.OPERATORS["exp"]

    def of_even_rows(call, x):
        tries.append(1)
        operators._require(x.shape[0] % 2 == 0)
        return exp(call, x)

    monkeypatch.setitem(operators.OPERATORS, "exp", of_even_rows)
    layer = nn.Linear(4, 4)
    cases = [torch.randn(n, 4) for n in (6, 7, 8, 7, 7)]
    check(lambda x: F.layer_norm(layer(x).exp(), [4]).view(2 * len(x), 2) * len(x), *cases, dynamic=True)
    assert (cd.torch.report().refused_calls, len(tries)) == (3, 3)
    assert "PyTorch ran: 3" in str(cd.torch.report())
