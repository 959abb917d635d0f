"""The options and the first samples of a load, to its `Plan`."""
