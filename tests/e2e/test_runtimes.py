"""What is particular to each framework."""

import base64
import io
import json
import shutil
import zipfile

import numpy as np
import pytest
from PIL import Image

from tests.support.server import answer_of, error_of
from tests.support.tfs import outputs_of, predict
from tests.zoo import ROWS, direct, linear
from tests.zoo.onnx_models import save, save_identity


@pytest.fixture
def call(server, zoo):
    """Loads a model, calls it once and unloads it."""

    def load_and_call(model, *request, **options):
        with server.loaded("m", zoo / model):
            return server.invoke("m", *request, **options)

    return load_and_call


def test_onnx_external_data(call):
    assert answer_of(call("onnx/external", ROWS)) == {"predictions": linear(ROWS)}


def test_onnx_strings(call):
    request = {"instances": ["naïve, café", {"b64": base64.b64encode("é".encode()).decode()}]}
    assert answer_of(call("onnx/strings", request)) == {"predictions": ["naïve, café", "é"]}
    assert "not UTF-8" in error_of(call("onnx/strings", {"instances": [{"b64": "/w=="}]}), 400)


def test_onnx_inputs_with_defaults_are_optional(call):
    assert answer_of(call("onnx/defaults", {"inputs": [1]})) == {"outputs": [2]}
    assert answer_of(call("onnx/defaults", {"inputs": {"x": [1], "factor": [5]}})) == {"outputs": [5]}


def test_onnx_extensions(call):
    assert answer_of(call("onnx/extensions", {"instances": ["quiet"]})) == {"predictions": ["QUIET"]}


def test_onnx_sequences_and_optionals(server, zoo):
    with server.loaded("m", zoo / "onnx/sequence"):
        for inputs, outputs in [
            ({"parts": [[1], [], [2, 3]]}, {"count": 3, "has_extra": False, "same": [[1], [], [2, 3]]}),
            ({"parts": [], "extra": [1]}, {"count": 0, "has_extra": True, "same": []}),
            ({"parts": [[4]], "extra": None}, {"count": 1, "has_extra": False, "same": [[4]]}),
        ]:
            assert answer_of(server.invoke("m", {"inputs": inputs})) == {"outputs": outputs}
        tensor = {"name": "parts", "datatype": "FP32", "shape": [3, 0], "data": []}
        assert answer_of(server.post("/v2/models/m/infer", json={"inputs": [tensor]}))["outputs"][0]["data"] == [3]


def test_onnx_types_that_numpy_lacks(server, tmp_path):
    with server.loaded(
        "m",
        save(
            tmp_path,
            "g (bfloat16[N] x, int4[N] n) => (bfloat16[N] y, float[N] m) { y = Identity(x) m = Cast<to = 1>(n) }",
            opset=21,
        ),
    ):
        rows = [{"x": 1.001, "n": -8}, {"x": 3, "n": 7}, {"x": 0.5, "n": 1}]
        assert answer_of(server.invoke("m", rows))["predictions"] == [
            {"y": 1, "m": -8},
            {"y": 3, "m": 7},
            {"y": 0.5, "m": 1},
        ]
        assert "takes int4, and 8 is out of its range" in error_of(server.invoke("m", [{"x": 1, "n": 8}]), 400)


@pytest.mark.parametrize("model", ["imputes", "neighbours", "forest", "words"])
def test_a_converted_pipeline_answers_as_scikit_learn_does(call, zoo, model):
    case = direct(zoo / "scikit-learn" / model)
    predictions = answer_of(call(f"scikit-learn/{model}", {"instances": case["rows"]}))["predictions"]
    np.testing.assert_allclose(np.ravel(predictions), case["predictions"], rtol=1e-4)


def test_null_is_refused_where_nothing_would_fill_it_in(server, zoo, configured, call):
    assert "'area'" in error_of(call("scikit-learn/imputes", [{"rooms": 1, "area": None}]), 400)
    assert "missing_values" in error_of(
        call(configured(zoo / "scikit-learn/forest", "missing_values = false"), [[1, None]]), 400
    )
    assert (
        call(configured(zoo / "torchscript/scripted-squeezes", "missing_values = true"), "1,,3", "text/csv").text
        == '{"predictions":[1.0,NaN,3.0]}'
    )


def test_text_in_and_out(call):
    response = call("onnx/strings", "Hello, wörld\r\nagain\r\n".encode(), "text/plain", "text/csv")
    assert response.text == '"Hello, wörld"\nagain\n'
    assert "text/plain" in error_of(call("onnx/strings", "Hello, world", "text/csv"), 400)


def test_a_broken_label_file_fails_the_load_of_an_image_model_and_errors_name_the_archive(server, tmp_path):
    folder = save_identity(tmp_path / "model", "float[N, 3, 8, 8]")
    (folder / "index_to_name.json").write_text("{")
    archive = shutil.make_archive(tmp_path / "packed", "zip", folder)
    assert f"labels in {archive}/index_to_name.json" in error_of(server.load("m", archive), 500)


def test_onnx_maps_as_scikit_learn_exports_them(call):
    expected = [{"label": 1, "probability": {"no": 0.25, "yes": 0.75}}]
    assert answer_of(call("onnx/zipmap", [[0.25, 0.75]])) == {"predictions": expected}
    assert call("onnx/zipmap", [[0.25, 0.75]], accept="text/csv").text == "1,0.25,0.75\n"
    assert "pickle" in error_of(call("onnx/zipmap", [[0.25, 0.75]], accept="application/x-npz"), 406)


def test_torchscript_runs_in_evaluation_mode_on_float32(call):
    assert answer_of(call("torchscript/scripted", [[1, 2, 3, 4]])) == {"predictions": linear(ROWS[:1])}


def test_torchscript_inputs_can_be_declared(server, zoo, configured):
    toml = '[inputs.counts]\ndtype = "int64"\nshape = [-1]\n[inputs.values]\nshape = [-1, 2]'
    with server.loaded("m", configured(zoo / "torchscript/scripted-pair", toml)):
        outputs = answer_of(server.invoke("m", {"inputs": {"values": [[0, 0]], "counts": [2**53 + 2]}}))["outputs"]
        assert outputs["total"] == [2**53 + 3]
        assert "[-1, 2]" in error_of(server.invoke("m", {"inputs": {"values": [[0]], "counts": [1]}}), 400)


@pytest.mark.parametrize(
    ("toml", "complaint"),
    [
        ("[inputs.typo]\nshape = [1]", "the inputs are: x"),
        ("[inputs.x]\nshape = [-1, 5]", "shape [-1, 5]"),
        ('[inputs.x]\ndtype = "int64"', "dtype int64"),
    ],
)
def test_a_declaration_cannot_contradict_the_model(server, zoo, configured, toml, complaint):
    assert complaint in error_of(server.load("m", configured(zoo / "onnx/linear", toml)), 500)


def test_torchscript_plain_and_optional_arguments(call):
    model, inputs = "torchscript/scripted-options", {"x": [1], "words": ["a"]}
    assert answer_of(call(model, {"inputs": inputs})) == {"outputs": {"output_0": [2], "output_1": ["A"]}}
    assert answer_of(call(model, {"inputs": inputs | {"factor": 5}}))["outputs"]["output_0"] == [5]
    assert "no input 'facter'" in error_of(call(model, {"inputs": inputs | {"facter": 5}}), 400)


def test_torchscript_dictionaries_and_tuples(server, zoo, call, configured):
    request = {"inputs": {"state.1": [1], "state.0": [100], "batch.x": [10, 20], "batch.ids": [1]}}
    assert answer_of(call("torchscript/nested", request)) == {"outputs": [119]}
    scripted = zoo / "torchscript/scripted-nested"
    assert '[inputs."batch.KEY"]' in error_of(server.load("m", scripted), 500)
    declared = configured(scripted, '[inputs."batch.x"]\n[inputs."batch.ids"]\ndtype = "int64"')
    assert answer_of(call(declared, request)) == {"outputs": [119]}


def test_an_exception_in_the_model_is_a_500_that_quotes_it(call):
    assert "ValueError: the sum is negative" in error_of(call("torchscript/scripted-raises", [-1]), 500)


@pytest.mark.parametrize("kind", ["torchscript", "pt2"])
def test_a_model_saved_in_training_mode_is_reported(server, zoo, kind):
    with server.loaded(f"{kind} in training", zoo / kind / "training"), server.loaded("fine", zoo / kind / "linear"):
        assert f"[{kind} in training] The model was saved in training mode (aten::dropout)" in server.log
        assert "[fine] The model was saved" not in server.log


def test_integers_are_not_rounded_into_a_dtype_that_was_only_assumed(call):
    np.save(array := io.BytesIO(), np.array([2**24 + 1]))
    assert "[inputs.x]" in error_of(call("torchscript/scripted-raises", array.getvalue()), 400)


def test_one_record_gives_one_line_even_when_the_model_squeezes(call):
    assert call("torchscript/scripted-squeezes", "1,2,3", "text/csv", "text/csv").text == "1.0,2.0,3.0\n"


def as_if_saved_on_a_gpu(content):
    """Torch names the device in the graph, in the list of weights, and in the pickle of the example inputs."""
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(result := io.BytesIO(), "w") as new:
        for name in old.namelist():
            part = old.read(name)
            if name.endswith(".json"):
                part = part.replace(b'"cpu", "index": null', b'"cuda", "index": 1')
            elif name.endswith(".pkl"):
                part = part.replace(b"\3\0\0\0cpu", b"\6\0\0\0cuda:1")
            new.writestr(name, as_if_saved_on_a_gpu(part) if name.endswith(".pt") else part)
    return result.getvalue()


def test_pt2_that_was_exported_on_a_gpu(call, zoo, tmp_path):
    content = as_if_saved_on_a_gpu((zoo / "pt2/linear/model.pt2").read_bytes())
    assert b'"cuda"' in content
    assert b"cuda:1" in content
    (tmp_path / "model.pt2").write_bytes(content)
    assert answer_of(call(tmp_path, ROWS)) == {"predictions": linear(ROWS)}


def test_pt2_that_returns_a_dataclass(call):
    assert answer_of(call("pt2/dataclass", {"inputs": [3]})) == {"outputs": {"doubled": [6], "negated": [-3]}}


def test_torchvision_operators(call):
    inputs = {"boxes": [[0, 0, 9, 9], [0, 0, 9, 8], [20, 20, 30, 30]], "scores": [0.5, 0.9, 0.7]}
    assert answer_of(call("torchscript/scripted-suppress", {"inputs": inputs})) == {"outputs": [1, 2]}


def test_a_detector_gives_one_prediction_for_each_picture(server, zoo):
    pictures, found = direct(zoo / "torchscript/detector").values()

    def check(predictions, *indexes):
        for prediction, index in zip(predictions, indexes, strict=True):
            assert prediction.keys() == {"boxes", "scores", "labels"}
            for key, value in prediction.items():
                np.testing.assert_allclose(value, found[index][key], atol=1e-4)

    with server.loaded("m", zoo / "torchscript/detector"):
        two = {"instances": pictures[:2]}  # and two boxes in each, so that no shape tells boxes from pictures
        check(answer_of(server.invoke("m", two))["predictions"], 0, 1)
        check(answer_of(server.invoke("m", {"instances": pictures[2:]}))["predictions"], 2)
        check(map(json.loads, server.invoke("m", two, accept="application/jsonlines").iter_lines()), 0, 1)
        columns = answer_of(server.invoke("m", {"inputs": pictures[:2]}))["outputs"]
        check([{key: rows[index] for key, rows in columns.items()} for index in (0, 1)], 0, 1)
        assert [len(line.split(",")) for line in server.invoke("m", two, accept="text/csv").text.split()] == [12, 12]
        np.save(array := io.BytesIO(), np.float32(pictures[:2]))
        check(answer_of(server.invoke("m", array.getvalue()))["predictions"], 0, 1)
        apart = np.load(io.BytesIO(server.invoke("m", two, accept="application/x-npz").content))
        by_grpc = outputs_of(predict(server.grpc_port("m"), {"name": "m"}, images=np.float32(pictures[:2])))
        for each in (apart, by_grpc):
            check([{key: each[f"{key}.{index}"] for key in columns} for index in (0, 1)], 0, 1)
        tensor = {"name": "images", "datatype": "FP32", "shape": [2, 3, 16, 16], "data": pictures[:2]}
        outputs = answer_of(server.post("/v2/models/m/infer", json={"inputs": [tensor]}))["outputs"]
        check([{each["name"]: json.loads(each["data"][index]) for each in outputs} for index in (0, 1)], 0, 1)
        assert len(answer_of(server.invoke("m", {"instances": pictures}))["predictions"]) == 3  # of two sizes
        Image.new("RGB", (16, 16)).save(picture := io.BytesIO(), "PNG")
        assert len(answer_of(server.invoke("m", picture.getvalue()))["predictions"]) == 1


@pytest.mark.parametrize("rows", [[[1, 2], [3, 4]], [[1, -1]], [[1, 2], [-1, -1], [-1, 5]]])
def test_a_list_is_split_by_example_only_if_its_length_follows_them(call, rows):
    positives = [[value for value in row if value > 0] for row in rows]
    assert answer_of(call("torchscript/scripted-positives", rows)) == {"predictions": positives}
    heads = [{"output_0": [value + 1 for value in row], "output_1": [value * 2 for value in row]} for row in rows]
    assert answer_of(call("torchscript/scripted-heads", rows)) == {"predictions": heads}


def test_pt2_with_a_list_for_its_fixed_number_of_examples(call):
    assert answer_of(call("pt2/positives", [[1, -1, 2], [-1, 3, 4]])) == {"predictions": [[1, 2], [3, 4]]}


def test_pt2_with_a_dynamic_number(call):
    assert answer_of(call("pt2/repeats", {"inputs": {"x": [7], "times": 4}})) == {"outputs": [7] * 4}


def test_a_check_in_one_of_torchs_layers_blames_the_input(call):
    assert "expected 4D input" in error_of(call("torchscript/normalises", [[1, 2]]), 400)


@pytest.mark.parametrize(
    "words", ["std::bad_alloc", "CUDA out of memory", 'File "code/__torch__/torch/nn.py" size mismatch']
)
def test_a_callers_words_do_not_choose_the_status(call, words):
    assert words in error_of(call("torchscript/scripted-echoes", {"inputs": words}), 500)
    assert error_of(call("onnx/parses", {"inputs": [words]}), 400)


@pytest.mark.parametrize(("model", "size"), [("torchscript/scripted-greedy", 2**50), ("onnx/greedy", [2**50])])
def test_running_out_of_memory_in_a_call(call, model, size):
    assert "out of memory" in error_of(call(model, {"inputs": size}), 507)


def test_forked_models_do_not_share_a_random_stream(call):
    assert answer_of(call("torchscript/scripted-random", [0])) != answer_of(call("torchscript/scripted-random", [0]))


def test_pt2_with_a_keyword_argument_in_bfloat16(call):
    assert answer_of(call("pt2/bfloat16", ROWS)) == {"predictions": linear(ROWS)}


@pytest.mark.parametrize("model", ["state-dict", "old-state-dict"])
def test_a_state_dict_is_told_what_it_lacks(server, zoo, model):
    message = error_of(server.load("m", zoo / "torchscript" / model), 404)
    assert "state dict" in message
    assert "architecture) is missing" in message
    assert "torch.jit.save" in message


def test_tensorflow_signatures(call):
    request = {"signature_name": "negated", "inputs": [[1, 2, 3, 4]]}
    assert answer_of(call("savedmodel/linear", request)) == {"outputs": [[-1, -2, -3, -4]]}
    message = error_of(call("savedmodel/linear", request | {"signature_name": "nope"}), 400)
    assert "one of: negated, serving_default" in message


def test_tensorflow_strings_tables_and_assets(call):
    assert answer_of(call("savedmodel/strings", {"instances": ["dog", {"b64": "/wA="}]}))["predictions"] == [
        {"id": 1, "loud": "DOG", "word_bytes": {"b64": "ZG9n"}},
        {"id": -1, "loud": {"b64": "/wA="}, "word_bytes": {"b64": "/wA="}},
    ]


def test_a_tensorflow_model_that_decodes_images_gets_the_bytes(call):
    Image.new("RGB", (5, 7)).save(picture := io.BytesIO(), "PNG")
    assert answer_of(call("savedmodel/decodes-images", picture.getvalue())) == {"predictions": [[7, 5, 3]]}


def test_a_tf1_export_serves_its_highest_version(call):
    assert answer_of(call("savedmodel/half-plus", {"instances": [1.0, 2.0, 5.0]})) == {"predictions": [3.5, 4, 5.5]}


@pytest.mark.parametrize("collection", ["saved_model_main_op", "legacy_init_op"])
def test_a_tf1_export_fills_its_table_from_its_assets(call, collection):
    assert answer_of(call(f"savedmodel/{collection}", {"instances": ["dog", "eel"]})) == {"predictions": [1, -1]}


def test_values_that_only_a_checkpoint_holds(server, call, zoo):
    assert answer_of(call("savedmodel/mutable-table", {"instances": ["dog", "eel"]})) == {"predictions": [4, -1]}
    assert answer_of(call("savedmodel/first-checkpoint-format", {"instances": [2]})) == {"predictions": [6]}
    assert "no saver" in error_of(server.load("n", zoo / "savedmodel/no-saver"), 500)


def test_a_savedmodel_needs_its_checkpoint_only_if_it_has_values_there(server, zoo, tmp_path):
    in_need = ("keras", "half-plus", "mutable-table")
    for name in ("scalar", *in_need):
        shutil.copytree(zoo / "savedmodel" / name, tmp_path / name, ignore=shutil.ignore_patterns("variables"))
    with server.loaded("m", tmp_path / "scalar"):
        assert answer_of(server.invoke("m", {"instances": [1]})) == {"predictions": [2]}
    for name in in_need:
        assert "variables/ is missing" in error_of(server.load("m", tmp_path / name), 500)


def test_a_signature_traced_with_one_number_takes_several(call):
    assert answer_of(call("savedmodel/one-row", {"instances": [2, 3, 4]})) == {"predictions": [3, 3.5, 4]}


def test_other_shapes_that_tensorflow_serving_takes(call):
    assert answer_of(call("savedmodel/one-pair", [[1, 2], [3, 4]])) == {"predictions": [[1, 20], [3, 40]]}
    assert answer_of(call("savedmodel/scalar", {"instances": [1, 2]})) == {"predictions": [2, 3]}
    assert "[-1, 2]" in error_of(call("savedmodel/one-pair", [[1], [3]]), 400)  # it would broadcast


def test_a_graph_traced_with_one_example_does_not_mix_several(server, zoo):
    first, second = [[1], [2]], [[3], [-4]]
    with server.loaded("m", zoo / "savedmodel/one-example"):
        assert answer_of(server.invoke("m", [{"x": first, "factor": 2}, {"x": second, "factor": 10}])) == {
            "predictions": [
                {"flat": [2, 4], "positive": [2, 4], "total": 6},
                {"flat": [30, -40], "positive": [30], "total": -10},
            ]
        }
        shared = {"x": [first, second], "factor": 2}
        assert answer_of(server.invoke("m", {"inputs": shared}))["outputs"]["total"] == [6, -2]
        assert "takes one example" in error_of(server.invoke("m", {"inputs": shared | {"factor": [1, 2, 3]}}), 400)


def test_the_graph_is_trusted_over_its_signatures(server, zoo):
    def rest(verb, signature, **body):
        return server.post(f"/v1/models/m:{verb}", json={"signature_name": signature, **body})

    with server.loaded("m", zoo / "savedmodel/hand-signed"):
        assert answer_of(server.invoke("m", {"instances": [1.0, 2.0, 5.0]})) == {"predictions": [3.5, 4, 5.5]}
        assert answer_of(rest("regress", "regress", examples=[{"x": 1.0}, {"x": 2.0}])) == {"results": [3.5, 4]}
        assert answer_of(rest("classify", "classify", examples=[{"x": 1.0}])) == {"results": [[["", 3.5]]]}
        assert answer_of(rest("predict", "misstated", instances=[[1, 2**53]])) == {"predictions": [[2, 2**53 + 1]]}
        assert "absent:0" in error_of(rest("predict", "broken", instances=[1.0]), 400)


def test_tensorflow_text(call, zoo):
    words = direct(zoo / "savedmodel/text")["words"]
    assert answer_of(call("savedmodel/text", {"instances": ["Große  Straße"]})) == {"predictions": words}


def test_the_package_with_a_missing_operator_is_named(multi_model, zoo, tmp_path):
    for module in ("tensorflow_text", "onnxruntime_extensions"):
        (tmp_path / f"{module}.py").touch()  # it hides the installed one
    with multi_model(PYTHONPATH=tmp_path) as server:
        assert "StringUpper. Add onnxruntime-extensions to" in error_of(server.load("m", zoo / "onnx/extensions"), 500)
        message = error_of(server.load("m", zoo / "savedmodel/text"), 500)
        assert "CaseFoldUTF8" in message
        assert "Add tensorflow-text to" in message


def test_a_saved_model_without_signatures_is_refused(server, zoo):
    assert "signatures=" in error_of(server.load("m", zoo / "savedmodel/no-signature"), 500)
