"""What a stream saves, and the checks on a state that is loaded."""
