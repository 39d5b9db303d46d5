"""Under `torch.compile` every change of a weight is seen, and tensors stay ordinary."""

import copy

import pytest

import cpudispatch as cd

torch = pytest.importorskip("torch")
nn = torch.nn

from cpudispatch.torch import part, weights  # noqa: E402


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()
    cd.torch.report(clear=True)
    with torch.no_grad():
        yield
    assert not cd.torch.report().refused_calls


@pytest.fixture
def sessions(monkeypatch):
    """Has one item for each session that was made."""
    made, session = [], part.Session
    monkeypatch.setattr(part, "Session", lambda *arguments: made.append(1) or session(*arguments))
    return made


def compiled(model, **options):
    return torch.compile(model, backend="cpudispatch", options=options)


def check(run, model, x):
    torch.testing.assert_close(run(x), model(x), rtol=1e-4, atol=1e-4)


def fused_step(layer):
    layer.weight.grad = torch.zeros_like(layer.weight)
    layer.weight.grad[7] = 1
    torch.optim.Adam([layer.weight], lr=1, fused=True).step()


def swap_two(layer):
    row = layer.weight.data[3]
    row[[4, 5]] = row[[5, 4]]


def move_and_write(layer):
    storage = layer.weight.untyped_storage()
    storage.resize_(storage.nbytes() + 4096)
    layer.weight.data[2] += 1


CHANGES = {
    "in place": lambda layer: layer.weight[1, 2].add_(5),
    "through data": lambda layer: layer.weight.data[1].add_(1),
    "sign bit": lambda layer: layer.weight.data.view(torch.int32)[9, 9].bitwise_xor_(-(2**31)),
    "swapped elements": swap_two,
    "fused step": fused_step,
    "new data": lambda layer: setattr(layer.bias, "data", torch.randn(40)),
    "new parameter": lambda layer: setattr(layer, "weight", nn.Parameter(torch.randn(40, 40))),
    "state dict": lambda layer: layer.load_state_dict(nn.Linear(40, 40).state_dict()),
    "assigned": lambda layer: layer.load_state_dict(nn.Linear(40, 40).state_dict(), assign=True),
    "shared": lambda layer: layer.share_memory().weight.data[5].add_(1),
    "converted": lambda layer: layer.half().float().bias.data[5].add_(1),
    "moved": move_and_write,
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_is_seen_and_a_streak_of_them_is_not_planned_for_each(change, sessions):
    layer, x = nn.Linear(40, 40), torch.randn(3, 40)
    run = compiled(layer)
    for _ in range(8):
        check(run, layer, x)
        change(layer)
    assert len(sessions) <= 3


def test_each_folded_tensor_counts_also_under_inference_mode(monkeypatch):
    monkeypatch.setattr(weights, "LIVE_AFTER", 7)
    with torch.inference_mode():
        model, x = nn.Sequential(nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8)).eval(), torch.randn(1, 4, 9, 9)
        run = compiled(model)
        check(run, model, x)
        for tensor in [t for t in model.state_dict().values() if t.ndim] * 2:
            tensor.view(-1)[3] += 1
            check(run, model, x)


def test_weights_that_have_settled_are_packed_again(monkeypatch, sessions):
    monkeypatch.setattr(weights, "PATIENCE", 4)
    layer, x = nn.Linear(40, 40), torch.randn(3, 40)
    run = compiled(layer)
    for turn in range(40):
        if turn < 20 or turn == 35:
            layer.weight.data[1] += 1
        check(run, layer, x)
        if turn in (19, 34):
            assert len(sessions) == (3 if turn == 19 else 4)


class Memory(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(500, 40)
        self.register_buffer("slots", torch.zeros(6, 40))

    def forward(self, at):
        self.slots.index_copy_(0, at, self.words(at))
        return self.words(at) @ self.slots.T


@pytest.mark.parametrize("freeze", [False, True])
def test_tables_and_what_the_model_writes_are_read_where_they_lie(freeze, sessions):
    with torch.inference_mode():
        model = Memory()
        twin, run = copy.deepcopy(model), compiled(model, freeze=freeze)
        for at in range(6):
            model.words.weight[at] = twin.words.weight[at] = at + 1
            check(run, twin, torch.tensor([at]))
    assert len(sessions) == cd.torch.report().parts


@pytest.mark.parametrize("by_inductor", [False, True])
def test_frozen_weights_are_not_hashed_and_may_still_move(by_inductor, monkeypatch):
    layer, x = nn.Linear(40, 40), torch.randn(3, 40)
    with monkeypatch.context() as patch, torch._inductor.config.patch(freezing=by_inductor):
        patch.setattr(weights, "Fingerprinter", None)
        run = compiled(layer) if by_inductor else compiled(layer, freeze=True)
        for move in (id, nn.Module.share_memory, lambda layer: layer.double().float()):
            move(layer)
            check(run, layer, x)
    run = compiled(layer)  # the promise is over
    for _ in range(2):
        check(run, layer, x)
        layer.weight.data[1] += 1


@pytest.mark.parametrize("freeze", [False, True])
def test_a_freed_weight_is_an_error_until_it_is_back(freeze):
    layer, x = nn.Linear(40, 40), torch.randn(3, 40)
    run, kept = compiled(layer, freeze=freeze), layer.weight.clone()
    check(run, layer, x)
    layer.weight.untyped_storage().resize_(0)
    with pytest.raises(cd.Error, match="freed"):
        run(x)
    layer.weight.untyped_storage().resize_(kept.nbytes)
    layer.weight.copy_(kept)
    check(run, layer, x)


@pytest.mark.parametrize("shape", [(3, 40), (2, 3, 40)])
def test_results_and_inputs_are_ordinary_tensors(shape):
    x = torch.randn(shape)
    y = compiled(nn.Linear(40, 40))(x)
    x.resize_(1000)
    assert y._base is None and y.untyped_storage().resizable()
    with torch.enable_grad():
        trainable = torch.ones(40, requires_grad=True)
        y += trainable
        y.sum().backward()
    assert trainable.grad[0] == y.numel() // 40
