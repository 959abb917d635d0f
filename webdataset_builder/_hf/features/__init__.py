"""Our subclasses of the features of `datasets`, and how column types map to them."""
