"""The `webdataset-builder` command."""
