"""Keeps a launcher from holding the pages of libraries that only its imports read. They would double its peak."""

import contextlib
import os
import sys
from collections.abc import Iterator

from sagemaker_mm.system.linux import anonymous_and_mapped_bytes, drop_library_pages

_WORTH_DROPPING_BYTES = 48 * 2**20


class _Dropper:
    """A finder that finds nothing. It is only a way to be called between one module and the next."""

    def __init__(self) -> None:
        self._kept = _mapped_bytes()

    def find_spec(self, *unused: object) -> None:
        if _mapped_bytes() > self._kept + _WORTH_DROPPING_BYTES:
            drop_library_pages()
            self._kept = _mapped_bytes()


@contextlib.contextmanager
def dropping_library_pages() -> Iterator[None]:
    sys.meta_path.insert(0, dropper := _Dropper())
    try:
        yield
    finally:
        sys.meta_path.remove(dropper)


def _mapped_bytes() -> int:
    return anonymous_and_mapped_bytes([os.getpid()])[1]
