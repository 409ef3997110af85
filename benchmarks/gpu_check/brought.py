"""Writes one group of models as people bring them, and prints a request for each with its library's answer on the CPU.

Arguments: the group, a folder, and cpu or gpu.
"""

import json
import sys
from pathlib import Path

from benchmarks.gpu_check.models import ROWS, Skipped, require
from tests.support.files import write

NETWORK = "torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.Tanh(), torch.nn.Linear(64, 3))"
LOADER = f"""
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

def model_fn(folder):
    network = {NETWORK}
    network.load_state_dict(torch.load(f"{{folder}}/weights.pth"))
    return network
"""
PREDICTOR = """
def predict_fn(rows, network):
    return network.to(DEVICE)(rows.to(DEVICE)).detach()
"""
HANDLER = """
network = None

def handle(requests, context):
    global network
    gpu = context.system_properties["gpu_id"]
    device = "cpu" if gpu is None else f"cuda:{gpu}"
    if requests is None:
        network = model_fn(context.system_properties["model_dir"]).to(device)
    else:
        return [network(torch.tensor(each["body"], device=device)).tolist() for each in requests]
"""
TRITON_MODEL = """
import os
import triton_python_backend_utils as utils

class TritonPythonModel:
    def initialize(self, arguments):
        self.network = model_fn(os.path.dirname(__file__)).to(DEVICE)

    def execute(self, requests):
        return [utils.InferenceResponse([self.answer(each)]) for each in requests]

    def answer(self, request):
        rows = torch.from_dlpack(utils.get_input_tensor_by_name(request, "INPUT__0").to_dlpack())
        return utils.Tensor.from_dlpack("OUTPUT__0", self.network(rows.to(DEVICE)).detach())
"""
TRITON_CONFIG = """
backend: "%s"
max_batch_size: 8
input {name: "INPUT__0" data_type: TYPE_FP32 dims: 16}
output {name: "OUTPUT__0" data_type: TYPE_FP32 dims: 3}
instance_group {kind: KIND_GPU}
"""
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "cat", "sat", "on", "a", "warm", "mat"]
TEXTS = ["the cat sat", "a warm mat on the cat"]


def scripts(root, device):
    import torch

    network, rows = eval(NETWORK).eval(), ROWS.tolist()
    expected = network(torch.tensor(ROWS)).tolist()

    def with_weights(name, files, weights="weights.pth"):
        torch.save(network.state_dict(), write(root / name, files) / weights)
        return name

    yield with_weights("model_fn alone", {"code/inference.py": LOADER}), rows, expected
    at_once = LOADER.replace("return network", "return network.to(DEVICE)")
    yield with_weights("predict_fn", {"code/inference.py": at_once + PREDICTOR}), rows, expected
    manifest = json.dumps({"runtime": "python", "model": {"modelName": "m", "handler": "handler.py"}})
    yield with_weights("mar", {"MAR-INF/MANIFEST.json": manifest, "handler.py": LOADER + HANDLER}), rows, expected

    tensor = {"name": "INPUT__0", "shape": ROWS.shape, "datatype": "FP32", "data": ROWS.ravel().tolist()}
    request, answer = {"inputs": [tensor]}, {"outputs": [{"data": [value for row in expected for value in row]}]}
    files = {"m/config.pbtxt": TRITON_CONFIG % "python", "m/1/model.py": LOADER + TRITON_MODEL}
    yield with_weights("Triton, Python", files, "m/1/weights.pth"), request, answer
    (write(root / "Triton, Torch", {"m/config.pbtxt": TRITON_CONFIG % "pytorch"}) / "m/1").mkdir()
    torch.jit.trace(network.to(device), torch.tensor(ROWS).to(device)).save(root / "Triton, Torch/m/1/model.pt")
    yield "Triton, Torch", request, answer


def networks(root, device):
    """Each is saved from the device, and calls on another of NVIDIA's libraries or kernels."""
    import torch
    from torch import nn

    class Recurrent(nn.LSTM):
        def forward(self, steps):
            return super().forward(steps)[0][:, -1]

    convolution = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    for name, network, example in [
        ("convolution", convolution, torch.randn(2, 3, 8, 8)),
        ("LSTM", Recurrent(4, 8, batch_first=True), torch.randn(2, 5, 4)),
        ("attention", nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), torch.randn(2, 5, 8)),
        ("half precision", nn.Linear(4, 2).half(), torch.randn(2, 4).half()),
    ]:
        request, answer = {"instances": example.tolist()}, {"predictions": network.eval()(example).tolist()}
        network, example = network.to(device), example.to(device)
        for form in ("TorchScript", "pt2"):
            (folder := root / f"{name}, {form}").mkdir()
            if form == "pt2":
                torch.export.save(torch.export.export(network, (example,)), folder / "model.pt2")
            else:
                torch.jit.trace(network, example, check_trace=False).save(folder / "model.pt")
            yield folder.name, request, answer


def hugging_face(root, device):
    require("transformers", "peft", "sentence_transformers")
    import peft
    import transformers
    from sentence_transformers import SentenceTransformer

    tokenizer = transformers.BertTokenizer(vocab={word: number for number, word in enumerate(WORDS)})
    sizes = {"vocab_size": len(WORDS), "num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": 32}
    sizes["initializer_range"] = 0.3  # or every text would get much the same answer

    def saved(name, model, task, **parameters):
        model.eval().save_pretrained(root / name)
        tokenizer.save_pretrained(root / name)
        answer = transformers.pipeline(task, model, tokenizer=tokenizer, device="cpu")(TEXTS, **parameters)
        return name, {"inputs": TEXTS, "parameters": parameters}, answer

    bert = transformers.BertConfig(intermediate_size=64, **sizes)
    yield saved("classifier", transformers.BertForSequenceClassification(bert), "text-classification")
    yield saved("masked", transformers.BertModel(bert), "feature-extraction")
    generator = transformers.GPT2LMHeadModel(transformers.GPT2Config(bos_token_id=2, eos_token_id=3, **sizes))
    yield saved("generator", generator, "text-generation", do_sample=False, max_new_tokens=6)

    base = transformers.AutoModelForSequenceClassification.from_pretrained(root / "classifier")
    adapted = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False))
    yield saved("LoRA adapter", adapted, "text-classification")

    (encoder := SentenceTransformer(str(root / "masked"), device="cpu")).save(str(root / "sentences"))
    write(root / "sentences", {"sagemaker-mm.toml": 'task = "sentence-embeddings"'})
    yield "sentences", {"inputs": TEXTS}, encoder.encode(TEXTS).tolist()


GROUPS = {"scripts": scripts, "networks": networks, "Hugging Face": hugging_face}

if __name__ == "__main__":
    try:
        require("torch")
        import torch

        torch.manual_seed(0)
        for case in GROUPS[sys.argv[1]](Path(sys.argv[2]), "cuda" if sys.argv[3] == "gpu" else "cpu"):
            print(json.dumps(dict(zip(("name", "request", "answer"), case, strict=True)), default=float))
    except Skipped as reason:
        print(json.dumps({"skipped": str(reason)}))
