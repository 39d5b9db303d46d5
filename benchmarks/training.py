"""A step of training, beside eager PyTorch in both layouts and Inductor: `python -m benchmarks.training`.

Each contender has a process of its own, and they take turns. All must give the same first loss.
"""

from __future__ import annotations

import multiprocessing
import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import lru_cache
from time import perf_counter, sleep
from typing import Any

import click
import torch
from torch import nn

MODELS = ("resnet18", "unet", "mobilenet_v2", "minilm")
PEERS = ("eager", "eager last", "inductor")


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256), classes: int = 2) -> None:
        super().__init__()
        self.down = nn.ModuleList(map(self._block, (3, *widths), widths))
        self.grow = nn.ModuleList(nn.ConvTranspose2d(2 * width, width, 2, 2) for width in widths[-2::-1])
        self.up = nn.ModuleList(self._block(2 * width, width) for width in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], classes, 1)

    @staticmethod
    def _block(inputs: int, outputs: int) -> nn.Module:
        layers = [nn.Conv2d(each, outputs, 3, padding=1, bias=False) for each in (inputs, outputs)]
        return nn.Sequential(
            *(part for conv in layers for part in (conv, nn.BatchNorm2d(outputs), nn.ReLU(True)))
        )

    def forward(self, x: Any) -> tuple[Any]:
        skips = [self.down[0](x)]
        for block in self.down[1:]:
            skips.append(block(nn.functional.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for grow, block in zip(self.grow, self.up, strict=True):
            x = block(torch.cat([skips.pop(), grow(x)], 1))
        return (self.head(x),)


def problem(name: str, batch: int) -> tuple[nn.Module, Any, Any]:
    """A model whose first output is its logits, an input and labels."""
    if name == "unet":
        return UNet(), torch.randn(batch // 2, 3, 128, 128), torch.randint(2, (batch // 2, 128, 128))
    import transformers as t

    t.logging.set_verbosity_error()
    t.logging.disable_progress_bar()
    if name == "minilm":
        model = t.AutoModelForSequenceClassification.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
        return model, torch.randint(1000, 30000, (batch, 128)), torch.randint(2, (batch,))
    if name == "resnet18":
        config = t.ResNetConfig(
            depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], layer_type="basic", num_labels=1000
        )
    else:
        config = t.MobileNetV2Config(tf_padding=False, num_labels=1000)
    model = t.AutoModelForImageClassification.from_config(config)
    return model, torch.randn(batch, 3, 224, 224), torch.randint(1000, (batch,))


@lru_cache(maxsize=1)
def prepared(name: str, contender: str, batch: int) -> tuple[Callable[[], float], float]:
    """The step, and its first loss."""
    torch.manual_seed(0)
    model, x, labels = problem(name, batch)
    backend, _, option = contender.partition(" ")
    if option == "last" and x.ndim == 4:
        model, x = (each.to(memory_format=torch.channels_last) for each in (model, x))
    torch.compiler.reset()
    options = {"precision": "high"} if option == "high" else None
    run = (
        model.train()
        if backend == "eager"
        else torch.compile(model.train(), backend=backend, options=options)
    )
    parameters = model.parameters()
    optimiser = (
        torch.optim.AdamW(parameters, 2e-5) if name == "minilm" else torch.optim.SGD(parameters, 1e-3, 0.9)
    )

    def step() -> float:
        optimiser.zero_grad()
        loss = nn.functional.cross_entropy(run(x)[0], labels)
        loss.backward()
        optimiser.step()
        return loss.item()

    return step, step()


def timed(name: str, contender: str, batch: int, threads: int) -> tuple[float, float]:
    """The seconds of one step, and the first loss."""
    torch.set_num_threads(threads)
    step, loss = prepared(name, contender, batch)
    sleep(0.05)  # the last contender's workers stop spinning
    start = perf_counter()
    step()
    return perf_counter() - start, loss


@click.command()
@click.argument("models", nargs=-1, type=click.Choice(MODELS))
@click.option("--peer", "peers", multiple=True, type=click.Choice(PEERS), default=PEERS)
@click.option("--threads", multiple=True, type=int, default=(1, 2))
@click.option("--batch", default=8, help="The U-Net has half as many images.")
@click.option("--rounds", default=5)
def main(
    models: tuple[str, ...], peers: tuple[str, ...], threads: tuple[int, ...], batch: int, rounds: int
) -> None:
    for name in models or MODELS:
        ours = ["cpudispatch", *["cpudispatch high"] * (name == "minilm")]
        others = [peer for peer in peers if (name, peer) != ("minilm", "eager last")]
        with ExitStack() as stack:
            context = multiprocessing.get_context("spawn")
            pools = {each: stack.enter_context(ProcessPoolExecutor(1, context)) for each in (*ours, *others)}
            for count in threads:
                runs = [
                    {
                        each: pool.submit(timed, name, each, batch, count).result()
                        for each, pool in pools.items()
                    }
                    for _ in range(1 + rounds)
                ]
                losses = [loss for _, loss in runs[0].values()]
                if max(losses) > 1.05 * min(losses):  # Inductor's dropout has random numbers of its own
                    raise click.ClickException(f"{name}: the first losses differ: {losses}")
                seconds = {each: statistics.median(run[each][0] for run in runs[1:]) for each in pools}
                times = ", ".join(f"{each} {1e3 * value:.0f} ms" for each, value in seconds.items())
                ratios = ", ".join(f"{min(map(seconds.get, others)) / seconds[each]:.2f}" for each in ours)
                click.echo(f"{name}, {count} thread(s): {times}; times as fast as the best peer: {ratios}")


if __name__ == "__main__":
    main()
