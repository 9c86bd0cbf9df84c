"""What the drivers of the training libraries that stand on torch share. It is no driver itself."""
