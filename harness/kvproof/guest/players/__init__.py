"""Plays each kind of scenario through a driver, and sends kvproof what was observed."""
