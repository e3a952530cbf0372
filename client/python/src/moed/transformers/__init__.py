"""transformers models whose routed experts live in the daemon."""

from ._hook import install
from ._load import from_pretrained
from ._model import ServedModel

__all__ = ["ServedModel", "from_pretrained", "install"]
