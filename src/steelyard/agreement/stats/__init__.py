"""The mathematics, on plain arrays. Higher scores are better, and NaN marks a missing one."""
