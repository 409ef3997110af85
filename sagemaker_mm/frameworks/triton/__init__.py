"""Triton's backends. Those with a model file wrap a framework of ours; Python models and ensembles are entries."""

import os
from pathlib import Path
from typing import NamedTuple

from sagemaker_mm.frameworks.declaration import Framework

CONFIG_FILE = "config.pbtxt"

TRITON_PYTHON = Framework(
    name="triton-python",
    reported_as="triton-python",
    module=f"{__name__}.runtime",
    platform="python",
    looks_like="a Triton repository",
    marks_a_folder=(CONFIG_FILE, "model.savedmodel/"),
    usual_answers=("triton",),
    imports_as_it_loads=True,
    rehearses_scripts=True,
    forks_for_a_gpu=True,
)
ENSEMBLE = Framework(
    name="ensemble",
    reported_as="ensemble",
    module=f"{__name__}.runtime",
    platform="ensemble",
    usual_answers=("triton",),
    imports_as_it_loads=True,
    rehearses_scripts=True,
)


class Backend(NamedTuple):
    name: str
    platform: str
    file: str  # in a version's folder
    framework: str
    adapter: str  # as MODULE:CLASS, a `Model`
    model_type: str = ""  # FIL's


_GRAPH, _FOREST = f"{__name__}.graphs:GraphModel", f"{__name__}.forests:ForestModel"
BACKENDS = (
    Backend("onnxruntime", "onnxruntime_onnx", "model.onnx", "onnx", _GRAPH),
    Backend("pytorch", "pytorch_libtorch", "model.pt", "torchscript", f"{__name__}.torchscript:TorchModel"),
    Backend("tensorflow", "tensorflow_savedmodel", "model.savedmodel", "savedmodel", _GRAPH),
    Backend("python", "", "model.py", TRITON_PYTHON.name, f"{__name__}.scripts:ScriptModel"),
    Backend("", "ensemble", "", ENSEMBLE.name, f"{__name__}.ensembles:EnsembleModel"),
    Backend("fil", "", "xgboost.model", "xgboost", _FOREST, "xgboost"),
    Backend("fil", "", "xgboost.json", "xgboost", _FOREST, "xgboost_json"),
    Backend("fil", "", "xgboost.ubj", "xgboost", _FOREST, "xgboost_ubj"),
    Backend("fil", "", "model.txt", "lightgbm", _FOREST, "lightgbm"),
)

_WAYS_OUT = {
    ("tensorrt", "tensorrt_plan", "model.plan"): "A TensorRT plan needs NVIDIA's runtime. Serve the ONNX file that it "
    'was built from, with backend: "onnxruntime".',
    (
        "dali",
        "model.dali",
    ): "A DALI pipeline needs NVIDIA's library. Do its work in a model.py, with the Python backend.",
    ("openvino", "model.xml"): 'Serve the ONNX file that it was converted from, with backend: "onnxruntime".',
    ("tensorflow_graphdef", "model.graphdef"): "Save the GraphDef as a SavedModel, with tf.compat.v1.saved_model.",
    ("torch_aoti", "model.pt2"): "Serve the model as TorchScript, or from torch.export.save with no config.pbtxt.",
    ("treelite_checkpoint",): "Serve the scikit-learn or XGBoost file that it was made from.",
    ("vllm", "tensorrtllm"): "Serve the model's Hugging Face folder.",
}
REFUSED = {word: way_out for words, way_out in _WAYS_OUT.items() for word in words}  # backends, platforms and files


def holds_models(folder: Path) -> bool:
    """Whether it is a Triton model's folder, or holds one. Every load asks, so this opens next to nothing."""
    with os.scandir(folder) as entries:
        inner = [each.path for each in entries if each.is_dir() and not each.name.startswith(".")]
    return any(map(_is_a_model, (str(folder), *inner)))


def _is_a_model(folder: str) -> bool:
    """A config.pbtxt that merely lies beside a model is not Triton's. Only a script can do without one."""
    try:
        names = os.listdir(folder)
        versions = list(filter(str.isdigit, names))
        if CONFIG_FILE in names:
            return bool(versions) or _has(b"ensemble", f"{folder}/{CONFIG_FILE}")
        return any(_has(b"auto_complete_config", f"{folder}/{each}/model.py") for each in versions)
    except OSError:
        return False


def _has(word: bytes, file: str) -> bool:
    if not os.path.isfile(file):
        return False
    with open(file, "rb") as content:
        return word in content.read(1 << 20)
