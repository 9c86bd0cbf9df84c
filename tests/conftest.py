import pytest

from kvproof.execution import environments

TORCH = ("torch==2.13.0", "numpy")


@pytest.fixture(scope="session")
def python_with():
    """Give the interpreter of a cached environment. `on_torch=True` builds it on top of the one with torch."""

    def build(*requirements, python_version=None, on_torch=False):
        base = TORCH if on_torch else ()
        return environments.build(requirements, python_version=python_version, base_requirements=base)

    return build
