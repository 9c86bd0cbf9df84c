"""Environments, worlds and deadlines: all that starts and ends processes."""
