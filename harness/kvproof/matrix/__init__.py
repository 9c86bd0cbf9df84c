"""Plans the cells of a config and runs them, through the pytest plugin."""
