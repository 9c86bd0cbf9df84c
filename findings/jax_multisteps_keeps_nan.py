"""`optax.MultiSteps` empties its accumulator by multiplying it by 0, so one infinite gradient stays there as a NaN.

Around `apply_if_finite`, every later update is skipped too, and nothing is raised.
Seen in optax 0.2.9. Run: python jax_multisteps_keeps_nan.py   (exits 1 if the defect shows)
"""

import sys

import jax
import jax.numpy as jnp
import optax

jax.config.update("jax_platforms", "cpu")
DUE = -3.0

optimizer = optax.MultiSteps(optax.apply_if_finite(optax.sgd(1.0), max_consecutive_errors=100), every_k_schedule=2)
weight = jnp.zeros(())
state, update = optimizer.init(weight), jax.jit(optimizer.update)
for gradient in [float("inf"), 1.0] + [1.0, 1.0] * 3:
    change, state = update(jnp.float32(gradient), state, weight)
    weight = optax.apply_updates(weight, change)
print(f"the weight after one bad window and three good ones: seen {weight}, due {DUE}; accumulator {state.acc_grads}")
sys.exit(int(weight != DUE))
