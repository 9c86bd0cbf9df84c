# Paddle listens on every address, so `pytest nightly` leaves it out. docs/targets/paddle.md says how to run it.
collect_ignore = ["kvproof-paddle.toml"]
