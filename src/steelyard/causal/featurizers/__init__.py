"""Invertible maps from a hidden vector to features and a remainder."""
