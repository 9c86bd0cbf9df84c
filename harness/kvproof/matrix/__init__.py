"""Plans the cells of a config and runs them, through the pytest plugin. This file must stay cheap to import."""

WORKER_INPUT = "kvproof"  # our key in xdist's `workerinput` and `workeroutput`
