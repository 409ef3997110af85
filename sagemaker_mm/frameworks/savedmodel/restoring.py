"""Puts a SavedModel's graph and values into a session, in the steps that TensorFlow Serving takes.

Python's own loader also builds a saver and plans each run, which costs a forked host a tenth of its memory.
"""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from tensorflow.python.saved_model.loader_impl import get_asset_tensors

from sagemaker_mm.tfs_api.tensorflow_import import config_pb2, tf

_INITIALISER = "__saved_model_init_op"
_INITIALISERS_OF_TF1 = ("saved_model_main_op", "legacy_init_op")
_VARIABLES = {"VarHandleOp", "Variable", "VariableV2"}


def restore(session: Any, meta_graph: Any, folder: str) -> None:
    known_then = meta_graph.meta_info_def.stripped_op_list
    with session.graph.as_default():
        tf.import_graph_def(meta_graph.graph_def, name="", producer_op_list=known_then)
    saver, checkpoint = meta_graph.saver_def, f"{folder}/variables/variables"
    if saver.restore_op_name:
        if os.path.exists(f"{checkpoint}.index"):
            _run(session, saver.restore_op_name, {saver.filename_tensor_name: os.fsencode(checkpoint)})
        elif any(node.op in _VARIABLES for node in meta_graph.graph_def.node):
            raise OSError("it has variables, but no variables/variables.index with their values")
    if name := _initialiser(meta_graph):
        operation = session.graph.get_operation_by_name(name.partition(":")[0])
        if operation.type != "NoOp" or operation.control_inputs:  # that of most models does nothing
            _run(session, name, get_asset_tensors(folder, meta_graph))


def _initialiser(meta_graph: Any) -> str | None:
    if _INITIALISER in meta_graph.signature_def:
        return str(meta_graph.signature_def[_INITIALISER].outputs[_INITIALISER].name)
    listed = (meta_graph.collection_def[key] for key in _INITIALISERS_OF_TF1 if key in meta_graph.collection_def)
    return next((name for each in listed for name in each.node_list.value), None)


def _run(session: Any, operation: str, paths: Mapping[str, bytes | str]) -> None:
    options = config_pb2.CallableOptions(feed=list(paths), target=[operation.partition(":")[0]])
    session._make_callable_from_options(options)(*(np.array(os.fsencode(each), object) for each in paths.values()))
