"""The statistics of agreement, on plain arrays in which higher is better and NaN is missing."""
