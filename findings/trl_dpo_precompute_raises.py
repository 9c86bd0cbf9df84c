"""With `precompute_ref_log_probs` and a dataset that is in memory, `DPOTrainer` raises on every rank but the first.

Rank 0 writes the log-probabilities into its own temporary folder, and each other rank looks for them in its own.
Seen in TRL 1.9.0 and 1.20.0. Run: python trl_dpo_precompute_raises.py   (exits 1 if it shows)
"""

import sys
import tempfile

from library_job import on_ranks
from library_trl import dpo_gradient
from torch.multiprocessing import ProcessRaisedException

with tempfile.TemporaryDirectory() as tempfile.tempdir:  # a rank that is stopped leaves its folder behind
    try:
        on_ranks(lambda: dpo_gradient(batch=1, precompute_ref_log_probs=True))
    except ProcessRaisedException as raised:
        if "FileNotFoundError" not in str(raised):
            raise
        print("on 2 devices:", str(raised).strip().splitlines()[-1])
        sys.exit(1)
print("2 devices train")
