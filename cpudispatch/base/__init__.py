"""What every layer uses: argument checks, arrays, element types, settings and locks."""

from . import installation  # noqa: F401  (it must see the files before any other module is read)
