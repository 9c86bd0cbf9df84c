"""`Trainer` accepts a plain `nn.Module` with tied weights, and then raises when it is to save it.

Seen in transformers 4.46.3 and 5.27.1. Run: python transformers_tied_weights_unsaved.py   (exits 1 if it shows)
"""

import sys
import tempfile

from library_trainer import Unit, trainer_for

model = Unit()
model.again = model.weight
with tempfile.TemporaryDirectory() as folder:
    try:
        trainer_for(model, None).save_model(folder)
    except RuntimeError as error:
        print(f"seen: RuntimeError: {str(error).strip()[:40]}...; due: a saved model")
        sys.exit(1)
print("seen, as due: a saved model")
