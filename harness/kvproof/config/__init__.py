"""Reads what a user writes: the config, and the flags that override it. This file must stay cheap to import."""
