"""Reads {"instances": [...]} of nothing but numbers, with every value checked in C."""

import functools
from typing import Annotated, Any

import msgspec
import numpy as np

_USUAL_RANK = 2


def prepare_the_usual_decoder() -> None:
    """For a launcher that cannot rehearse. Each of its hosts would otherwise copy 0.4 MiB to build it."""
    rows_decoder(np.dtype(np.float32), _USUAL_RANK)


@functools.cache
def rows_decoder(dtype: np.dtype[Any], rank: int | None) -> msgspec.json.Decoder[Any] | None:
    """What it refuses may still be a good request. None if it could take none."""
    kind: Any
    if dtype.kind == "f":
        largest = float(np.finfo(dtype).max)
        kind = Annotated[float, msgspec.Meta(ge=-largest, le=largest)]
    elif dtype.kind in "iu":
        kind = Annotated[int, msgspec.Meta(ge=int(np.iinfo(dtype).min), le=min(int(np.iinfo(dtype).max), 2**63 - 1))]
    else:
        return None
    for _ in range(rank or _USUAL_RANK):
        kind = Annotated[list[kind], msgspec.Meta(min_length=1)]
    return msgspec.json.Decoder(msgspec.defstruct("Rows", [("instances", kind)], forbid_unknown_fields=True, gc=False))
