"""`torch.compile` as a user of transformers meets it: half types, caches, state and several graphs."""

import copy
import warnings

import pytest

import cpudispatch as cd
from cpudispatch.dispatch.impl import Impl

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

from cpudispatch.torch import coverage, part  # noqa: E402


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()
    cd.torch.report(clear=True)
    with torch.no_grad():
        yield
    assert not cd.torch.report().refused_calls


@pytest.fixture
def packed(monkeypatch):
    """The type of each weight that was packed."""
    types, pack = [], Impl.pack
    monkeypatch.setattr(
        Impl, "pack", lambda self, w, *a, **k: types.append(w.dtype.name) or pack(self, w, *a, **k)
    )
    return types


def compiled(model, dynamic=None, **options):
    return torch.compile(model, backend="cpudispatch", dynamic=dynamic, options=options)


def close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4, equal_nan=True)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.norm = nn.Embedding(600, 64), nn.LayerNorm(64)
        self.qkv, self.out = nn.Linear(64, 192), nn.Conv1d(64, 64, 3)

    def forward(self, ids):
        x = self.words(ids)
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, 4, 16)).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        return F.gelu(self.out((x + y).mT))


@pytest.mark.parametrize(("name", "autocast"), [("bfloat16", False), ("float16", False), ("bfloat16", True)])
def test_half_types_are_ours_and_no_less_accurate_than_eager(name, autocast, packed):
    dtype, ids = getattr(torch, name), torch.randint(600, (2, 9))
    model = Block() if autocast else Block().to(dtype)
    exact = copy.deepcopy(model).float()(ids)
    with torch.autocast("cpu", dtype, enabled=autocast):
        found, eager = compiled(model)(ids), model(ids)
    assert found.dtype == eager.dtype and (found - exact).norm() <= (eager - exact).norm()
    assert cd.torch.report().in_pytorch == {} and packed == [name, name]


def test_casts_and_jumps_see_rounded_values():
    def function(x):
        y = x.bfloat16() * 3
        return x.half().float(), y.floor(), y.long(), y == 3, y > 0.1, y.topk(3)[0]

    x = torch.cat([torch.tensor([0.3333, 0.0334, 1]), torch.randn(200) * 90])
    torch.testing.assert_close(compiled(function)(x), function(x), rtol=0, atol=0)


def test_half_weights_can_be_quantized_and_their_changes_are_seen():
    layer, x = nn.Linear(64, 64).bfloat16(), torch.randn(3, 64).bfloat16()
    error = (compiled(layer, weight_bits=4)(x) - layer(x)).norm() / layer(x).norm()
    assert 0.01 < error < 0.2
    run = compiled(layer)
    for _ in range(4):
        assert (run(x) - layer(x)).norm() < 0.01 * layer(x).norm()
        layer.weight.data[1] += 1


@pytest.mark.parametrize("freeze", [False, True])
def test_graphs_share_one_packed_copy(freeze, packed):
    layer = nn.Linear(64, 64)
    run = compiled(layer, freeze=freeze)
    for x in (torch.randn(20, 64), torch.randn(1, 64), torch.randn(2, 7, 64)):
        close(run(x), layer(x))
    assert (cd.torch.report().graphs, len(packed)) == (3, 1)
    layer.weight.data[3] += 1  # a graph that comes later must not find the old copy
    close(run(x[None]), layer(x[None]))


def test_models_with_equal_small_weights_share_no_memory():
    first, second, x = nn.LayerNorm(8), nn.LayerNorm(8), torch.randn(2, 8)
    run, other = compiled(first), compiled(second)
    close(run(x), other(x))
    first.weight.data += 1
    close(other(x), second(x))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)
        self.register_buffer("state", torch.zeros(2, 8))

    def forward(self, x):
        self.state = torch.tanh(self.layer(self.state) + x)
        return self.state


@pytest.mark.parametrize("keeps", [list, lambda states: [state.clone() for state in states]])
def test_a_state_that_is_replaced_builds_no_session_for_each_call(keeps, monkeypatch):
    made, session = [], part.Session
    monkeypatch.setattr(part, "Session", lambda *arguments: made.append(1) or session(*arguments))
    model, steps = Recurrent(), torch.randn(140, 2, 8)
    twin = copy.deepcopy(model)
    close(keeps(map(compiled(model), steps)), list(map(twin, steps)))
    assert len(made) <= 3


def attend_to_cache(keys, values, at, x):
    keys.index_copy_(2, at, x)
    values.index_copy_(2, at, x * 2)
    return F.scaled_dot_product_attention(x, keys, values)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_static_cache_is_written_in_place(dtype):
    ours, theirs = ([torch.ones(2, 3, 6, 8, dtype=dtype) for _ in range(2)] for _ in range(2))
    run = compiled(attend_to_cache)
    for at in ([0, 1], [5, 2]):
        arguments, version = (torch.tensor(at), torch.randn(2, 3, 2, 8).to(dtype)), ours[0]._version
        found, expected = run(*ours, *arguments), attend_to_cache(*theirs, *arguments)
        torch.testing.assert_close((found, ours), (expected, theirs), rtol=0, atol=8 * torch.finfo(dtype).eps)
        assert ours[0]._version > version
    report = cd.torch.report()
    assert (report.parts, report.in_pytorch, report.ours["aten.index_copy_.default"]) == (1, {}, 2)
    for at in ([0, 6], [-1, 0]):
        with pytest.raises(IndexError):
            run(*ours, torch.tensor(at), arguments[1])
    cd.torch.report(clear=True)


def test_writes_keep_their_order_and_results_their_own_memory():
    def function(unread, read, returned, strided, at, x):
        before = read * 2
        for cache in (unread, read, strided):
            cache.index_copy_(0, at, x)
        y = returned.index_copy(0, at, x)
        returned.copy_(y)
        return before, y, unread.clone()

    ours, theirs = ([*(torch.ones(4, 3) for _ in range(3)), torch.ones(3, 4).T] for _ in range(2))
    arguments = torch.tensor([2]), torch.randn(1, 3)
    found, expected = compiled(function)(*ours, *arguments), function(*theirs, *arguments)
    close(ours, theirs)
    for cache in ours:
        cache.zero_()
    close(found, expected)


@pytest.mark.parametrize("norm_first", [False, True])
def test_pytorchs_own_transformer_is_ours(norm_first):
    activation = "gelu" if norm_first else "relu"
    layer = nn.TransformerEncoderLayer(
        16, 2, 32, activation=activation, batch_first=True, norm_first=norm_first
    )
    encoder = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False).eval()
    padding, causal = torch.arange(5) >= torch.tensor([[5], [3]]), torch.ones(5, 5).triu(1).bool()

    def function(x):
        if norm_first:
            return encoder(x, causal, padding, False), encoder.layers[0].self_attn(x, x, x, padding)
        return encoder(x), encoder(x, src_key_padding_mask=padding)

    x = torch.randn(2, 5, 16)
    close(compiled(function)(x), function(x))
    report = cd.torch.report()
    assert not any(word in name for name in report.in_pytorch for word in ("attention", "transformer", "mm"))
    assert report.ours["aten._softmax.default"] == 2


def test_a_graph_that_is_mostly_pytorchs_is_said_once(monkeypatch):
    monkeypatch.setattr(coverage, "_has_warned", False)
    x = torch.randn(256, 256)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        compiled(lambda x: (x @ x).lgamma())(x)
        assert not any("stays in PyTorch" in str(each.message) for each in said)
        compiled(lambda x: (x.long() @ x.long()) + 1)(x)
        compiled(lambda x: x.int() @ x.int())(x)
    (message,) = (str(each.message) for each in said if "stays in PyTorch" in str(each.message))
    assert "aten.mm.default" in message


def test_a_traced_graph_comes_from_pytorchs_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    counts, hits = torch._dynamo.utils.counters["aot_autograd"], []
    for first, options in ((9, {}), (12, {}), (9, {"strict": True})):
        torch.compiler.reset()
        model, before = (
            nn.Sequential(nn.Embedding(600, 8), nn.Linear(8, 8), nn.Flatten()),
            counts["autograd_cache_hit"],
        )
        run = compiled(model, dynamic=True, **options)
        for length in (first, 7):
            ids = torch.randint(600, (2, length))
            close(run(ids), model(ids))
        hits.append(counts["autograd_cache_hit"] - before)
    assert hits == [0, 1, 0] and cd.torch.report().in_pytorch == {}


def test_a_float_that_changes_is_not_taken_from_the_cache(monkeypatch, tmp_path):
    def function(x, slope):
        return torch.nn.functional.leaky_relu(x * slope, slope) + slope

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    x, compiled = torch.tensor([-8.0, 1]), torch.compile(function, backend="cpudispatch")
    for slope in (0.5, 0.25, 3.0, 2.0):
        assert torch.equal(compiled(x, slope), function(x, slope))


def test_a_half_value_equals_its_wider_copy():
    def function(x):
        y = x * 1.1
        return y == y.float().amax(1, keepdim=True), y != y.double()

    x = torch.randn(9, 5, dtype=torch.bfloat16)
    torch.testing.assert_close(torch.compile(function, backend="cpudispatch")(x), function(x))
