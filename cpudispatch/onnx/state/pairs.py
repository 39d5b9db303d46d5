"""Which outputs are carried to which inputs."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from ...errors import ArgumentError, ArgumentTypeError
from ..interface import Interface

Pairs = tuple[tuple[str, str], ...]
"""An output's name and an input's, for each."""

# "output" and "input" also name what is no state, so those pair only beside one of these words.
_STATE_WORD = re.compile(
    r"state|cache|hidden|cell|memory|lstm|gru|rnn|(?<![a-z])[hc](?![a-z])", re.IGNORECASE
)


def _inputs_for(output: str) -> Iterator[str]:
    """The names that exporters give to the input of a carried output."""
    if "present" in output:
        for past in ("past_key_values", "past", "past_key_value"):
            yield output.replace("present", past, 1)
    if found := re.fullmatch(r"(?:new|next|updated)[_.](.+)|(.+)[_.](?:new|next)", output):
        yield found[1] or found[2]
    if found := re.fullmatch(r"(.+?)(_?[nN])", output):
        if _STATE_WORD.search(found[1]):
            yield from (found[1] + end for end in ("", "0", "_0"))
    if _STATE_WORD.search(output):
        yield re.sub(r"(?<![a-z])out(?=put|[^a-z]|$)", "in", output)
        yield re.sub(r"^out(?:put)?[_.]|[_.]out(?:put)?$", "", output)


def checked_pairs(interface: Interface, given: Any) -> Pairs:
    inputs, outputs = interface.inputs.all, {value.name: value for value in interface.outputs}
    if given is None:
        found = {y: next((x for x in _inputs_for(y) if x in inputs and x != y), None) for y in outputs}
        given = {y: x for y, x in found.items() if x}
        if not given:
            raise ArgumentError(
                f"no output among {list(outputs)} is named like the next value of an input among "
                f"{list(inputs)}; give the pairs, as in stateful({{'output': 'input'}})"
            )
    if not isinstance(given, Mapping):
        raise ArgumentTypeError(f"pairs must be a dict from output to input, got {type(given).__name__}")
    fed: dict[str, str] = {}
    for y, x in given.items():
        if y not in outputs:
            raise ArgumentError(f"the model has no output {y!r}; it has {list(outputs)}")
        if not isinstance(x, str) or x not in inputs:
            raise ArgumentError(f"the model has no input {x!r}; it has {list(inputs)}")
        if fed.setdefault(x, y) != y:
            raise ArgumentError(f"both {fed[x]!r} and {y!r} are carried to the input {x!r}")
        declared, dtype = inputs[x].info.type, inputs[x].dtype
        if dtype is None or dtype.kind == "O":
            raise ArgumentError(f"only arrays of numbers can be carried, but {x!r} is of type {declared}")
        if outputs[y].type.startswith("tensor(") and outputs[y].type not in (declared, "tensor(undefined)"):
            raise ArgumentError(f"output {y!r} is a {outputs[y].type}, but input {x!r} is a {declared}")
    return tuple((y, given[y]) for y in outputs if y in given)
