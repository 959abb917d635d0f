"""The `filters` option: values in, a verdict on each sample out. No I/O."""
