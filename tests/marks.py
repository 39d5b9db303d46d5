"""Compiling takes most of the suite's time, so further cases of some tests run only with `-m slow`."""

import pytest


def first(count, cases):
    """Parameters for a test, of which all but the first `count` are slow."""
    return [
        case
        if place < count
        else pytest.param(*case if type(case) is tuple else [case], marks=pytest.mark.slow)
        for place, case in enumerate(cases)
    ]
