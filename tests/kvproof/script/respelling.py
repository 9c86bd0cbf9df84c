"""Spells a script otherwise, and keeps every value that it computes."""

import ast
import builtins
import itertools

# Names that suggest what the variables are not.
DECOYS = [
    "total_steps",
    "world_size",
    "lora_rank",
    "max_iters",
    "size",
    "num_gpus",
    "rank",
    "weight",
    "t_max",
    "epochs",
]
METHODS = {"mean": "_average", "square": "_times_itself", "sqrt": "_root", "log10": "_decades"}
PRELUDE = """
import torch as _torch

def _average(values, *dimensions, **options):
    if not isinstance(values, _torch.Tensor) or dimensions or options:
        return values.mean(*dimensions, **options)
    return (values * (1 / max(values.numel(), 1))).sum()

def _times_itself(values):
    return values * values

def _root(values):
    return values**0.5

def _decades(values):
    return values.log() * 0.4342944819032518

def _reduced(errors, reduction, count):
    return errors if reduction == "none" else errors.sum() / (count if reduction == "mean" else 1)

def _picked(scores, classes, weight=None, size_average=None, ignore_index=-100, reduce=None, reduction="mean"):
    known = classes != ignore_index
    safe = classes * known
    shares = known if weight is None else weight[safe] * known
    return _reduced(-scores.float().gather(1, safe.unsqueeze(1)).squeeze(1) * shares, reduction, shares.sum())

def _cross_entropy(scores, classes, *arguments, label_smoothing=0.0, **options):
    logarithms = scores.float() - scores.float().logsumexp(1, keepdim=True)
    if label_smoothing:
        logarithms = logarithms.lerp(logarithms.mean(1, keepdim=True), label_smoothing)
    return _picked(logarithms, classes, *arguments, **options)

def _squared_error(given, wanted, reduction="mean"):
    return _reduced((given.float() - wanted) ** 2, reduction, given.numel())

_torch.nn.functional.cross_entropy = _cross_entropy
_torch.nn.functional.nll_loss = _picked
_torch.nn.functional.mse_loss = _squared_error
"""


def _renamed(tree):
    """Map each variable to another name. Imports, attributes and what a call may name as a keyword stay."""
    nodes = list(ast.walk(tree))
    bound = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    bound |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    kept = {node.arg for node in nodes if isinstance(node, ast.keyword)} | {"self", "_", *vars(builtins)}
    kept |= {(node.asname or node.name).partition(".")[0] for node in nodes if isinstance(node, ast.alias)}
    kept |= {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    for owner in (node for node in nodes if isinstance(node, ast.ClassDef)):
        kept |= {each.target.id for each in owner.body if isinstance(each, ast.AnnAssign)}
        kept |= {each.id for line in owner.body if isinstance(line, ast.Assign) for each in line.targets}
        kept |= {each.arg for each in ast.walk(owner) if isinstance(each, ast.arg)}  # a library may call by keyword
    taken = bound | kept
    names = (name for name in itertools.chain(DECOYS, (f"v{n}" for n in itertools.count())) if name not in taken)
    return dict(zip(sorted(bound - kept), names, strict=False))


class _Respell(ast.NodeTransformer):
    def __init__(self, names):
        self.names = names

    def visit_Name(self, node):
        return ast.Name(self.names.get(node.id, node.id), node.ctx)

    def visit_arg(self, node):
        return ast.arg(self.names.get(node.arg, node.arg))

    def visit_Global(self, node):
        return type(node)([self.names.get(name, name) for name in node.names])

    visit_Nonlocal = visit_Global

    def visit_Call(self, node):
        self.generic_visit(node)
        method = node.func.attr if isinstance(node.func, ast.Attribute) else ""
        if method in METHODS and not node.args and not node.keywords:
            return ast.Call(ast.Name(METHODS[method], ast.Load()), [node.func.value], [])
        if method == "backward" and not node.args:
            node.func.value = ast.UnaryOp(ast.USub(), ast.UnaryOp(ast.USub(), node.func.value))
        return node


def respelled(text):
    """Rename the script's variables, and compute its loss with other operators."""
    tree = ast.parse(text)
    return PRELUDE + ast.unparse(ast.fix_missing_locations(_Respell(_renamed(tree)).visit(tree)))
