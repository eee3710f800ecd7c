"""Running a model with its edges ablated, forwards and backwards."""
