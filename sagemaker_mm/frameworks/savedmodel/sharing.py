"""Points a restored session's large variables at files in the cache, mapped copy-on-write."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from sagemaker_mm.frameworks.savedmodel.callables import callable_of
from sagemaker_mm.system.linux import allow_writes
from sagemaker_mm.tfs_api.tensorflow_import import tf
from sagemaker_mm.weights import LARGE_TENSOR_BYTES, SMALL_MODEL_BYTES
from sagemaker_mm.weights.entries import Entries, report_plain_load
from sagemaker_mm.wire.messages import WeightCache

# Reading variables copies them, so not all are read at once. But each turn optimises the graph twice.
_TURNS, _LEAST_TURN_BYTES = 4, 32 * 2**20
_READ_ONLY_TENSOR = rb"r--p .*/tensors/[0-9a-f]{64}"


def share_variables(session: Any, cache: WeightCache) -> None:
    """Whatever goes wrong, each variable keeps its value."""
    sizes = {each: size for each in session.graph.get_operations() if (size := _size(each)) >= LARGE_TENSOR_BYTES}
    if sum(sizes.values()) < SMALL_MODEL_BYTES:
        return
    entries = Entries(cache)
    try:
        entries.pool.check_fits(sum(sizes.values()))
        with session.graph.as_default():
            checks = [tf.raw_ops.VarIsInitializedOp(resource=each.outputs[0]) for each in sizes]
            has_value = dict(zip(sizes, callable_of(session, fetch=[each.name for each in checks])(), strict=True))
            for variables in _in_turns({each: size for each, size in sizes.items() if has_value[each]}):
                _move(session, variables, entries)
    except Exception as error:
        report_plain_load(error)
    allow_writes(_READ_ONLY_TENSOR)  # TensorFlow maps them read-only, yet updates variables in place


def _size(operation: Any) -> int:
    """0 for anything but a resource variable of numbers in a fixed shape."""
    if operation.type != "VarHandleOp" or not (dtype := operation.get_attr("dtype")).is_numeric:
        return 0
    return int((tf.TensorShape(operation.get_attr("shape")).num_elements() or 0) * dtype.size)


def _in_turns(sizes: dict[Any, int]) -> Iterator[list[Any]]:
    enough = max(_LEAST_TURN_BYTES, sum(sizes.values()) // _TURNS)
    turn, taken = [], 0
    for variable, size in sizes.items():
        turn.append(variable)
        if (taken := taken + size) >= enough:
            yield turn
            turn, taken = [], 0
    if turn:
        yield turn


def _move(session: Any, variables: list[Any], entries: Entries) -> None:
    reads = [tf.raw_ops.ReadVariableOp(resource=each.outputs[0], dtype=each.get_attr("dtype")) for each in variables]
    values = callable_of(session, fetch=[each.name for each in reads])()
    _, files = entries.hold("savedmodel", [[value.reshape(-1).view(np.uint8).data] for value in values])
    writes = []
    for number, (variable, read, value, file) in enumerate(zip(variables, reads, values, files, strict=True)):
        mapped = tf.raw_ops.ImmutableConst(dtype=read.dtype, shape=value.shape, memory_region_name=str(file))
        mapped.op._set_attr("_scoped_allocator", tf.compat.v1.AttrValue(list={}))  # or it is folded into a copy
        mapped.op._set_attr("_variable", tf.compat.v1.AttrValue(i=number))  # or equal tensors get one mapping
        writes.append(tf.raw_ops.AssignVariableOp(resource=variable.outputs[0], value=mapped))
    callable_of(session, target=[each.name for each in writes])()
