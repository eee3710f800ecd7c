"""Reading the answer out of a response, and deciding whether two answers are the same."""
