"""What the benchmarks' boards share: offers, redaction, resampling and reading result files."""
