"""Finds how a script's ranks split its model, and puts what they report of their shards together again."""
