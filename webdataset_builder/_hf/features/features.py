"""Where the builder still looks for these."""

from .adoption import adopt
from .base import Origin

__all__ = ["Origin", "adopt"]
