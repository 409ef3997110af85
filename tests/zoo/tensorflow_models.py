import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
import tensorflow_text
from sklearn.datasets import load_iris
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

from tests.zoo import BIAS, ROWS, TABLE, WEIGHTS, record

tf1 = tf.compat.v1


def save(folder, module=None, **signatures):
    functions = {name: tf.function(code).get_concrete_function(*specs) for name, (code, *specs) in signatures.items()}
    tf.saved_model.save(module or tf.Module(), str(folder / "1"), signatures=functions)


def spec(name, shape, dtype=tf.float32):
    return tf.TensorSpec(shape, dtype, name)


def save_contract_models(root):
    module = tf.Module()
    module.weights, module.bias = tf.Variable(WEIGHTS), tf.Variable(BIAS)
    save(
        root / "linear",
        module,
        serving_default=(lambda x: {"y": x @ module.weights + module.bias}, spec("x", [None, 4])),
        negated=(lambda x: {"y": -x}, spec("x", [None, 4])),
    )
    served = tf.saved_model.load(str(root / "linear/1"))
    record(root / "linear", y=served.signatures["serving_default"](x=tf.constant(ROWS))["y"])

    def pair(values, counts):
        return {"scaled": values * tf.cast(counts, tf.float32)[:, None], "total": counts + 1}

    def lookup(ids):
        return {"value": tf.gather(TABLE, ids), "rows": tf.zeros_like(ids) + tf.size(ids, tf.int64)}

    save(root / "pair", serving_default=(pair, spec("values", [None, 2]), spec("counts", [None], tf.int32)))
    save(root / "lookup", serving_default=(lookup, spec("ids", [None], tf.int64)))


def save_string_models(root):
    vocabulary = root / "vocabulary.txt"
    vocabulary.write_text("cat\ndog\n")
    module = tf.Module()
    lines = tf.lookup.TextFileIndex
    module.table = tf.lookup.StaticHashTable(
        tf.lookup.TextFileInitializer(str(vocabulary), tf.string, lines.WHOLE_LINE, tf.int64, lines.LINE_NUMBER), -1
    )

    def text(word):
        return {"id": module.table.lookup(word), "loud": tf.strings.upper(word), "word_bytes": word}

    save(root / "strings", module, serving_default=(text, spec("word", [None], tf.string)))
    vocabulary.unlink()  # the model must use its own copy, under assets/

    def measure(image_bytes):
        return {"shape": tf.shape(tf.io.decode_png(image_bytes[0]))[None]}

    save(root / "decodes-images", serving_default=(measure, spec("image_bytes", [None], tf.string)))


def save_tf1_model(folder, offset):
    """In the manner of TensorFlow Serving's half_plus_two: x can be fed, or parsed from an Example."""
    with tf.Graph().as_default(), tf1.Session() as session:
        slope, shift = (tf1.Variable(value, use_resource=False) for value in (0.5, offset))
        examples = tf1.placeholder(tf.string, [None], name="examples")
        x = tf.identity(tf1.parse_example(examples, {"x": tf1.FixedLenFeature([1], tf.float32)})["x"])
        y = slope * x + shift
        session.run(tf1.global_variables_initializer())
        builder = tf1.saved_model.Builder(str(folder))
        signatures = {
            "serving_default": tf1.saved_model.predict_signature_def({"x": x}, {"y": y}),
            "regress_x_to_y": tf1.saved_model.regression_signature_def(examples, y),
            "classify_x_to_y": tf1.saved_model.classification_signature_def(examples, None, y),
        }
        builder.add_meta_graph_and_variables(session, ["serve"], signatures)
        builder.save()


def save_hand_signed_model(folder):
    """As the first exporters wrote them: no shapes, every tensor called a float, and a collection gone stale."""

    def signature(method, inputs, outputs, **declared):
        inputs, outputs = (
            {key: tf1.TensorInfo(name=name, dtype="DT_FLOAT", **declared) for key, name in each.items()}
            for each in (inputs, outputs)
        )
        return tf1.saved_model.build_signature_def(inputs, outputs, f"tensorflow/serving/{method}")

    with tf.Graph().as_default(), tf1.Session() as session:
        examples = tf1.placeholder(tf.string, name="examples")
        x = tf.identity(tf1.parse_example(examples, {"x": tf1.FixedLenFeature([1], tf.float32)})["x"], name="x")
        tf.add(tf1.Variable(0.5, use_resource=False) * x, 3, name="y")
        tf.add(tf1.placeholder(tf.int64, [None, 2], name="pairs"), 1, name="next")
        session.run(tf1.global_variables_initializer())
        signatures = {
            "serving_default": signature("predict", {"x": "x:0"}, {"y": "y:0"}),
            "regress": signature("regress", {"inputs": "examples:0"}, {"outputs": "y:0"}),
            "classify": signature("classify", {"inputs": "examples:0"}, {"scores": "y:0"}),
            "misstated": signature("predict", {"pairs": "pairs"}, {"y": "next"}, tensor_shape={"dim": [{"size": 7}]}),
            "broken": signature("predict", {"x": "x:0"}, {"y": "absent:0"}),
        }
        builder = tf1.saved_model.Builder(str(folder))
        builder.add_meta_graph_and_variables(session, ["serve"], signatures)
        builder._saved_model.meta_graphs[0].collection_def["summaries"].node_list.value.append("pruned:0")
        builder.save()


def save_text_model(folder):
    def split(text):
        words = tensorflow_text.WhitespaceTokenizer().tokenize(tensorflow_text.case_fold_utf8(text))
        return {"words": words.to_tensor()}

    save(folder, serving_default=(split, spec("text", [None], tf.string)))
    record(folder, words=[[word.decode() for word in row] for row in split(["Große  Straße"])["words"].numpy()])


def save_keras_model(folder):
    keras.utils.set_random_seed(0)
    iris = load_iris()
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(16, "relu"), keras.layers.Dense(3, "softmax")])
    model.compile(keras.optimizers.Adam(0.05), "sparse_categorical_crossentropy")
    model.fit(iris.data, iris.target, batch_size=150, epochs=80, verbose=0)
    model.export(str(folder / "1"), verbose=False)
    flowers = np.float32(iris.data[[0, 60, 120]])
    record(folder, flowers=iris.data[[0, 60, 120]], probabilities=model(flowers))


def save_counter(folder, deltas):
    """Its state shows how many warm-up records were replayed."""
    module = tf.Module()
    module.total = tf.Variable(0.0)
    save(folder, module, serving_default=(lambda delta: {"total": module.total.assign_add(delta)}, spec("delta", [])))
    (folder / "1/assets.extra").mkdir()
    with tf.io.TFRecordWriter(str(folder / "1/assets.extra/tf_serving_warmup_requests")) as writer:
        for delta in deltas:
            request = {"inputs": {"delta": tf.make_tensor_proto(delta)}}
            writer.write(PredictionLog(predict_log={"request": request}).SerializeToString())


def save_tf1_vocabulary(folder, collection):
    """Its table is filled from an asset, by an operation that old and newer releases list under different names."""
    folder.parent.mkdir(parents=True)
    (words := folder.parent / "words.txt").write_text("cat\ndog\n")
    with tf.Graph().as_default(), tf1.Session() as session:
        file, x = tf.constant(str(words), name="file"), tf1.placeholder(tf.string, [None])
        table = tf1.lookup.StaticHashTable(tf.lookup.TextFileInitializer(file, tf.string, -2, tf.int64, -1), -1)
        tf1.add_to_collection(collection, tf1.tables_initializer())
        builder = tf1.saved_model.Builder(str(folder))
        signatures = {"serving_default": tf1.saved_model.predict_signature_def({"x": x}, {"y": table.lookup(x)})}
        builder.add_meta_graph_and_variables(session, ["serve"], signatures, assets_collection=[file])
        builder.save()
    words.unlink()


def save_with_state(root):
    """What only a checkpoint holds, in forms other than the usual one."""
    module = tf.Module()
    module.table = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1)
    module.table.insert(["dog"], [4])
    call = tf.function(lambda x: module.table.lookup(x), [tf.TensorSpec([None], tf.string)])
    tf.saved_model.save(module, str(root / "mutable-table/1"), signatures=call)
    options = tf.saved_model.SaveOptions(experimental_skip_saver=True)
    tf.saved_model.save(module, str(root / "no-saver/1"), signatures=call, options=options)
    with tf.Graph().as_default(), tf1.Session() as session:
        x = tf1.placeholder(tf.float32, [None])
        y = x * tf1.Variable(3.0, use_resource=False)
        session.run(tf1.global_variables_initializer())
        builder = tf1.saved_model.Builder(str(root / "first-checkpoint-format/1"))
        signatures = {"serving_default": tf1.saved_model.predict_signature_def({"x": x}, {"y": y})}
        builder.add_meta_graph_and_variables(session, ["serve"], signatures, saver=tf1.train.Saver(write_version=1))
        builder.save()


def main(root):
    save_with_state(root)
    for collection in ("saved_model_main_op", "legacy_init_op"):
        save_tf1_vocabulary(root / collection / "1", collection)
    save_counter(root / "warmed", [1.0, 10.0])
    save_counter(root / "badly-warmed", [1.0, "ten"])
    save(
        root / "greedy",
        serving_default=(lambda size: {"y": tf.reduce_sum(tf.random.normal(size))}, spec("size", [1], tf.int64)),
    )
    save_contract_models(root)
    save_string_models(root)
    save_tf1_model(root / "half-plus/00000123", 2.0)
    save_tf1_model(root / "half-plus/124", 3.0)
    save_hand_signed_model(root / "hand-signed/1")
    save_text_model(root / "text")
    save(root / "one-pair", serving_default=(lambda x: {"y": x * [1, 10]}, spec("x", [1, 2])))
    save(root / "scalar", serving_default=(lambda x: {"y": x + 1}, spec("x", [])))

    def flatten(x, factor):
        flat = tf.reshape(x, [tf.shape(x)[0], -1]) * factor  # tracing folds the 1 into the graph
        return {"flat": flat, "positive": flat[flat > 0], "total": tf.reduce_sum(flat)}

    save(root / "one-example", serving_default=(flatten, spec("x", [1, 2, 1]), spec("factor", [])))
    save_keras_model(root / "keras")
    save(root / "one-row", serving_default=(lambda x: {"y": x / 2 + 2}, spec("x", [1])))
    tf.saved_model.save(tf.Module(), str(root / "no-signature/1"))


if __name__ == "__main__":
    main(Path(sys.argv[1]) / "savedmodel")
