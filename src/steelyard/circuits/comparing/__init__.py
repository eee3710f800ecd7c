"""Several circuits side by side: curves, paired differences and overlap."""
