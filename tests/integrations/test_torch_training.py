"""Training under `torch.compile(model, backend="cpudispatch")`, against eager PyTorch."""

import copy
import logging
import os
import sys

import pytest
from samples import finish, start_python

import cpudispatch as cd

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()
    cd.torch.report(clear=True)
    yield
    assert not cd.torch.report().refused_calls


def twins(model, **options):
    """The model, a copy of it, and that copy compiled."""
    twin = copy.deepcopy(model)
    return model, twin, torch.compile(twin, backend="cpudispatch", **options)


def one_pass(model, run, x):
    """All that a forward and a backward pass give. Gradients add up from call to call."""
    x = x.clone().requires_grad_(x.is_floating_point())
    torch.manual_seed(1)
    y = run(x)
    y.backward(torch.randn(y.shape, dtype=y.dtype))
    gradients = {name: each.grad for name, each in model.named_parameters()}
    return {
        "y": y,
        "strides": torch.tensor(y.stride()),
        "dx": x.grad,
        **gradients,
        **dict(model.named_buffers()),
    }


def check(model, *inputs, in_pytorch=(), **options):
    model, twin, compiled = twins(model, **options)
    for x in inputs:
        found, expected = one_pass(twin, compiled, x), one_pass(model, model, x)
        tolerance = 1e-9 if expected["y"].dtype == torch.float64 else 2e-4
        torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)
    assert {name.split(".")[1] for name in cd.torch.report().in_pytorch} <= set(in_pytorch)


class Image(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)
        )
        self.block = nn.Sequential(nn.Conv2d(8, 8, 3, 1, 1, groups=8), nn.BatchNorm2d(8).eval(), nn.ReLU6())
        self.up = nn.Sequential(
            nn.ConvTranspose2d(16, 8, 2, 2), nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 8, 1)
        )

    def forward(self, x):
        x = self.stem(x)
        y = self.up(torch.cat([x + self.block(x), x], 1))
        return y + F.interpolate(x, scale_factor=2, mode="bilinear") * y.mean((2, 3), keepdim=True)


POOLS = ("max_pool2d_with_indices", "max_pool2d_with_indices_backward", "interpolate_backward")


def test_a_network_of_images_at_changing_sizes():
    sizes = [(2, 3, 16, 16), (3, 3, 20, 24), (5, 3, 28, 12)]
    check(Image(), *map(torch.randn, sizes), in_pytorch=POOLS)


def test_saved_images_have_channels_last_and_hooks_see_them():
    model, saved = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 1)), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        y = torch.compile(model, backend="cpudispatch")(torch.randn(2, 3, 6, 6))
    images = [x for x in saved if x.shape == (2, 8, 4, 4)]
    assert [x.stride(1) for x in images] == [1] and y.is_contiguous()  # the ReLU's result is made again
    y.sum().backward()
    assert cd.torch.report().parts == 2


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.heads = nn.Embedding(20, 16), nn.Linear(16, 48)
        self.tail = nn.Sequential(
            nn.Dropout(0.3), nn.LayerNorm(16), nn.Linear(16, 9), nn.GELU(), nn.LogSoftmax(-1)
        )

    def forward(self, tokens):
        x = self.words(tokens)
        q, k, v = (each.unflatten(2, (2, 8)).transpose(1, 2) for each in self.heads(x).chunk(3, 2))
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        y = F.scaled_dot_product_attention(y, k, v, (tokens > 9)[:, None, :, None], dropout_p=0.2)
        return self.tail(x + y.transpose(1, 2).flatten(2))[:, 0]


def test_a_transformer_drops_what_eager_drops():
    others = ("bernoulli", "empty", "embedding_dense_backward")
    check(Text(), torch.randint(20, (3, 5)), torch.randint(20, (3, 5)), in_pytorch=others)
    assert cd.torch.report().parts == 2


def test_dropout_of_channels_last_drops_what_eager_drops():
    model, last = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Dropout()), {"memory_format": torch.channels_last}
    check(model.to(**last), torch.randn(2, 3, 6, 6).to(**last), in_pytorch=("bernoulli", "empty"))


def test_dropout_of_a_broadcast_view_drops_what_eager_drops():
    def drop(x):
        return F.dropout(x.mT[:, None].expand(4, 3, 5))

    x, compiled = torch.randn(5, 4), torch.compile(drop, backend="cpudispatch")
    torch.testing.assert_close(one_pass(nn.Module(), compiled, x), one_pass(nn.Module(), drop, x))


def test_interpolation_under_a_function_transform():
    slope = torch.func.grad(lambda x: F.interpolate(x, scale_factor=2.0).tanh().sum())
    x, compiled = torch.randn(2, 3, 4, 4), torch.compile(slope, backend="cpudispatch")
    torch.testing.assert_close(one_pass(nn.Module(), compiled, x), one_pass(nn.Module(), slope, x))


class Branches(nn.ModuleList):
    def forward(self, x):
        return torch.cat([branch(x).flatten() for branch in self])


def test_each_backward_form_in_float64():
    curves = [nn.Sigmoid(), nn.Tanh(), nn.LeakyReLU(), nn.Hardswish(), nn.Hardtanh(-3, 3), nn.GELU("tanh")]
    norms = [nn.BatchNorm1d(4, affine=False, track_running_stats=False), nn.LayerNorm((4, 9), bias=False)]
    norms += [nn.GroupNorm(4, 4, affine=False), nn.BatchNorm1d(4, momentum=0.5), nn.Softmax(1)]
    layers = [
        nn.Conv1d(4, 6, 2, 3, 2, 2, 2),
        nn.ConvTranspose1d(4, 2, 3, 2, 1, 1),
        nn.Conv1d(4, 1, 1, bias=False),
    ]
    layers[0].weight.requires_grad_(False)
    x = torch.randn(3, 4, 9, dtype=torch.float64) * 3
    x[0, 0, :3] = torch.tensor([-3, 0, 3])
    check(Branches(curves + norms + layers).double(), x)


def test_a_pool_across_channels():
    pools = ("max_pool3d_with_indices", "max_pool3d_with_indices_backward")
    check(nn.Sequential(nn.Conv2d(3, 8, 3), nn.MaxPool3d(2)), torch.randn(2, 3, 6, 6), in_pytorch=pools)


def test_the_gradient_of_a_maximum_finds_it_in_half_precision():
    x = torch.randn(60, 16, dtype=torch.bfloat16, requires_grad=True)
    torch.compile(lambda x: F.gelu(x * 1.1).amax(1) * 2, backend="cpudispatch")(x).sum().backward()
    rows = torch.arange(60), x.argmax(1)
    assert x.grad.isfinite().all() and (x.grad[rows] > 0).all()


def test_batch_statistics_far_from_zero():
    model, twin, compiled = twins(nn.BatchNorm2d(5))
    x = torch.randn(4, 5, 13, 11) + 1e4
    torch.testing.assert_close(compiled(x), model.double()(x.double()).float(), rtol=0, atol=2e-3)
    torch.testing.assert_close(twin.running_var, model.running_var.float(), rtol=1e-4, atol=0)


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return torch.utils.checkpoint.checkpoint(super().forward, x, use_reentrant=False)


def test_checkpoints_hooks_and_a_retained_graph():
    model = Checkpointed(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Dropout(), nn.Conv2d(8, 4, 1))
    model, twin, compiled = twins(model)
    x, found = torch.randn(2, 3, 6, 6), []
    for module, run in ((model, model), (twin, compiled)):
        module[0].weight.register_hook(lambda gradient: 3 * gradient)
        module[3].register_forward_hook(lambda layer, inputs, y: y + 1)
        for passes in (1, 2):
            torch.manual_seed(passes)
            loss = run(x).square().sum()
            for left in reversed(range(passes)):
                loss.backward(retain_graph=left > 0)
        found.append([each.grad for each in module.parameters()])
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-3)
    assert cd.torch.report().ours["aten.convolution_backward.default"] == 2


def small_network():
    layers = [nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3, padding=1)]
    return nn.Sequential(*layers, nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(256, 10))


def test_it_learns_the_digits_as_eager_does():
    digits = pytest.importorskip("sklearn.datasets").load_digits()
    x, labels = torch.tensor(digits.images / 16, dtype=torch.float32)[:, None], torch.tensor(digits.target)
    order, (model, twin, compiled), losses, accuracies = (
        torch.randperm(len(x)),
        twins(small_network()),
        [],
        [],
    )
    for module, run in ((model, model), (twin, compiled)):
        optimiser = torch.optim.SGD(module.parameters(), 0.03, 0.9)
        losses.append([])
        for batch in 3 * order[:1472].split(64):
            optimiser.zero_grad()
            losses[-1].append(F.cross_entropy(run(x[batch]), labels[batch]))
            losses[-1][-1].backward()
            optimiser.step()
        accuracies.append((module.eval()(x[order[1472:]]).argmax(1) == labels[order[1472:]]).float().mean())
    torch.testing.assert_close(losses[1][:10], losses[0][:10], rtol=1e-3, atol=0)
    assert accuracies[1] >= max(0.95, accuracies[0] - 0.01)


class Chain(nn.Sequential):
    def forward(self, x):  # under DistributedDataParallel, Dynamo only enters a user's own code
        return super().forward(x)


def train_as_rank(rank, store):
    logging.disable(logging.WARNING)  # Dynamo remarks on the profiler's calls in DistributedDataParallel
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    # The last layer fills a bucket, so PyTorch cuts the graph there.
    model, x = Chain(*small_network(), nn.Linear(10, 1 << 15)), torch.randn(2, 2, 4, 1, 8, 8)
    parallel = nn.parallel.DistributedDataParallel(copy.deepcopy(model), bucket_cap_mb=1)
    compiled = torch.compile(parallel, backend="cpudispatch")
    for shards in x:
        compiled(shards[rank]).square().mean().backward()
        sum(model(shard).square().mean() / 2 for shard in shards).backward()
        torch.testing.assert_close(*([each.grad for each in m.parameters()] for m in (parallel, model)))
    print(cd.torch.report().graphs, cd.torch.report().ours["aten.convolution_backward.default"])
    torch.distributed.destroy_process_group()


@pytest.mark.skipif(
    sys.platform != "linux" or not torch.distributed.is_available(), reason="needs gloo on lo"
)
def test_two_processes_average_their_gradients(tmp_path):
    code = f"import sys; sys.path.append({os.path.dirname(__file__)!r}); from test_torch_training import *; "
    store, variables = str(tmp_path / "store"), {"GLOO_SOCKET_IFNAME": "lo"}
    ranks = [start_python(f"{code}train_as_rank({rank}, {store!r})", **variables) for rank in range(2)]
    try:
        assert [finish(rank).split() for rank in ranks] == [["4", "2"]] * 2
    finally:
        ranks[1].kill()
