"""The ways of scoring edges, nodes and neurons."""
