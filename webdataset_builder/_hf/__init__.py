"""The `datasets` front end, and the only importer of `datasets`."""
