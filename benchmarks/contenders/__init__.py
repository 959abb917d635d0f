"""One module per contender.

A task is a function that takes a `Run` and returns how many rows it read. The whole call is on the
clock; what the module imports is not. Neither is the module's `session(run, task)`, an optional
context manager entered around each task.
"""
