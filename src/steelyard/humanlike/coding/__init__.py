"""Coders, which reduce a free reply to a code by word patterns alone."""
