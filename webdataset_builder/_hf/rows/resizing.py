"""Where the builder still looks for these."""

from ..features.adoption import columns_with_keywords as resizing_columns
from ..features.adoption import with_keywords as with_resizing

__all__ = ["resizing_columns", "with_resizing"]
