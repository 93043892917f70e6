"""Import optional dependencies when they are first used."""

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    """Return a module that comes with one of the package's extras."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs {module.split('.')[0]}. Install it with: pip install 'expfam-jax[{extra}]'"
        ) from error
