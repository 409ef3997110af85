"""The table of frameworks. A framework recognises a model's files, loads them, and maps arrays to arrays."""

from sagemaker_mm.errors import NoRoom, ServingError, explain
from sagemaker_mm.frameworks import (
    catboost,
    keras,
    lightgbm,
    mlflow,
    onnx,
    savedmodel,
    sklearn,
    torch,
    transformers,
    triton,
    xgboost,
)
from sagemaker_mm.frameworks.declaration import Framework, Sample
from sagemaker_mm.specs.model import CodeKind

# For a model that its own code loads, whatever its files are.
OWN_CODE = Framework(
    name="python",
    reported_as="python",
    module="sagemaker_mm.frameworks.own_code",
    runs_code=(CodeKind.TOOLKIT, CodeKind.ARCHIVE),
    sample=Sample("sagemaker_mm.frameworks.own_code:write_sample"),
    rehearses_scripts=True,
    forks_for_a_gpu=True,
)

FRAMEWORKS = {
    each.name: each
    for each in (
        onnx.ONNX,
        torch.TORCHSCRIPT,
        torch.PT2,
        savedmodel.SAVEDMODEL,
        xgboost.XGBOOST,
        sklearn.SKLEARN,
        lightgbm.LIGHTGBM,
        catboost.CATBOOST,
        keras.KERAS,
        mlflow.MLFLOW,
        *mlflow.WITHOUT_MLFLOW,
        triton.TRITON_PYTHON,
        triton.ENSEMBLE,
        transformers.TRANSFORMERS,
        OWN_CODE,
    )
}

MODEL_SUFFIXES = tuple(dict.fromkeys(suffix for each in FRAMEWORKS.values() for suffix in each.suffixes))
REMEDIES = {module: remedy for each in FRAMEWORKS.values() for module, remedy in each.remedies.items()}


def explain_failure(error: BaseException, context: str) -> ServingError:
    """As `explain`, for code that may have used any framework."""
    for cause in filter(None, (error, error.__cause__)):
        if any(each.is_out_of_memory(cause) for each in FRAMEWORKS.values()):
            return NoRoom(f"{context}: out of memory. {type(cause).__name__}: {str(cause).strip()[-2000:]}")
    return explain(error, context)
