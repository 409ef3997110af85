"""One small model of each kind that users bring, saved by its own tools. The answers come from NumPy or its library."""

import functools

import numpy as np

from benchmarks.peers.cases import describe, mlp_numbers
from benchmarks.peers.effort import FULL

SCRIPTS = {
    "savedmodel-script": """
import json

def input_handler(data, context):
    return json.dumps({"instances": json.load(data)["instances"]})

def output_handler(response, context):
    return response.content, context.accept_header
""",
    "torch-script": """
import os
import torch

def model_fn(model_dir):
    network = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 4))
    network.load_state_dict(torch.load(os.path.join(model_dir, "model.pth")))
    return network
""",
    "sklearn-script": """
import os
import joblib

def model_fn(model_dir):
    return joblib.load(os.path.join(model_dir, "model.joblib"))
""",
    "xgboost-script": """
import os
import xgboost

def model_fn(model_dir):
    return xgboost.Booster(model_file=os.path.join(model_dir, "model.ubj"))
""",
}


def torch_network(weights):
    import torch

    network = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 4)).eval()
    for parameter, array in zip(network.parameters(), weights.values(), strict=True):
        parameter.data = torch.tensor(array.T.copy())
    return network


def save_torchscript(folder, weights, x):
    import torch

    torch.jit.trace(torch_network(weights), torch.zeros(1, 32)).save(folder / "model.pt")


def save_pt2(folder, weights, x):
    import torch

    rows = {0: torch.export.Dim("rows")}
    program = torch.export.export(torch_network(weights), (torch.zeros(2, 32),), dynamic_shapes=(rows,))
    torch.export.save(program, folder / "model.pt2")


def save_state_dict(folder, weights, x):
    import torch

    torch.save(torch_network(weights).state_dict(), folder / "model.pth")


def save_savedmodel(folder, weights, x):
    import keras

    layers = [keras.Input((32,), name="x"), keras.layers.Dense(64, "relu"), keras.layers.Dense(4)]
    network = keras.Sequential(layers)
    network.set_weights(list(weights.values()))
    network.export(str(folder / "1"), verbose=False)


def training_table(weights):
    rows = np.random.default_rng(1).normal(size=(300, 32))
    return rows, np.maximum(rows @ weights["w1"], 0) @ weights["w2"][:, 0]


def save_sklearn(folder, weights, x):
    import joblib
    from sklearn import linear_model, pipeline, preprocessing

    model = pipeline.make_pipeline(preprocessing.StandardScaler(), linear_model.Ridge()).fit(*training_table(weights))
    joblib.dump(model, folder / "model.joblib")
    return model.predict(x)


def save_xgboost(folder, weights, x):
    import xgboost

    booster = xgboost.train({"max_depth": 4}, xgboost.DMatrix(*training_table(weights)), 20)
    booster.save_model(folder / "model.ubj")
    return booster.inplace_predict(x)


def save_lightgbm(folder, weights, x):
    import lightgbm

    booster = lightgbm.train({"max_depth": 4, "verbose": -1}, lightgbm.Dataset(*training_table(weights)), 20)
    booster.save_model(folder / "model.txt")
    return booster.predict(x)


def build(kind, save, root):
    """`save` returns the answers, unless they are the network's."""
    for number in range(FULL.models_of_a_kind):
        weights, x, y = mlp_numbers(number)
        (folder := root / str(number)).mkdir()
        own = save(folder, weights, x)
        describe(folder, {"x": x}, y if own is None else own[:, None])
        if kind in SCRIPTS:
            (folder / "code").mkdir()
            (folder / "code/inference.py").write_text(SCRIPTS[kind])


_SAVERS = {
    "torchscript": save_torchscript,
    "pt2": save_pt2,
    "torch-script": save_state_dict,
    "savedmodel": save_savedmodel,
    "savedmodel-script": save_savedmodel,
    "sklearn": save_sklearn,
    "sklearn-script": save_sklearn,
    "xgboost": save_xgboost,
    "xgboost-script": save_xgboost,
    "lightgbm": save_lightgbm,
}
BUILDERS = {kind: functools.partial(build, kind, save) for kind, save in _SAVERS.items()}
