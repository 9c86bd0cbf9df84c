"""The built-in drivers. Each is a module or package here that defines one `Driver`."""

BUILT_IN = (
    "reference",
    "mxnet",
    "torch",
    "paddle",
    "accelerate",
    "transformers",
    "lightning",
    "trl",
    "jax",
    "deepspeed",
)
