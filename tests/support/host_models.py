"""Models whose values include strings, sequences and maps."""

import onnx

HEADER = '<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 4, "com.microsoft": 1]>'


CONSTANTS = """<int64[1] first = {0}, int64[1] second = {1}, int64[1] back = {-1}, int64 zero = {0},
    int64 one = {1}, int64 two = {2}, int64 last = {-1}, int64[2] pair = {1, 2},
    float naught = {0}>"""


def model_of(signature, body):
    return onnx.parser.parse_model(
        f"{HEADER} g {signature} {CONSTANTS} {{ {body} }}"
    ).SerializeToString()


CLASSIFIER = model_of(
    "(float[n, 4] x) => (string[n] label, seq(map(string, float)) chances)",
    """label, scores = ai.onnx.ml.LinearClassifier<classlabels_strings=["no", "maybe", "yes"],
        coefficients=[1., 0., 2., 0., 0., 1., 0., -1., -1., 1., 0., 1.], intercepts=[0., 0.1, 0.2],
        post_transform="SOFTMAX">(x)
    chances = ai.onnx.ml.ZipMap<classlabels_strings=["no", "maybe", "yes"]>(scores)""",
)
