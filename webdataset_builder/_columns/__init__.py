"""Members to Arrow columns: codecs, types and their widening. No I/O."""
