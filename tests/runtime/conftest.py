import pytest

from jaxsel._runtime import kernels
from jaxsel._runtime.compiler import get_compiler_options


@pytest.fixture
def low_optimization(monkeypatch):
    """Minimize compile time, for a test whose programs run only briefly."""
    monkeypatch.setattr(kernels, "get_compiler_options", lambda one_thread, _: get_compiler_options(one_thread, True))
