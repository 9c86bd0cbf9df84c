"""torch 2.13.0 refuses to read `Trainer`'s checkpoints, in two ways. Neither is seen in transformers 5.27.1.

On several CPU processes, Trainer maps the optimizer's state to "cpu:0" (4.45.2 to 4.55.4). On any number, it reads
numpy's random state with torch's default of `weights_only=True` (4.45.2 and 4.46.3).
Run: python transformers_resume_refused.py   (exits 1 if either shows)
"""

import functools
import pickle
import sys
import tempfile

from library_job import on_ranks
from library_trainer import Unit, trainer_for


def resume(folder):
    rows = [{"labels": 1.0}] * 32
    first = trainer_for(Unit(), rows, output_dir=folder, max_steps=1, save_strategy="steps", save_steps=1)
    first.train()
    first.accelerator.wait_for_everyone()
    try:
        trainer_for(Unit(), rows, output_dir=folder, max_steps=2).train(resume_from_checkpoint=True)
    except (RuntimeError, pickle.UnpicklingError) as error:
        return f"{type(error).__name__}: {str(error)[:40]}..."
    return "it resumes"


with tempfile.TemporaryDirectory() as root:
    on_two, on_one = on_ranks(functools.partial(resume, f"{root}/two")), resume(f"{root}/one")
print(f"seen: {on_two} on 2 processes, {on_one} on one; due: it resumes")
sys.exit(int({on_two, on_one} != {"it resumes"}))
