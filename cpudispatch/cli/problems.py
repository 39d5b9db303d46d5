"""The PROBLEM argument of `explain`, `bench` and `tune`, and the options that shape it."""

import os
import re
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from functools import wraps
from typing import Any

import click

from ..base.precision import HIGHEST, PRECISIONS, as_precision, using
from ..errors import ArgumentError
from ..machine.threads import MAX_THREADS, set_num_threads
from ..problem import ChainNode, ConvBackward, Node, networks
from ..problem.descriptor import parse_problem
from .kernels import kernels_option

HELP = f"""A PROBLEM is a oneDNN descriptor (mb1_ic64oc64_ih56oh56kh3ph1, mb8ic512oc100, 128x768:768x3072; put
deconv: before a transposed convolution, and backward_data: or backward_weights: before a layer for a
gradient), a network ({", ".join(networks.NAMES)}), a .onnx model or a log."""

precision_option = click.option(
    "--precision", type=click.Choice(PRECISIONS), help="The error that float32 products may have."
)
shape_option = click.option(
    "--shape", multiple=True, metavar="NAME=1x3x224x224", help="The shape of a model's input."
)
_OPTIONS = (
    click.option("--dtype", help="The input's type.  [default: float32]"),
    click.option("--weight-dtype", help="The weights' type.  [default: the input's]"),
    click.option(
        "--channels-last/--channels-first",
        default=None,
        help="The layout.  [default: first for a descriptor, last for a network]",
    ),
    click.option(
        "--constant-weights/--changing-weights",
        default=None,
        help="Whether weights are packed once.  [default: constant, except in a matrix product]",
    ),
    click.option("--activation", help="What to fuse, such as relu, leaky_relu:0.1 or clip:0:1."),
    click.option("--strict", is_flag=True, help="Admit only kernels that add up the plain products."),
    precision_option,
    click.option(
        "--zeros",
        type=float,
        metavar="SHARE",
        help="The share of the input that is zero, such as 0.5 after a ReLU.",
    ),
    click.option("--batch", type=click.IntRange(min=1), help="The batch size of convolutions and layers."),
    shape_option,
    click.option("--threads", type=click.IntRange(1, MAX_THREADS), help="Threads to use."),
    click.option("--max-isa", help="The best instruction set to use."),
    kernels_option,
)


@dataclass(frozen=True)
class ProblemOptions:
    """What the command line says about its problems. None leaves a problem as it is."""

    dtype: str | None
    weight_dtype: str | None
    channels_last: bool | None
    constant_weights: bool | None
    activation: str | None
    strict: bool
    precision: str | None
    zeros: float | None
    batch: int | None
    shape: tuple[str, ...]
    max_isa: str | None

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return read_shapes(self.shape)


def read_shapes(texts: Iterable[str], *, takes_ranges: bool = False) -> dict[str, tuple[Any, ...]]:
    """The model inputs' shapes by name. A range such as 160-640 includes both ends."""
    size = "[0-9]{1,12}(?:-[0-9]{1,12})?" if takes_ranges else "[0-9]{1,12}"
    shapes = {}
    for text in texts:
        match = re.fullmatch(rf"(.+)=({size}(?:[x,]{size})*)", text)
        if match is None:
            example = "x=1x3x224x224 or x=1x3x160-640x160-640" if takes_ranges else "x=1x3x224x224"
            raise ArgumentError(f"--shape must look like {example}, got {text!r}")
        ends = [list(map(int, item.split("-"))) for item in re.split("[x,]", match[2])]
        if any(pair[0] > pair[-1] for pair in ends):
            raise ArgumentError(f"a range in --shape must begin with its lower end, got {text!r}")
        shapes[match[1]] = tuple(range(low, high[0] + 1) if high else low for low, *high in ends)
    return shapes


def problem_options(function: Callable[..., Any]) -> Callable[..., Any]:
    """Give a command the shared options, as one argument `options`. Threads and precision are set here."""

    @wraps(function)
    def command(threads: int | None, **arguments: Any) -> Any:
        if threads is not None:
            set_num_threads(threads)
        options = ProblemOptions(
            **{field.name: arguments.pop(field.name) for field in fields(ProblemOptions)}
        )
        with using(as_precision(options.precision, strict=options.strict)):
            return function(options=options, **arguments)

    decorated: Callable[..., Any] = command
    for option in reversed(_OPTIONS):
        decorated = option(decorated)
    return decorated


def is_model(text: str) -> bool:
    return text.lower().endswith(".onnx")


def is_descriptor(text: str) -> bool:
    """Tell whether a PROBLEM is meant as one node. A descriptor has no dot or slash, except in its name."""
    is_file = text == "-" or os.path.exists(text) or re.match(r'(?!attention:|chain:)[^"]*[./\\]', text)
    return not (is_file or text in networks.NAMES)


def read_problems(texts: Iterable[str], options: ProblemOptions) -> dict[Node, int]:
    """The distinct nodes of some PROBLEM arguments, in order, and how often each occurs."""
    counts: dict[Node, int] = {}
    for text in texts:
        found = _read(text, options)
        if not found:
            raise ArgumentError(f"{text!r} has no convolution or matrix product whose shape is known")
        for node, count in found:
            node = _adjusted(node, options)
            counts[node] = counts.get(node, 0) + count
    return counts


def _read(text: str, options: ProblemOptions) -> list[tuple[Node, int]]:
    if text in networks.NAMES:
        return list(networks.layers(text, channels_last=True))
    if is_descriptor(text):
        if not re.search("[0-9][a-z_]", text) or re.fullmatch(r"[a-z]+[0-9]*(_v[0-9])?", text):
            names = ", ".join(networks.NAMES)
            raise ArgumentError(f"the problem {text!r} is no descriptor, no file and no network ({names})")
        return [(parse_problem(text), 1)]
    if is_model(text):
        from .. import onnx

        return onnx.problems(text, options.shapes)
    from .. import logs

    return logs.problems(sys.stdin.buffer if text == "-" else text, backward=True)


def _adjusted(node: Node, options: ProblemOptions) -> Node:
    """The node with those options applied that its kind has."""
    changes: dict[str, Any] = {
        "dtype": options.dtype,
        "weight_dtype": options.weight_dtype or options.dtype,
        "constant_weights": options.constant_weights,
        "activation": _activation(options.activation),
        "strict": options.strict or None,
        "precision": HIGHEST if options.strict else options.precision,
        "zeros": options.zeros,
    }
    layer = node.forward if isinstance(node, ConvBackward) else node
    if isinstance(node, ChainNode) and options.batch:
        node = node.with_batch_size(options.batch)
    elif (is_last := layer.arguments.get("channels_last")) is not None:
        batch, *rest = node.input_shape
        if options.channels_last not in (None, is_last):
            rest = [*rest[1:], rest[0]] if options.channels_last else [rest[-1], *rest[:-1]]
        changes |= {"input_shape": (options.batch or batch, *rest), "channels_last": options.channels_last}
    return node.with_options(**{name: value for name, value in changes.items() if value is not None})


def _activation(text: str | None) -> Any:
    if text is None or ":" not in text:
        return text
    name, *constants = text.split(":")
    try:
        return (name, *map(float, constants))
    except ValueError:
        raise ArgumentError(
            f"--activation must look like relu, leaky_relu:0.1 or clip:0:1, got {text!r}"
        ) from None
