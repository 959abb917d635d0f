"""Where the builder still looks for this."""

from . import internals as host

__all__ = ["host"]
