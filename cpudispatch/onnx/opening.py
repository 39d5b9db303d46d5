"""Reads a model that the cache does not hold, and puts it there."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from ..graph.options import Options
from ..planning.digests import digest_of
from ..planning.records import Folder
from ..planning.resources import Resources
from ..planning.stored import StoredPlans
from .cached import EXTERNAL_DATA, Changes, Fixed, folder_for, interface_name, is_worth_storing, source_name
from .files import Files
from .network import Network, checked_options
from .reader import read
from .source import Source


def read_model(
    model: Any, keywords: Mapping[str, Any], changes: Changes
) -> tuple[Network, tuple[Folder, Fixed] | None]:
    """What came from memory is not stored, since its owner may want the weights off the disk."""
    options = checked_options(**keywords)
    source, files = read(model, changes.external_data)
    is_stored = files.path and not files.supplied and is_worth_storing(sum(map(len, files.contents())))
    folder = _folder_of(files) if is_stored else None
    if (fixed := changes.apply(source, folder, bool(files.locations()))) is None or folder is None:
        return Network(source, options, Resources()), None
    network = Network(source, options, Resources(StoredPlans(folder, vars(options))))
    if locations := files.locations():
        if own := folder_for([digest_of(files.contents()[0])]):
            own.put(EXTERNAL_DATA, locations)
    folder.put(source_name(fixed), (source.skeleton.SerializeToString(), source.weights))
    if name := interface_name(keywords, fixed):
        folder.put(name, network.interface)
    return network, (folder, fixed)


def inspected(model: Any, keywords: Mapping[str, Any]) -> tuple[Source, Options]:
    return read(model)[0], checked_options(**keywords)


def unpickled(skeleton: bytes, weights: dict[str, np.ndarray], keywords: Mapping[str, Any]) -> Network:
    return Network(source_of(skeleton, weights), checked_options(**keywords), Resources())


def network_of(source: Source, options: Mapping[str, Any], resources: Resources) -> Network:
    return Network(source, Options(**options), resources)


def source_of(skeleton: bytes, weights: dict[str, np.ndarray]) -> Source:
    return Source(onnx.ModelProto.FromString(skeleton), weights)


def read_again(path: Path, folder: Folder, fixed: Fixed) -> Source | None:
    """None unless the files still have the contents that the folder is named after."""
    source, files = read(path)
    if (found := _folder_of(files)) is None or found.path.name != folder.path.name:
        return None
    source.fix_sizes(fixed)
    return source


def _folder_of(files: Files) -> Folder | None:
    """By the bytes that were read, since the files may have changed meanwhile."""
    return folder_for(list(map(digest_of, files.contents())))
