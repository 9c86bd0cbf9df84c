"""Saved weights and optimizer state."""
