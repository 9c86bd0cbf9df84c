"""The pytest plugin and the matrix that it runs: config, cells and known failures."""
