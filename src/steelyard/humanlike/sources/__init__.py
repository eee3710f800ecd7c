"""Where stimuli and people's replies come from."""
