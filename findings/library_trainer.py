"""What the scripts on transformers share: a quiet `Trainer`, and the gradients that it applies. It is no finding."""

import copy
import tempfile

import torch
import transformers

SIZES = {"vocab_size": 32, "hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


class Unit(torch.nn.Module):
    """Its loss is the mean of the labels, and so is the gradient of its one weight."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def forward(self, labels):
        return {"loss": (self.weight * labels).mean()}


def trainer_for(model, rows, **options):
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no", "max_grad_norm": 0}
    arguments = transformers.TrainingArguments(**{"output_dir": tempfile.gettempdir(), **quiet, **options})
    trainer = transformers.Trainer(model, arguments, train_dataset=rows)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def _gradient(model):
    return torch.cat([each.grad.flatten() for each in model.parameters()])


def applied_gradients(model, rows, **options):
    """Train, and return the gradient of each update as one vector."""
    trainer, gradients = trainer_for(model, rows, **options), []
    trainer.create_optimizer().register_step_pre_hook(lambda *_: gradients.append(_gradient(model)))
    trainer.train()
    return gradients


def first_update(model, rows, **options):
    """Compare Trainer's first gradient with that of all the rows at once: (ratio of sizes, relative error)."""
    plain = copy.deepcopy(model)
    plain(**transformers.default_data_collator(rows)).loss.backward()
    seen, due = applied_gradients(model, rows, max_steps=1, **options)[0], _gradient(plain)
    return float(seen.norm() / due.norm()), float((seen - due).norm() / due.norm())
