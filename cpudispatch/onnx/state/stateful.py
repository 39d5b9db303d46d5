"""`StatefulModel`: a model together with what it carries from call to call."""

from __future__ import annotations

import copy
import threading
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ...base.arguments import as_bool, as_int
from ...base.dtypes import as_dtype
from ...base.locking import LOCK
from ...errors import ArgumentError, ArgumentTypeError, Error, ModelError, UnsupportedError
from ...graph.errors import CacheFullError
from ..feeds import Inputs
from .banks import Bank
from .layout import CACHE_BRANCH, GROWS, LAST_PLACES, Survey, Variant, first_shape, lay_out
from .pairs import Pairs, checked_pairs
from .tokens import History, TokenInputs, Turn

if TYPE_CHECKING:
    from ..model import Model
    from ..source import Source

_CACHE_TYPES = ("float32", "float16", "bfloat16", "int8")


class _State(NamedTuple):
    """A call makes a new one, and writes only to places of the banks that the old one does not use."""

    history: History
    arrays: Mapping[str, np.ndarray]  # by input
    banks: Sequence[Bank] = ()
    batch: int | None = None  # until the first call


class StatefulModel:
    """What `model.stateful` returns: one conversation or stream. Calls from several threads take turns."""

    def __init__(self, model: Model, pairs: Any, cache_dtype: Any, initial: Any) -> None:
        interface = model._contents.interface
        self._model, self._pairs = model, checked_pairs(interface, pairs)
        taken = {x for _, x in self._pairs}
        self._initial = _checked_initial(interface.inputs, taken, initial)
        stored = None if cache_dtype is None else as_dtype(cache_dtype, "cache_dtype")
        if stored is not None and stored.name not in _CACHE_TYPES:
            raise ArgumentError(f"cache_dtype must be one of {', '.join(_CACHE_TYPES)}, got {stored}")
        survey = model._contents.fact(f"state {self._pairs}", lambda source: _survey(source, self._pairs))
        self._carried, self._layouts = lay_out(interface, self._pairs, survey, stored, self._initial)
        self._inputs = Inputs(item for name, item in interface.inputs.all.items() if name not in taken)
        labels = {label for name in taken for label in interface.inputs.all[name].info.shape}
        self._tokens = TokenInputs(self._inputs, labels, survey.counts_mask)
        self._outputs = tuple(name for name in model._outputs if name not in dict(self._pairs))
        self._lock, self._state = threading.RLock(), self._first_state()

    def __repr__(self) -> str:
        inputs = [item.name for item in self._inputs.required]
        return f"<cpudispatch model with state, inputs {inputs}, outputs {list(self._outputs)}>"

    @property
    def pairs(self) -> dict[str, str]:
        """What is carried, from output to input."""
        return dict(self._pairs)

    @property
    def tokens(self) -> int:
        """How many positions each row has had so far, padding included."""
        return self._state.history.length

    @property
    def nbytes(self) -> int:
        """The size of what is carried."""
        state = self._state
        return sum(x.nbytes for x in state.arrays.values()) + sum(bank.nbytes for bank in state.banks)

    def get_inputs(self) -> list[Any]:
        """The model's inputs, without those that are carried."""
        return [copy.deepcopy(item.info) for item in self._inputs.required]

    def get_outputs(self) -> list[Any]:
        """The model's outputs, without those that are carried."""
        return [value for value in self._model.get_outputs() if value.name in self._outputs]

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
        *,
        last: bool = False,
    ) -> list[Any]:
        """As the model's `run`, on the next tokens. A call that fails leaves the state as it was.

        With `last`, an output that has a position for each token has only each row's last real one.
        """
        names, last = self._checked_outputs(output_names), as_bool(last, "last")
        feed = self._checked_feed(input_feed)
        with self._lock:
            state = self._state
            turn = self._tokens.completed(feed, state.history, self._cached(state), state.batch is None)
            values = self._inputs.checked(feed)
            if turn.ends_in_padding and (summed := self._recurrent()):
                raise UnsupportedError(
                    f"rows must have equal lengths, since {summed!r} would take in their padding"
                )
            state = self._started(state, values, turn) if state.batch is None else state
            if turn.batch != state.batch and (state.banks or self._tokens_grow()):
                raise ArgumentError(
                    f"the state has a batch of {state.batch}, got {turn.batch}; reset() it first"
                )
            results, state = self._step(state, values, turn, last and turn.tokens > 1, run_options)
            found = [results[name] if last else turn.in_given_order(results[name]) for name in names]
            self._state = state
        return found

    def truncate(self, tokens: int) -> None:
        """Keep only the first `tokens` positions, as if the later ones had never been given."""
        with self._lock:
            state = self._state
            length = state.history.length
            if (tokens := as_int(tokens, "tokens", 0, length)) == length:
                return
            if not tokens:
                return self.reset()
            arrays = dict(state.arrays)
            for item in self._carried:
                if not item.is_kept:
                    axis = item.axes.index(GROWS) if GROWS in item.axes else None
                    _check_has_all_tokens(
                        item.input, None if axis is None else arrays[item.input].shape[axis], length
                    )
                    arrays[item.input] = arrays[item.input].take(range(tokens), axis)
            for bank in state.banks:
                _check_has_all_tokens(bank.layout.pairs[0][1], bank.length, length)
            banks = [bank.with_length(tokens) for bank in state.banks]
            self._state = _State(state.history.truncated(tokens), arrays, banks, state.batch)

    def reset(self) -> None:
        """Forget all calls, and give the memory back."""
        with self._lock:
            self._state = self._first_state()

    def copy(self) -> StatefulModel:
        """Another state, which goes on from here by itself. It shares the model."""
        other = object.__new__(type(self))
        with self._lock:
            state = self._state._replace(banks=[bank.copy() for bank in self._state.banks])
        other.__setstate__(vars(self) | {"_state": state})
        return other

    __copy__ = copy

    def __deepcopy__(self, memo: Any) -> StatefulModel:
        return self.copy()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self.copy()).items() if name != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock())

    def _checked_outputs(self, names: Sequence[str] | None) -> Sequence[str]:
        if names is None or (isinstance(names, list | tuple) and not names):
            return self._outputs
        for name in self._model._checked_outputs(names):
            if name not in self._outputs:
                raise ArgumentError(f"output {name!r} is carried, so it is not returned")
        return names

    def _checked_feed(self, feed: Any) -> dict[str, Any]:
        if not isinstance(feed, Mapping):
            raise ArgumentTypeError(f"input_feed must be a dict by input name, got {type(feed).__name__}")
        given = {name: value for name, value in feed.items() if value is not None}
        for name in given.keys() - self._inputs.all.keys():
            if name in self._model._inputs.all:
                raise ArgumentError(
                    f"input {name!r} is carried, so it cannot be given; initial= sets its start"
                )
        return given

    def _first_state(self) -> _State:
        state = _State(History(), self._initial)
        return state._replace(history=History(self._cached(state)))

    def _recurrent(self) -> str | None:
        """A carried input that has no place for each token."""
        return next(
            (item.input for item in self._carried if GROWS not in item.axes and not item.is_kept), None
        )

    def _tokens_grow(self) -> bool:
        return any(GROWS in item.axes for item in self._carried)

    def _cached(self, state: _State) -> int:
        """How many tokens the longest cache holds."""
        growing = [item for item in self._carried if GROWS in item.axes and not item.is_kept]
        lengths = [
            state.arrays[x.input].shape[x.axes.index(GROWS)] for x in growing if x.input in state.arrays
        ]
        return max([*lengths, *(bank.length for bank in state.banks)], default=0)

    def _started(self, state: _State, values: Mapping[str, Any], turn: Turn) -> _State:
        declared, arrays = self._model._inputs.all, dict(state.arrays)
        for item in self._carried:
            if item.input not in arrays and not declared[item.input].has_default:
                shape = first_shape(item.axes, values, turn.batch)
                arrays[item.input] = np.zeros(shape, declared[item.input].dtype)
        banks = [
            Bank.empty(own, first_shape(own.axes, values, turn.batch), turn.tokens) for own in self._layouts
        ]
        return _State(state.history, arrays, banks, turn.batch)

    def _step(
        self, state: _State, values: dict[str, Any], turn: Turn, last: bool, run_options: Any
    ) -> tuple[dict[str, Any], _State]:
        """The outputs, and the next state."""
        is_later = bool(np.any(values.get(CACHE_BRANCH, False)))
        renewed = [item for item in self._carried if not (item.is_kept and is_later)]
        variant = Variant(self._layouts, (*self._outputs, *(item.output for item in renewed)))
        values |= state.arrays
        if last:
            variant = variant._replace(last=self._outputs, lead=self._tokens.lead)
            values[LAST_PLACES] = (np.arange(turn.batch) * turn.tokens + turn.last).reshape(-1, 1)
        banks = [bank.with_room(bank.length + turn.tokens) for bank in state.banks]
        while True:
            for bank in banks:
                values[bank.layout.name], values[bank.layout.length_name] = (
                    bank.memory,
                    np.array([bank.length]),
                )
            try:
                found = self._model._compute(values, run_options, (), variant)
                break
            except CacheFullError as error:  # the model appends more than a token for each that it is given
                banks = [bank.with_room(error.args[0]) for bank in banks]
        results, shapes = dict(zip(variant.wanted, found, strict=False)), found[len(variant.wanted) :]
        banks = [x.with_length(int(shape[x.layout.axis])) for x, shape in zip(banks, shapes, strict=True)]
        arrays = {
            **state.arrays,
            **{x.input: self._as_input(results[x.output], x.output, x.input) for x in renewed},
        }
        return results, _State(turn.history, arrays, banks, state.batch)

    def _as_input(self, value: Any, output: str, name: str) -> np.ndarray:
        try:
            return self._model._inputs.all[name].checked(value)
        except Error as error:
            raise ModelError(f"output {output!r} cannot be carried: {error}") from None


def _survey(source: Source, pairs: Pairs) -> Survey:
    with LOCK:
        from .sites import survey
    return survey(source, pairs)


def _checked_initial(inputs: Inputs, carried: set[str], initial: Any) -> dict[str, np.ndarray]:
    if not isinstance(initial, Mapping | None):
        raise ArgumentTypeError(f"initial must be a dict by input name, got {type(initial).__name__}")
    for name in (initial or {}).keys() - carried:
        raise ArgumentError(f"initial has {name!r}, but the carried inputs are {sorted(carried)}")
    return {name: inputs.all[name].checked(value).copy() for name, value in (initial or {}).items()}


def _check_has_all_tokens(name: str, held: int | None, tokens: int) -> None:
    if held != tokens:
        raise UnsupportedError(
            f"{name!r} does not keep each token apart, so it cannot be truncated; copy() the state beforehand"
        )
