"""A streaming forecaster of web page views."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pagecast.stream.core.errors import PagecastError

if TYPE_CHECKING:
    from pagecast.api.forecaster import Forecaster
    from pagecast.api.functions import forecast, plot, read
    from pagecast.api.launch import mount as mount
    from pagecast.api.launch import run
    from pagecast.models.estimators.mvtm import complete

__all__ = ["Forecaster", "PagecastError", "complete", "forecast", "plot", "read", "run"]
_MODULE_BY_NAME = {
    "Forecaster": "api.forecaster",
    "complete": "models.estimators.mvtm",
    "forecast": "api.functions",
    "mount": "api.launch",
    "plot": "api.functions",
    "read": "api.functions",
    "run": "api.launch",
}


def __getattr__(name: str) -> Any:
    """Import and return the public object `name` on first use, so that `--help` loads neither numba nor polars."""
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'pagecast' has no attribute {name!r}")
    return getattr(import_module(f"pagecast.{_MODULE_BY_NAME[name]}"), name)
