"""A stream's chain of steps, run on tables with a state after every row."""
