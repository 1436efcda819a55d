"""The packages' lazy exports."""

import subprocess
import sys
from importlib import import_module

import pytest

PACKAGES = ["jaxsel", "jaxsel.regression", "jaxsel.survey"]


def test_importing_the_packages_imports_no_numerical_library():
    script = f"import sys, {', '.join(PACKAGES)}; print(*sys.modules)"
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert {"jax", "numpy", "pandas"}.isdisjoint(process.stdout.split())


@pytest.mark.parametrize("name", PACKAGES)
def test_every_export_resolves(name):
    package = import_module(name)
    assert [getattr(package, export).__name__ for export in package.__all__] == package.__all__
