"""What we rely on inside `datasets`, and the means to patch it."""
