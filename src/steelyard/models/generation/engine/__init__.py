"""Generation on our own decoder: every step is one pass over the rows that need computing."""
