"""Starts a guest: `python bootstrap.py SPEC`, where SPEC is JSON.

It loads this folder as `kvproof.guest`, by path, so kvproof need not be installed, and none of the packages beside
kvproof reach the target.
"""

import json
import os
import sys
import types


def main() -> None:
    folder = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != os.path.realpath(folder)]
    package = types.ModuleType("kvproof")
    package.__path__ = [os.path.dirname(folder)]
    sys.modules["kvproof"] = package
    spec = json.loads(sys.argv.pop(1))

    from kvproof.guest import member, zygote

    (member.launched if "world" in spec else zygote.serve)(spec)


if __name__ == "__main__":
    main()
