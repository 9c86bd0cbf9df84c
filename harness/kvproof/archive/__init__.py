"""Past runs: the folder that keeps them, what changed from one to the next, and joining the shards of one."""
