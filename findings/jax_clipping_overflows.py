"""`optax.clip_by_global_norm` squares float16 gradients in float16, so a norm of 256 or more is infinite.

The clipped gradient is then zero, and the step is silently lost.
Seen in optax 0.2.9. Run: python jax_clipping_overflows.py   (exits 1 if the defect shows)
"""

import sys

import jax
import jax.numpy as jnp
import optax

jax.config.update("jax_platforms", "cpu")
DUE = 0.5

gradient, clip = jnp.full(4, 128, jnp.float16), optax.clip_by_global_norm(1.0)
seen, _ = clip.update(gradient, clip.init(gradient))
print(f"four gradients of 128, clipped to a norm of 1: seen {seen.tolist()}, due {DUE}")
sys.exit(int(any(seen != DUE)))
