"""The error of a model that is at fault."""

from ..errors import ModelError as ModelError
