"""The base class of modules whose methods are called in the NumPy engine's loops."""

import equinox as eqx


class Module(eqx.Module):
    """An Equinox module with Python's default attribute lookup.

    Equinox wraps a method in a new module on each lookup, which takes longer than a small NumPy operation.
    """

    __getattribute__ = object.__getattribute__
