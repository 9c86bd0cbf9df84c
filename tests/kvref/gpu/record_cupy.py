"""Prints cupy_api.json afresh from the real CuPy, which needs its NCCL library but no GPU.

To let the stand-in use another function, add its name to that file and run this.
"""

import ast
import inspect
import json
import pkgutil
import re
from pathlib import Path

import cupy
import cupy.cuda.nccl
import numpy as np


def parameters(function):
    """Give the parameter list as Python source, with no types and `...` for each default."""
    try:
        text = str(inspect.signature(function))
    except ValueError:  # Cython keeps it in the docstring, with C types in front of the names.
        text = re.sub(r"(?<=[( ])[\w.]+ (?=\w)", "", re.search(r"\(.*\)", function.__doc__)[0])
    arguments = ast.parse(f"def f{re.sub(r'<[^<>]*>', '...', text)}: pass").body[0].args
    for node in ast.walk(arguments):
        if isinstance(node, ast.arg):
            node.annotation = None
    arguments.defaults = [ast.Constant(...) for _ in arguments.defaults]
    arguments.kw_defaults = [default and ast.Constant(...) for default in arguments.kw_defaults]
    return ast.unparse(arguments)


def main():
    names = json.loads(Path(__file__).with_name("cupy_api.json").read_text())["signatures"]
    ufuncs = {each.__name__ for each in vars(np).values() if isinstance(each, np.ufunc)}
    record = {
        "cupy": cupy.__version__,
        "signatures": {name: parameters(pkgutil.resolve_name(name)) for name in sorted(names)},
        "nccl_constants": {name: value for name, value in sorted(vars(cupy.cuda.nccl).items()) if name[:5] == "NCCL_"},
        "ufuncs": " ".join(sorted(name for name in ufuncs if hasattr(cupy, name))),
    }
    print(json.dumps(record, indent=1))


if __name__ == "__main__":
    main()
