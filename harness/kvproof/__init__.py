"""Checks that training on N devices does what training on one device does."""
