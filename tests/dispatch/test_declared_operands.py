"""A new kind of node gets its primitive, its checks and its reference from the operands that it declares."""

import inspect
from dataclasses import dataclass

import numpy as np
import pytest

import cpudispatch as cd
from cpudispatch import testing
from cpudispatch.compile.drivers import Record, fields, pointer, task
from cpudispatch.dispatch import registry
from cpudispatch.kernels.family import Family
from cpudispatch.kernels.key import Key
from cpudispatch.problem import Node
from cpudispatch.problem.node import OperandSpec
from cpudispatch.runtime.program import Step, resolve


@dataclass(frozen=True, init=False, eq=False, repr=False)
class RunningSum(Node):
    """For each stream: the sums so far of its samples, and their largest. `total` carries over."""

    LAST_PARAMETERS = {"out": ""}
    label = "running sum"
    depth = 1

    input_shape: tuple[int, int]

    def __init__(self, input_shape):
        vars(self).update(input_shape=input_shape, weight_shape=(), out_channels=1)
        shared = {"dtype": "int64", "weight_dtype": None, "activation": None, "constant_weights": False}
        self._finish((input_shape,), input_shape, **shared)

    @property
    def operands(self):
        return {
            "samples": OperandSpec(self.input_shape, self.dtype),
            "total": OperandSpec(self.input_shape[:1], self.dtype, "update"),
            "sums": OperandSpec(self.input_shape, self.dtype, "write"),
            "peak": OperandSpec(self.input_shape[:1], self.dtype, "write"),
        }

    def reference(self, samples, total):
        sums = total[:, None] + samples.cumsum(axis=1)
        return sums, sums.max(axis=1), sums[:, -1]


@task(fields("samples total sums peak length"))
def add_up(args: Record, frame: int, item: int, scratch: int) -> None:
    samples, sums = (
        pointer(resolve(frame, args.samples), np.int64),
        pointer(resolve(frame, args.sums), np.int64),
    )
    total, peak = pointer(resolve(frame, args.total), np.int64), pointer(resolve(frame, args.peak), np.int64)
    peak[item] = total[item] + samples[item * args.length]
    for at in range(item * args.length, (item + 1) * args.length):
        sums[at] = total[item] + samples[at]
        total[item], peak[item] = sums[at], max(peak[item], sums[at])


class AddUp(Family):
    name = "add up"
    flags = cd.ImplDescType.jit
    key = Key(frozenset({"RunningSum"}), frozenset({"int64"}))

    def estimate(self, node, plan, target):
        return 1e-6

    def steps(self, node, plan, target, operands):
        streams, length = node.input_shape
        refs = {name: getattr(operands, name) for name in node.operands}
        return [Step(add_up, refs | {"length": length}, streams, 1e-6)]


SIGNAL = np.random.default_rng(0).integers(-9, 10, (3, 10))
SUMS = SIGNAL.cumsum(axis=1)


@pytest.fixture(params=["add up", "reference"])
def impl(request, monkeypatch):
    monkeypatch.setenv("CPUDISPATCH_TUNING", "off")
    monkeypatch.setitem(registry.REGISTERED, "add up", AddUp())
    return next(impl for impl in cd.rank_impls(RunningSum((3, 5))) if impl.family.name == request.param)


def test_state_carries_over_and_results_come_as_a_tuple(impl):
    run, total = impl.prepare(), np.zeros(3, "int64")
    assert isinstance(run, cd.Primitive) and str(inspect.signature(run)) == "(samples, total, out=None)"
    for part in (slice(0, 5), slice(5, 10)):
        sums, peak = run(SIGNAL[:, part], total=total)
        np.testing.assert_array_equal(sums, SUMS[:, part], strict=True)
        np.testing.assert_array_equal(peak, SUMS[:, part].max(axis=1), strict=True)
    np.testing.assert_array_equal(total, SIGNAL.sum(axis=1))


def test_what_is_written_may_be_a_view_or_overlap_what_is_read(impl):
    samples, table = SIGNAL[:, :5].copy(), np.zeros((3, 2), ">i8")
    sums, _ = impl.prepare()(samples, table[:, 0], out=(samples, table[:, 1]))
    assert sums is samples
    np.testing.assert_array_equal(samples, SUMS[:, :5])
    np.testing.assert_array_equal(table.T, [SUMS[:, 4], SUMS[:, :5].max(axis=1)])


def test_bad_arguments_are_named_and_leave_the_state_alone(impl):
    run, samples, total = impl.prepare(), SIGNAL[:, :5], np.ones(3, "int64")
    for arguments, message in [
        ((samples, [0, 0, 0]), "total must be an array"),
        ((samples, total.astype("int32")), "total must have type int64"),
        ((samples, np.broadcast_to(total, (3,))), "total must be writable"),
        ((SIGNAL, total), "samples must have shape"),
        ((samples, total, samples.copy()), "a tuple with an array for each of sums, peak"),
        ((samples, total, (None, total)), "peak and total are both written"),
    ]:
        with pytest.raises(cd.Error, match=message):
            run(*arguments)
    np.testing.assert_array_equal(total, 1)


def test_the_check_covers_the_state(impl, monkeypatch):
    testing.check(impl)
    right = RunningSum.reference
    monkeypatch.setattr(RunningSum, "reference", lambda *given: (*right(*given)[:2], given[2]))
    reference = cd.rank_impls(impl.node)[-1]
    with pytest.raises(AssertionError, match=r"total\[.\] is"):
        testing.check(reference)
