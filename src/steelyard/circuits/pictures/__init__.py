"""Pictures of a circuit: its edges as a layered graph, and its nodes as a heat map."""
