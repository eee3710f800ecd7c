"""BenchBench's Python interface, on top of `steelyard.agreement`."""
