"""Every Python below a script starts with this file, which is first on PYTHONPATH. It runs the one that it hides.

The recorder is loaded only when the interpreter looks for torch, so other programs stay as they are, in any release.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _attach():  # type: () -> None
    package = type(sys)("kvproof")
    package.__path__ = [os.path.dirname(os.path.dirname(os.path.dirname(_HERE)))]
    sys.modules.setdefault("kvproof", package)
    from importlib import import_module

    from kvproof.guest.recorder import inheritance

    inheritance.take_up(lambda plan: import_module("kvproof.guest.recorder.process").attach(plan))


class _TorchWatch:
    def find_spec(self, name, path=None, target=None):  # type: ignore[no-untyped-def]
        if name != "torch":
            return None
        import importlib.util

        sys.meta_path.remove(self)
        _attach()
        return importlib.util.find_spec(name)


def _run_hidden():  # type: () -> None
    own = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", own)


sys.path[:] = [entry for entry in sys.path if entry != _HERE]
try:
    _run_hidden()
finally:
    if "torch" in sys.modules:
        _attach()
    elif sys.version_info >= (3, 7):  # noqa: UP036
        sys.meta_path.insert(0, _TorchWatch())
