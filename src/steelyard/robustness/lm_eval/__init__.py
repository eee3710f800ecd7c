"""Reading what lm-eval's SCORE tasks write with --log_samples."""
