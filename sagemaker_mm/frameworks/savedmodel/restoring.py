"""Puts a SavedModel's graph and values into a session, in the steps that TensorFlow Serving takes.

Python's own loader also builds a saver and plans each run, which costs a forked host a tenth of its memory.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from tensorflow.python.saved_model.loader_impl import get_asset_tensors

from sagemaker_mm.frameworks.savedmodel.callables import callable_of
from sagemaker_mm.tfs_api.tensorflow_import import tf

_INITIALISER = "__saved_model_init_op"
_INITIALISERS_OF_TF1 = ("saved_model_main_op", "legacy_init_op")
_HAVE_SAVED_VALUES = ("VarHandleOp", "Variable", "Mutable")  # the starts of operators' names


def restore(session: Any, meta_graph: Any, folder: str) -> None:
    known_then = meta_graph.meta_info_def.stripped_op_list
    with session.graph.as_default():
        tf.import_graph_def(meta_graph.graph_def, name="", producer_op_list=known_then)
    _restore_values(session, meta_graph, Path(folder, "variables/variables"))
    if name := _initialiser(meta_graph):
        operation = session.graph.get_operation_by_name(name.partition(":")[0])
        if operation.type != "NoOp" or operation.control_inputs:  # that of most models does nothing
            _run(session, name, get_asset_tensors(folder, meta_graph))


def _restore_values(session: Any, meta_graph: Any, checkpoint: Path) -> None:
    saver = meta_graph.saver_def
    if not saver.restore_op_name:
        if checkpoint.with_suffix(".index").exists() and any(
            node.op.startswith(_HAVE_SAVED_VALUES) for node in meta_graph.graph_def.node
        ):
            raise ValueError(
                "it has a checkpoint but no saver to read it with, which TensorFlow Serving needs too. "
                "Export it again with tf.saved_model.save, without experimental_skip_saver."
            )
        return
    operation = session.graph.get_operation_by_name(saver.restore_op_name.partition(":")[0])
    if operation.type == "StatefulPartitionedCall" and len(operation.inputs) == 1:  # the path, and nothing to fill
        return
    try:
        _run(session, operation.name, {saver.filename_tensor_name: str(checkpoint)})
    except (tf.errors.NotFoundError, tf.errors.DataLossError, tf.errors.OutOfRangeError) as error:
        raise OSError(f"a file in variables/ is missing or damaged: {reason_for(error)}") from None


def reason_for(error: Exception) -> str:
    """The cause, without the Python stack that TensorFlow wraps it in."""
    text = str(getattr(error, "message", error)).partition("Original stack trace")[0]
    return " ".join(text.rpartition("\nNode: ")[2].split())[:2000]


def _initialiser(meta_graph: Any) -> str | None:
    if _INITIALISER in meta_graph.signature_def:
        return str(meta_graph.signature_def[_INITIALISER].outputs[_INITIALISER].name)
    for key in _INITIALISERS_OF_TF1:
        if key in meta_graph.collection_def:
            if len(names := meta_graph.collection_def[key].node_list.value) != 1:
                raise ValueError(f"its {key} lists {len(names)} operations, but must list one.")
            return str(names[0])
    return None


def _run(session: Any, operation: str, paths: Mapping[str, bytes | str]) -> None:
    values = (np.array(os.fsencode(each), object) for each in paths.values())
    callable_of(session, feed=list(paths), target=[operation.partition(":")[0]])(*values)
