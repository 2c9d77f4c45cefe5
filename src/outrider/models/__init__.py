"""One file for each family. A new file is found without being listed anywhere."""

import functools
import importlib
import pkgutil

from outrider.modeling.family import Family


@functools.cache
def families() -> dict[str, type[Family]]:
    """By model type."""
    found: dict[str, type[Family]] = {}
    for module in pkgutil.iter_modules(__path__):
        for value in vars(importlib.import_module(f"{__name__}.{module.name}")).values():
            if (
                isinstance(value, type)
                and issubclass(value, Family)
                and "model_type" in vars(value)
            ):
                found[value.model_type] = value
    return dict(sorted(found.items()))
