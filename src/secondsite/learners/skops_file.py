"""Turn a scikit-learn estimator into bytes with skops, and back. Nothing is pickled.

Only the types of a fixed list are stored or loaded. None of them keeps its training rows, and none
runs compiled code on indices that a file could set, except for trees, which are checked here.
"""

import io
import json
import sys
import warnings
from collections.abc import Iterator
from copy import deepcopy
from typing import Any
from zipfile import ZIP_STORED, ZipFile, ZipInfo

import numpy as np

_SCIKIT_LEARN = {  # the names of the trusted types, by the part of the package that has them
    "linear_model": "LogisticRegression LogisticRegressionCV RidgeClassifier RidgeClassifierCV "
    "SGDClassifier Perceptron Hinge ModifiedHuber SquaredHinge",
    "svm": "LinearSVC",
    "discriminant_analysis": "LinearDiscriminantAnalysis QuadraticDiscriminantAnalysis",
    "naive_bayes": "GaussianNB BernoulliNB MultinomialNB ComplementNB",
    "neural_network": "MLPClassifier",
    "dummy": "DummyClassifier",
    "tree": "DecisionTreeClassifier DecisionTreeRegressor ExtraTreeClassifier Tree",
    "ensemble": "RandomForestClassifier ExtraTreesClassifier GradientBoostingClassifier "
    "HistGradientBoostingClassifier TreePredictor _BinMapper AdaBoostClassifier "
    "BaggingClassifier VotingClassifier StackingClassifier",
    "_loss": "HalfBinomialLoss CyHalfBinomialLoss ExponentialLoss CyExponentialLoss LogitLink "
    "HalfLogitLink Interval",
    "calibration": "CalibratedClassifierCV _CalibratedClassifier _SigmoidCalibration",
    "model_selection": "GridSearchCV RandomizedSearchCV KFold StratifiedKFold",
    "pipeline": "Pipeline FeatureUnion",
    "compose": "ColumnTransformer make_column_selector",
    "impute": "SimpleImputer MissingIndicator",
    "preprocessing": "StandardScaler MinMaxScaler MaxAbsScaler RobustScaler PowerTransformer "
    "Normalizer PolynomialFeatures OneHotEncoder OrdinalEncoder LabelEncoder LabelBinarizer "
    "FunctionTransformer",
    "decomposition": "PCA TruncatedSVD",
    "feature_selection": "VarianceThreshold SelectKBest SelectPercentile SelectFromModel RFE "
    "f_classif",
    "utils": "Bunch",
}
_OTHERS = {
    "builtins": "str int float bool object list tuple set dict slice",
    "collections": "defaultdict OrderedDict",
    "numpy": "ndarray dtype number bool str_ float32 float64 int32 int64 uint8 uint32 uint64 "
    "RandomState Generator log log1p sqrt",
}
_KEEP_ROWS = ("neighbors", "svm", "gaussian_process", "semi_supervised", "kernel_approximation")
_KEEP_VALUES = ("KNNImputer", "KernelPCA", "QuantileTransformer", "IsotonicRegression")
# What a fit leaves behind that prediction does not need. Some of it has a value for each patient.
_LEFT_OVER = (
    "oob_decision_function_", "_sample_weight", "cv_results_", "scorer_", "refit_time_",
    "_optimizer", "_scorer",
)  # fmt: skip
SCHEMA = "schema.json"


class NotStorable(ValueError):
    """An estimator cannot be stored, or a file holds one that may not be loaded."""


def to_bytes(estimator: Any) -> bytes:
    """Return the estimator without its left-overs, or raise `NotStorable` with the reason."""
    import skops.io  # it imports all of scikit-learn

    for part in _parts(estimator):  # before any of the user's code is run to copy it
        if hasattr(part, "get_params") and not isinstance(part, type):
            _require_trusted(type(part).__module__, type(part).__name__)
    try:
        copy = deepcopy(estimator)
        for part in _parts(copy):
            if hasattr(part, "get_params") and not isinstance(part, type):
                for name in _LEFT_OVER:
                    vars(part).pop(name, None)
                if "memory" in vars(part):  # a pipeline's cache, which is a folder of pickles
                    part.memory = None
            if type(part).__name__ == "_BinMapper":  # its bins lie between patients' values
                part.bin_thresholds_ = []
        archive = ZipFile(io.BytesIO(skops.io.dumps(copy)))
    except Exception as error:
        raise NotStorable(f"skops cannot write it ({type(error).__name__})") from None
    _trusted_types(schema := json.loads(archive.read(SCHEMA)))
    _require_sound(copy)
    # skops names objects by their addresses in memory, which differ from one run to the next.
    numbers: dict[int, int] = {}
    files: dict[str, str] = {}
    for node in _nodes(schema):
        if "__id__" in node:
            node["__id__"] = numbers.setdefault(node["__id__"], len(numbers) + 1)
        if "file" in node:
            node["file"] = files.setdefault(node["file"], f"{len(files)}.npy")
    with ZipFile(content := io.BytesIO(), "w") as renamed:
        renamed.writestr(ZipInfo(SCHEMA), json.dumps(schema, separators=(",", ":")))
        for old, new in files.items():
            renamed.writestr(ZipInfo(new), _without_padding(archive.read(old)))
    return content.getvalue()


def _without_padding(npy: bytes) -> bytes:
    """Zero the gaps between the fields of a tree's nodes, which hold whatever was in memory."""
    array = np.load(io.BytesIO(npy), allow_pickle=False)
    if not array.dtype.names:
        return npy
    clean = np.zeros(array.shape, array.dtype)
    for name in array.dtype.names:
        clean[name] = array[name]
    return npy[: len(npy) - clean.nbytes] + clean.data.tobytes()


def from_bytes(content: bytes) -> Any:
    """Return the estimator, or raise `ValueError` if it has other types or is not sound."""
    import skops.io
    from sklearn.exceptions import InconsistentVersionWarning

    try:
        archive = ZipFile(io.BytesIO(content))
        if any(entry.compress_type != ZIP_STORED for entry in archive.infolist()):
            raise NotStorable("it is compressed")
        trusted = _trusted_types(json.loads(archive.read(SCHEMA)))
        with warnings.catch_warnings(action="ignore", category=InconsistentVersionWarning):
            estimator = skops.io.loads(content, trusted=trusted)
        _require_sound(estimator)
    except Exception as error:
        raise ValueError(f"its classifier is refused: {error}") from None
    return estimator


def _nodes(value: Any) -> Iterator[dict[str, Any]]:
    """Yield each object's description in a skops schema."""
    if isinstance(value, dict):
        if isinstance(value.get("__loader__"), str):
            yield value
        value = list(value.values())
    for inner in value if isinstance(value, list) else ():
        if isinstance(inner, dict | list):
            yield from _nodes(inner)


def _trusted_types(schema: dict[str, Any]) -> list[str]:
    """Return the names of the schema's types, after making sure that each is on our list."""
    if schema["protocol"] < 2:  # those name a function in another place
        raise NotStorable("it is of an early protocol of skops")
    types: dict[tuple[str, str], None] = {}
    for node in _nodes(schema):
        if node["__loader__"] == "MethodNode":
            raise NotStorable("it holds a method")
        types[node["__module__"], node["__class__"]] = None
    for module, name in types:
        _require_trusted(module, name)
    return [f"{module}.{name}" for module, name in types]


def _require_trusted(module: str, name: str) -> None:
    package, part, *_ = *module.split("."), ""
    part = "_loss" if package == "_loss" else part  # as its compiled classes call their module
    of_sklearn = package in ("sklearn", "_loss")
    names = _SCIKIT_LEARN.get(part, "") if of_sklearn else _OTHERS.get(package, "")
    if name in names.split() and module in sys.modules:  # so that a file can import nothing
        return
    if of_sklearn and (part in _KEEP_ROWS or name in _KEEP_VALUES):
        raise NotStorable(f"{name} keeps the rows or the values of patients")
    raise NotStorable(f"{name} is not among the types that are known to be safe in a file")


def _inside(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return [*value, *value.values(), *getattr(value, "__dict__", {}).values()]
    if isinstance(value, np.ndarray):
        return value.ravel().tolist() if value.dtype.hasobject else []
    if isinstance(value, list | tuple | set):
        return list(value)
    is_sklearn = type(value).__module__.startswith("sklearn.")
    return list(getattr(value, "__dict__", {}).values()) if is_sklearn else []


def _parts(estimator: Any) -> list[Any]:
    """Return the estimator, and every object that it holds at any depth."""
    found, waiting = {}, [estimator]
    while waiting:
        if id(part := waiting.pop()) not in found:
            found[id(part)] = part
            waiting += _inside(part)
    return list(found.values())


def _require_sound(estimator: Any) -> None:
    """Refuse trees with which scikit-learn would read outside an array, or never reach a leaf.

    It checks only that the rows have `n_features_in_` columns, and then trusts every index.
    """
    from sklearn.dummy import DummyClassifier
    from sklearn.ensemble import GradientBoostingClassifier, HistGradientBoostingClassifier
    from sklearn.tree import BaseDecisionTree, DecisionTreeRegressor

    parts, checked = _parts(estimator), []
    for part in (part for part in parts if type(part).__module__.startswith("sklearn.")):
        state = getattr(part, "__dict__", {})
        if any(callable(getattr(type(part), name, None)) for name in state):
            raise NotStorable(f"a method of its {type(part).__name__} has been replaced")
        if state.get("memory") or not isinstance(state.get("func"), np.ufunc | None):
            raise NotStorable(f"its {type(part).__name__} names a cache, or code to run")
        width, sound = state.get("n_features_in_"), True
        if isinstance(part, BaseDecisionTree) and "tree_" in state:
            checked.append(tree := part.tree_)
            sound = 0 < tree.node_count <= tree.capacity and tree.n_outputs == 1
            sound = sound and tree.max_n_classes > 0
            sound = sound and _leads_to_leaves(
                tree.children_left == -1,
                tree.children_left,
                tree.children_right,
                tree.feature,
                width,
            )
        elif isinstance(part, GradientBoostingClassifier) and "estimators_" in state:
            stages = part.estimators_
            sound = stages.shape[1:] == (part.n_trees_per_iteration_,) == (1,)
            sound &= isinstance(part.init_, DummyClassifier | str) and not part._loss.is_multiclass
            sound &= all(
                type(stage) is DecisionTreeRegressor
                and stage.tree_
                and stage.n_features_in_ == width
                for stage in stages.ravel()
            )
        elif isinstance(part, HistGradientBoostingClassifier) and "_predictors" in state:
            checked += (trees := [tree for stage in part._predictors for tree in stage])
            if part._preprocessor is not None or part._bin_mapper.is_categorical_.any():
                raise NotStorable("its trees split on categories, which cannot be checked")
            sound = not state.get("_in_fit") and all(
                not nodes["is_categorical"].any()
                and _leads_to_leaves(
                    nodes["is_leaf"] > 0, nodes["left"], nodes["right"], nodes["feature_idx"], width
                )
                for nodes in (tree.nodes for tree in trees)
            )
        if not sound:
            raise NotStorable(f"the trees of its {type(part).__name__} are not sound")
    # A tree that anything else holds as well could be given rows of another width.
    held = [inner for part in parts for inner in _inside(part)] + [estimator]
    if sum(type(part).__name__ in ("Tree", "TreePredictor") for part in held) != len(checked):
        raise NotStorable("it has a tree outside a classifier of trees")


def _leads_to_leaves(
    leaf: np.ndarray, left: np.ndarray, right: np.ndarray, feature: np.ndarray, width: object
) -> bool:
    """Return whether each split reads one of `width` columns, and leads on to later nodes."""
    splits = np.flatnonzero(~leaf)
    children, columns = np.array([left[splits], right[splits]]), feature[splits]
    return (
        isinstance(width, int)
        and len(leaf) > 0
        and bool(((splits < children) & (children < len(leaf))).all())
        and bool(((columns >= 0) & (columns < width)).all())
    )
