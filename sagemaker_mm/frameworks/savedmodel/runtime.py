"""TensorFlow SavedModels, run as TensorFlow Serving runs them: a session loaded by tag.

`tf.saved_model.load` rejects some TF1 exports, and rebuilds Python objects that serving never uses.
"""

import contextlib
import os
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import json_format
from tensorflow.python.saved_model.loader_impl import SavedModelLoader

from sagemaker_mm.errors import NoRoom, ServingError
from sagemaker_mm.frameworks.runtime import LoadOptions, rejected
from sagemaker_mm.frameworks.savedmodel import looks_like_a_pattern
from sagemaker_mm.frameworks.savedmodel.callables import callable_of
from sagemaker_mm.frameworks.savedmodel.custom_operators import register_operators
from sagemaker_mm.frameworks.savedmodel.kernels import build_registries
from sagemaker_mm.frameworks.savedmodel.restoring import reason_for, restore
from sagemaker_mm.frameworks.savedmodel.sharing import share_variables
from sagemaker_mm.frameworks.savedmodel.signatures import in_order, read_signatures
from sagemaker_mm.frameworks.savedmodel.single_examples import run_one_by_one_if_needed
from sagemaker_mm.frameworks.savedmodel.trimming import drop_pythons_functions, drop_the_save_function
from sagemaker_mm.frameworks.savedmodel.warm_up import replay_warm_up_records
from sagemaker_mm.frameworks.servables import DEFAULT_SIGNATURE
from sagemaker_mm.tensors.signature import Shape, Signature, Tensors
from sagemaker_mm.tfs_api.tensorflow_import import tf

_BRANCHES = {"If", "StatelessIf", "Case", "StatelessCase", "While", "StatelessWhile"}

before_forking = build_registries


def after_forking() -> None:
    """TensorFlow seeds each kernel from the operating system, on first use."""


def write_sample(folder: Path) -> None:
    model = tf.Module()
    model.weight, model.bias = tf.Variable([[1.0]]), tf.Variable([1.0])

    @tf.function(input_signature=[tf.TensorSpec([None, 1])], autograph=False)  # type: ignore[untyped-decorator]
    def call(x: Any) -> Any:
        no_rows = x[:0]  # oneDNN would keep half a MiB of plans for a layer that really ran
        return tf.concat([x, tf.nn.relu(tf.nn.bias_add(no_rows @ model.weight, model.bias))], 0)

    tf.saved_model.save(model, str(folder / "1"), signatures=call)


def why_no_gpu() -> str | None:
    if tf.config.list_physical_devices("GPU"):
        return None
    return "TensorFlow sees no GPU; check the driver, and that tensorflow[and-cuda] is installed"


@dataclass(frozen=True, slots=True)
class _Callable:
    function: Any
    feeds: dict[str, Any]  # input name to NumPy dtype, in the function's order
    positions: dict[str, int]  # output name to place in the result
    single: dict[str, Shape]  # the inputs that take one example

    def run(self, inputs: Tensors) -> Tensors:
        values = self.function(*(inputs[name].astype(dtype, copy=False) for name, dtype in self.feeds.items()))
        return {name: _as_array(values[position]) for name, position in self.positions.items()}


class SavedModelRuntime:
    def __init__(self, path: str, options: LoadOptions) -> None:
        self.device = "gpu" if options.on_gpu else "cpu"
        self._callables: dict[str, _Callable] = {}
        lacking = None
        try:
            folder = _literal(path, self)
            meta_graph = SavedModelLoader(folder).get_meta_graph_def_from_tags(options.tags)
            drop_the_save_function(meta_graph)
            lacking = register_operators(meta_graph.graph_def)
            self._session = tf.compat.v1.Session(graph=tf.Graph(), config=_config(options, meta_graph.graph_def))
            restore(self._session, meta_graph, folder)
            if options.weight_cache and not options.on_gpu:
                share_variables(self._session, options.weight_cache)
            drop_pythons_functions(self._session.graph)
            # As dictionaries, so that the whole graph's message need not be kept alive.
            self.signature_defs = {name: _as_dictionary(each) for name, each in meta_graph.signature_def.items()}
            self._corrected = {name: self._as_in_the_graph(each) for name, each in meta_graph.signature_def.items()}
            self.signatures = read_signatures(self._corrected, options.config, path)
            # Building a callable places the graph, so a model that could never run fails here, not on its first call.
            self._callable(DEFAULT_SIGNATURE if DEFAULT_SIGNATURE in self.signatures else next(iter(self.signatures)))
        except tf.errors.ResourceExhaustedError as error:
            raise NoRoom(f"Out of memory while loading {path}: {reason_for(error)}") from None
        except (tf.errors.OpError, OSError, RuntimeError, ValueError, KeyError) as error:
            raise lacking or ServingError(f"TensorFlow cannot load {path}: {reason_for(error)}") from None
        if options.warm_up:
            replay_warm_up_records(self, path)

    def _as_in_the_graph(self, signature_def: Any) -> dict[str, Any]:
        """A signature made by hand may misstate a tensor's type or shape. TensorFlow Serving goes by its name alone."""
        for info in (*signature_def.inputs.values(), *signature_def.outputs.values()):
            with contextlib.suppress(KeyError, ValueError):  # only a call to that signature fails
                tensor = self._session.graph.get_tensor_by_name(info.name if ":" in info.name else f"{info.name}:0")
                info.name, info.dtype = tensor.name, tensor.dtype.as_datatype_enum
                if tensor.shape.rank is not None or tensor.op.type == "Placeholder":
                    info.tensor_shape.CopyFrom(tensor.shape.as_proto())
        return _as_dictionary(signature_def)

    def run(self, signature: Signature, inputs: Tensors) -> Tensors:
        try:
            call = self._callable(signature.name)
            return run_one_by_one_if_needed(call.run, call.single, inputs) if call.single else call.run(inputs)
        except tf.errors.ResourceExhaustedError as error:
            raise NoRoom(f"The model ran out of memory: {reason_for(error)}") from None
        except (tf.errors.InvalidArgumentError, tf.errors.OutOfRangeError) as error:
            raise rejected(inputs, reason_for(error)) from None
        except tf.errors.OpError as error:
            raise ServingError(f"The model raised {type(error).__name__}: {reason_for(error)}") from error

    def _callable(self, name: str) -> _Callable:
        if name not in self._callables:
            inputs, outputs = self._corrected[name]["inputs"], self._corrected[name]["outputs"]
            tensor = self._session.graph.get_tensor_by_name
            feeds = {key: tensor(info["name"]).dtype.as_numpy_dtype for key, info in inputs.items()}
            fetches = list(dict.fromkeys(info["name"] for info in outputs.values()))
            function = callable_of(self._session, feed=[inputs[key]["name"] for key in feeds], fetch=fetches)
            positions = {key: fetches.index(outputs[key]["name"]) for key in in_order(outputs)}
            shapes = {key: tensor(info["name"]).shape for key, info in inputs.items()}
            single = {key: tuple(shape) for key, shape in shapes.items() if shape.rank == 0 or shape[:1] == [1]}
            self._callables[name] = _Callable(function, feeds, positions, single)
        return self._callables[name]


load = SavedModelRuntime


def _config(options: LoadOptions, graph: Any) -> Any:
    """Without two optimisations where they have nothing to do, since they take a fifth of a small model's load."""
    bodies = (graph.node, *(each.node_def for each in graph.library.function))
    rewrites = {
        "disable_tfg_optimizer": not any(node.op in _BRANCHES for body in bodies for node in body),
        "memory_optimization": "DEFAULT_MEM_OPT" if options.on_gpu else "NO_MEM_OPT",
    }
    return tf.compat.v1.ConfigProto(
        intra_op_parallelism_threads=options.threads,
        inter_op_parallelism_threads=options.inter_op_threads,
        allow_soft_placement=True,
        graph_options={"rewrite_options": rewrites},
        device_count={"GPU": int(options.on_gpu)},
        gpu_options={"allow_growth": True, "per_process_gpu_memory_fraction": options.gpu_memory_fraction},
    )


def _as_dictionary(message: Any) -> dict[str, Any]:
    return json_format.MessageToDict(
        message, preserving_proto_field_name=True, always_print_fields_with_no_presence=True
    )


def _literal(path: str, model: object) -> str:
    if not looks_like_a_pattern(path):
        return path
    # The descriptor lasts as long as the model, which may read its assets at any time.
    weakref.finalize(model, os.close, descriptor := os.open(path, os.O_RDONLY))
    return f"/proc/self/fd/{descriptor}"


def _as_array(value: Any) -> Any:
    array = np.asarray(value, dtype=object if isinstance(value, bytes) else None)
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array
