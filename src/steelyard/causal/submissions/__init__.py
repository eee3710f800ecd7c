"""Folders of trained featurizers, ours and MIB's: reading, checking, scoring and export."""
