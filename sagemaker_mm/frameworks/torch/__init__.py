"""Torch's two formats: TorchScript, and programs saved by torch.export."""

import dataclasses
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path

from sagemaker_mm.errors import NotFound, ServingError, is_from_native_code
from sagemaker_mm.frameworks.declaration import Framework, Sample, install_extra, is_a

_SUFFIXES = (".pt", ".pth", ".pt2", ".ts", ".torchscript")
_WEIGHTS_ONLY = (
    "holds a state dict or a pickled object: the weights are there, but the model's code (its architecture) is "
    "missing. Add a code/inference.py with a model_fn that loads them, or load them into the model's class and save "
    "that with torch.export.save or torch.jit.save."
)
_FAILED_ALLOCATION = re.compile(
    r"\[enforce fail at alloc_cpu\.cpp:\d+\].* can't allocate memory|std::bad_alloc"
    r"|(CUDA|HIP)( error:)? out of memory|(CUDA|cuDNN) error: \w+_ALLOC_FAILED"
)


def _format_of(file: Path) -> str | None:
    """Torch's suffixes are used loosely, so the members of the zip decide. Nothing is unpickled."""
    suffix = file.suffix.lower()
    if suffix in (".safetensors", ".ckpt"):
        raise NotFound(f"{file} {_WEIGHTS_ONLY}")
    if suffix not in _SUFFIXES and file.name != "pytorch_model.bin":
        return None
    with file.open("rb") as content:
        if content.read(1) == b"\x80":  # a bare pickle, as torch.save wrote before 1.6
            raise NotFound(f"{file} {_WEIGHTS_ONLY}")
        try:
            members = {name.partition("/")[2] or name for name in zipfile.ZipFile(content).namelist()}
        except zipfile.BadZipFile as error:
            raise ServingError(f"{file} is corrupt, or not a TorchScript or .pt2 file: {error}") from None
    if members & {"archive_format", "serialized_exported_program.json"}:
        return "pt2"
    if "constants.pkl" in members:
        return "torchscript"
    if "data.pkl" in members:
        raise NotFound(f"{file} {_WEIGHTS_ONLY}")
    raise ServingError(f"{file} is a zip file, but not one that Torch wrote.")


def cause_in(error: BaseException) -> str:
    """TorchScript puts a traceback of the model's own source before the cause."""
    text = str(error).strip()
    is_scripted = text.startswith("The following operation failed in the TorchScript interpreter")
    return re.split(r"\n[\w.]*(?:Error|Exception): ", text, maxsplit=1)[-1] if is_scripted else text


def _is_out_of_memory(error: BaseException) -> bool:
    """Only the GPU's allocator has an exception of its own."""
    if not isinstance(error, RuntimeError):
        return False
    if type(error).__module__.startswith("torch") and type(error).__name__ == "OutOfMemoryError":
        return True
    return is_from_native_code(error) and _FAILED_ALLOCATION.match(cause_in(error)) is not None


def _adopts(model: object, imports: Sequence[str]) -> bool:
    """A script written for AWS's Torch container expects tensors, whatever it keeps its modules in."""
    return is_a(model, "torch.nn.modules.module.Module") or ("torch" in imports and not hasattr(model, "predict"))


TORCHSCRIPT = Framework(
    name="torchscript",
    reported_as="torch",
    module="sagemaker_mm.frameworks.torch.torchscript",
    platform="pytorch_torchscript",
    library="Torch",
    package="torch",
    distributions=("torch",),
    remedies=dict.fromkeys(["torch", "torchvision"], install_extra("torch")),
    recognise=lambda file: file if _format_of(file) == "torchscript" else None,
    looks_like="a TorchScript file",
    suffixes=_SUFFIXES,
    marks_a_folder=("*.safetensors", "pytorch_model.bin"),
    is_plain_data=lambda file: True,  # Torch's own interpreter reads it, and can reach no Python
    adopts=_adopts,
    adopter="sagemaker_mm.frameworks.torch.adopted:AdoptedModule",
    sharer="sagemaker_mm.frameworks.torch.sharing:share_returned",
    default_loader="sagemaker_mm.frameworks.torch.adopted:load_lone_file",
    forks_for_a_gpu=True,
    gpu_releaser="torch.cuda:empty_cache",
    sample=Sample("sagemaker_mm.frameworks.torch.samples:write_traced"),
    script_sample=Sample("sagemaker_mm.frameworks.torch.samples:write_with_script"),
    is_out_of_memory=_is_out_of_memory,
)
PT2 = dataclasses.replace(
    TORCHSCRIPT,
    name="pt2",
    module="sagemaker_mm.frameworks.torch.pt2",
    platform="pytorch_export",
    recognise=lambda file: file if _format_of(file) == "pt2" else None,
    looks_like="a .pt2 file",
    is_plain_data=lambda file: False,  # it holds pickles, and Python for its guards
    sample=Sample("sagemaker_mm.frameworks.torch.samples:write_exported"),
    script_sample=None,
)
