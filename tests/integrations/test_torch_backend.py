"""`torch.compile(model, backend="cpudispatch")`, against eager PyTorch."""

import gc
import weakref

import pytest

import cpudispatch as cd
from cpudispatch.graph import session

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()
    cd.torch.report(clear=True)
    with torch.no_grad():
        yield
    assert not cd.torch.report().refused_calls


def compiled(model, **options):
    return torch.compile(model, backend="cpudispatch", **options)


def check(model, *inputs, run=None):
    found, expected = (compiled(model) if run is None else run)(*inputs), model(*inputs)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    return found


class Image(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)
        )
        self.block = nn.Sequential(
            nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.Hardswish(), nn.Conv2d(8, 8, 1)
        )
        self.up = nn.Sequential(nn.ConvTranspose2d(16, 4, 2, 2), nn.GroupNorm(2, 4), nn.SiLU())
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5), nn.LogSoftmax(1))
        self.stem[1].running_mean.normal_()

    def forward(self, x):
        x = self.stem(x)
        y = F.relu6(x + self.block(x))
        return self.head(y), F.avg_pool2d(self.up(torch.cat([x, y], 1)), 3, 1, 1)


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(50, 32), nn.Embedding(100, 32)
        self.norm, self.rms, self.qkv, self.out = (
            nn.LayerNorm(32),
            nn.RMSNorm(32),
            nn.Linear(32, 96),
            nn.Linear(32, 32),
        )

    def forward(self, ids):
        x = self.words(ids) + self.places(torch.arange(ids.shape[1]))
        q, k, v = (part.unflatten(2, (4, 8)).transpose(1, 2) for part in self.qkv(self.norm(x)).chunk(3, -1))
        mask = (ids > 0)[:, None, None, :]
        spelt = (q @ k.mT / 3).masked_fill(~mask, -1e9).softmax(-1) @ v
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True) + spelt
        return self.rms(x + F.gelu(self.out(y.transpose(1, 2).flatten(2)), approximate="tanh"))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_an_image_model_is_all_ours_and_keeps_its_layout(layout):
    model, x = Image().eval(), torch.randn(2, 3, 20, 28).contiguous(memory_format=layout)
    assert check(model, x)[1].stride() == model(x)[1].stride()
    report = cd.torch.report()
    assert (report.in_pytorch, report.ours["aten.convolution.default"]) == ({}, 4)


@pytest.mark.parametrize(
    ("kind", "draw"),
    [
        (Text, lambda n: torch.randint(50, (n % 3 + 2, n))),
        (Image, lambda n: torch.randn(2, 3, 4 * n, 4 * n + 8)),
    ],
)
def test_sizes_stay_symbolic(kind, draw, monkeypatch):
    traces, trace = [], session.TracedGraph
    monkeypatch.setattr(session, "TracedGraph", lambda *arguments: traces.append(1) or trace(*arguments))
    model = kind().eval()
    run = compiled(model, dynamic=True)
    for size in (9, 7, 13, 21, 10):
        check(model, draw(size), run=run)
    report = cd.torch.report()
    assert (report.graphs, report.parts, report.in_pytorch, len(traces)) == (1, 1, {}, 1)


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_interpolation(mode):
    check(lambda x: F.interpolate(x, scale_factor=1.5, mode=mode), torch.randn(1, 3, 6, 8))
    assert cd.torch.report().in_pytorch == {}


def test_an_operator_that_we_lack_runs_between_our_parts():
    layer = nn.Linear(6, 6)
    check(lambda x: layer(torch.lgamma(layer(x).abs() + 1)).half().relu().float() * 2, torch.randn(4, 6))
    assert cd.torch.report().parts >= 2 and "1 aten.lgamma.default" in str(cd.torch.report())


def test_modules_of_one_class_keep_their_own_weights_and_let_go_of_them():
    first, second, x = Text().eval(), Text().eval(), torch.randint(50, (2, 5))
    for model in (first, second, first, second):
        check(model, x)
    storage = weakref.ref(second.qkv.weight.untyped_storage())
    del second, model
    gc.collect()
    assert storage() is None


def test_views_and_changed_inputs_behave_as_in_eager_mode():
    def function(x, y):
        y.add_(x.t().exp())
        z = x * 2
        return x[1:, ::2], z, z.t()[1]

    x, y = torch.randn(4, 6), torch.zeros(6, 4)
    view, z, row = compiled(function)(x, y)
    torch.testing.assert_close((view, y, row), (x[1:, ::2], x.t().exp(), x[:, 1] * 2))
    assert view.data_ptr() == x[1:].data_ptr() and row.data_ptr() == z[:, 1].data_ptr()


def test_the_precision_of_products_is_honoured(monkeypatch):
    seen, select = set(), session.Options.select
    monkeypatch.setattr(
        session.Options, "select", lambda self, node: seen.add(self.precision) or select(self, node)
    )
    run, x = compiled(nn.Linear(256, 256)), torch.randn(64, 256)
    exact = run(x)
    try:
        torch.set_float32_matmul_precision("high")
        assert (run(x) - exact).norm() < 2e-3 * exact.norm()
    finally:
        torch.set_float32_matmul_precision("highest")
    assert seen == {"highest", "high"} and torch.equal(run(x), exact)


def test_inference_mode_and_options():
    with torch.inference_mode():
        model = Text().eval()
        check(model, torch.randint(50, (1, 4)), run=compiled(model, options={"strict": True}))
    with pytest.raises(Exception, match="no option 'speed'"):
        compiled(lambda x: x + 1, options={"speed": 11})(torch.ones(2))


def test_parameters_are_accepted_outside_the_back_end():
    layer, x = nn.Linear(5, 3), torch.randn(2, 5)
    torch.testing.assert_close(torch.as_tensor(cd.linear(x, layer.weight, layer.bias)), layer(x))
