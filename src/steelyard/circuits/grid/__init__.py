"""Many cells at once: their units of work, and one Result and one table for all of them."""
