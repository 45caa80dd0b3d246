"""What the admin address answers. Each public module here defines `routes(context)`."""

import pkgutil
from collections.abc import Iterator
from importlib import import_module

from forebay.admin.routes import Context, Route


def all_routes(context: Context) -> Iterator[Route]:
    for module in pkgutil.iter_modules(__path__):
        if not module.name.startswith("_"):
            yield from import_module(f"{__name__}.{module.name}").routes(context)
