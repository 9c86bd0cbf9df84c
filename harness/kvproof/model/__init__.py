"""Plain data: scenarios, histories, cells, results and the run record."""
