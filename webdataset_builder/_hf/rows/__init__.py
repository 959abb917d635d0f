"""Arrow tables to the rows and tensors that a user sees."""
