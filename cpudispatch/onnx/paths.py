"""Where a model's external data may lie."""

import os
from pathlib import Path


def beside(path: Path, location: str) -> Path:
    """The onnx package would refuse any link, though download caches and package stores are made of them."""
    folder = path.parent.resolve()
    named = Path(os.path.normpath(folder / location))
    file = named.resolve()
    # In a download cache the model and its data are both links into one other folder.
    is_inside = file.is_relative_to(folder) or file.parent == path.resolve().parent
    if os.path.isabs(location) or not named.is_relative_to(folder) or not is_inside:
        raise ValueError(f"its external data {location!r} is outside the model's folder")
    if not file.is_file():
        raise ValueError(f"its external data {location!r} is missing from {str(folder)!r}")
    return file
