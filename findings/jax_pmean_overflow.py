"""`jax.lax.pmean` adds up in float16 before it divides, and overflows although the mean is representable.

Seen in jax 0.10.2. Run: python jax_pmean_overflow.py   (exits 1 if the defect shows)
"""

import sys

import jax
import numpy as np

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
DUE = 49152.0

values = np.full(2, DUE, np.float16)
seen = np.asarray(jax.pmap(lambda value: jax.lax.pmean(value, "data"), "data")(values))
print(f"pmean of {DUE} and {DUE}: seen {seen.tolist()}, due {DUE}; jnp.mean gives {jax.numpy.mean(values)}")
sys.exit(int(any(seen != DUE)))
