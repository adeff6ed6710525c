"""ai.onnx.ml's preprocessing, linear models and SVMs. Trees have their own file."""

from tests.support.models import noise
from tests.support.operators import (
    Case,
    assert_matches_onnx_runtime,
    assert_out_of_range,
    each_case,
    f32,
    i64,
    on,
    outputs,
)


def floats(*shape, seed=0):
    """As the text of an attribute."""
    return str([round(x, 3) for x in noise(*shape, seed=seed).reshape(-1).tolist()])


ROWS = f32([[1, -2, 0.5], [0, 0, 0], [-1, -3, -0.25], [0.3, 2, 1]])
LABELLED = outputs("int64", "float")


def svm(classes, attributes):
    pairs = classes * (classes - 1) // 2
    attributes = attributes.format(a=floats(pairs, seed=3), b=floats(pairs, seed=4))
    return on(
        ROWS,
        f"""y, z = ai.onnx.ml.SVMClassifier<{attributes}, kernel_params=[0.4, 0.5, 2.0],
        classlabels_ints={list(range(5, 5 + classes))}, vectors_per_class={[2] * classes},
        support_vectors={floats(2 * classes, 3)}, rho={floats(pairs)},
        coefficients={floats(classes - 1, 2 * classes)}>(x)""",
        outputs=LABELLED,
    )


RARE = [
    on(ROWS, f"y = ai.onnx.ml.Scaler<offset={floats(3)}, scale={floats(3, seed=1)}>(x)"),
    *(on(ROWS, f'y = ai.onnx.ml.Normalizer<norm="{norm}">(x)') for norm in ["MAX", "L1", "L2"]),
    on(ROWS, "y = ai.onnx.ml.Binarizer<threshold=0.5>(x)"),
    on(ROWS, f"y = ai.onnx.ml.Imputer<imputed_value_floats={floats(3)}>(x)"),
    on((4,), "y = ai.onnx.ml.ArrayFeatureExtractor(x, i)", i=i64([[3], [0]])),
    Case(
        "y = ai.onnx.ml.FeatureVectorizer<inputdimensions=[2, 3]>(a, b)", {"a": (2, 3), "b": (2, 2)}
    ),
    on(i64([[4, 9], [-1, 2]]), "y = ai.onnx.ml.OneHotEncoder<cats_int64s=[9, -1, 4]>(x)"),
    on(
        i64(range(-2, 10)),
        f"""y = ai.onnx.ml.LabelEncoder<keys_int64s=[8, 1, -1, 4, 3], values_floats={floats(5)},
        default_float=7.0>(x)""",
    ),
    on(
        ROWS,
        f"""y = ai.onnx.ml.LinearRegressor<targets=2, coefficients={floats(2, 3)},
        intercepts={floats(2)}>(x)""",
    ),
    *(
        on(
            ROWS,
            f"""y, z = ai.onnx.ml.LinearClassifier<post_transform="{transform}",
            classlabels_ints={labels}, coefficients={floats(columns, 3)},
            intercepts={floats(columns)}>(x)""",
            outputs=LABELLED,
        )
        for transform, labels, columns in [
            ("SOFTMAX", [7, 3, 5], 3),
            ("SOFTMAX_ZERO", [7, 3, 5], 3),
            ("LOGISTIC", [7, 3], 2),
            ("LOGISTIC", [7, 3], 1),
            ("NONE", [7, 3], 1),
        ]
    ),
    on(
        f32([[0.1], [0.8], [0.999]]),
        'y = ai.onnx.ml.LinearRegressor<post_transform="PROBIT", coefficients=[1.0]>(x)',
    ),
    *(
        on(
            ROWS,
            f"""y = ai.onnx.ml.SVMRegressor<{attributes}, n_supports=2, rho=[0.1],
            kernel_params=[0.4, 0.5, 3.0], support_vectors={floats(2, 3)},
            coefficients={floats(2)}>(x)""",
        )
        for attributes in ['kernel_type="POLY"', 'kernel_type="SIGMOID", one_class=1']
    ),
    svm(2, 'kernel_type="RBF"'),
    svm(2, 'post_transform="LOGISTIC"'),
    svm(4, 'kernel_type="POLY"'),
    svm(2, 'kernel_type="RBF", prob_a={a}, prob_b={b}'),
    svm(3, "prob_a={a}, prob_b={b}"),
]


@each_case(rare=RARE)
def test_operator_matches_onnx_runtime(provider, case, symbolic):
    assert_matches_onnx_runtime(case, provider, symbolic)


def test_an_unknown_category_names_its_node(provider):
    case = on(i64([1, 2]), "y = ai.onnx.ml.OneHotEncoder<cats_int64s=[1], zeros=0>(x)")
    assert_out_of_range(case, provider)
