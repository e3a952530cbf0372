"""transformers models whose routed experts live in the daemon."""

from ._hook import install
from ._load import from_pretrained
from ._model import ServedModel
from ._routing import RoutingRecord

__all__ = ["RoutingRecord", "ServedModel", "from_pretrained", "install"]
