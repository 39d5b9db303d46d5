"""The one function that our pickles name. It keeps its place and its arguments for good.

A pickle holds the public call that makes its object again, and no attribute. So it opens for as long as a
program with that call in it would run.
"""

from importlib import import_module
from operator import attrgetter
from typing import Any


def remake(owner: Any, name: str, keywords: dict[str, Any]) -> Any:
    """`owner.name(**keywords)`. An owner of None is the package, and the name may have dots."""
    return attrgetter(name)(import_module("cpudispatch") if owner is None else owner)(**keywords)
