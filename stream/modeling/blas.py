"""Limiting numpy's BLAS to one thread."""

from contextlib import AbstractContextManager
from functools import cache
from typing import Any, cast


def limit_blas_threads() -> AbstractContextManager[object]:
    """Return a context in which BLAS uses one thread. On mid-sized products, more would mostly spin.

    The limit is process-wide, and starts at this call, not on entry to the context.
    """
    return cast(AbstractContextManager[object], _get_controller().limit(limits=1, user_api="blas"))


@cache
def _get_controller() -> Any:
    """Return threadpoolctl's controller, which is slow to create."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()
