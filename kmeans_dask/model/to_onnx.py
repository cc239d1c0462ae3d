"""Writes a model as an ONNX graph, which prepares rows and labels them in float64.

A missing value is NaN from the inputs to the end, where its row gets the label -1.
"""

from typing import Any

import numpy as np

import kmeans_dask
from kmeans_dask.engine.chunks import Transform
from kmeans_dask.errors import SettingError
from kmeans_dask.io.columns import FIRST_HASH, spellings
from kmeans_dask.io.manifest import import_extra
from kmeans_dask.model import transforms
from kmeans_dask.model.model import Model

#: The versions of the operator sets and of the file format, which runtimes have had since 2022.
_OPSETS, _IR_VERSION = {"": 17, "ai.onnx.ml": 3}, 8
#: The most values in the centres. A graph holds them twice, and a protobuf message ends at 2 GB.
_MOST_VALUES = 10**8


class _Graph:
    """The inputs, nodes and constants of an ONNX graph, to which each call adds one node."""

    def __init__(self, prefix: str = "kmeans") -> None:
        self.onnx = import_extra("onnx", "onnx", "to_onnx")
        self._prefix = prefix
        self._inputs: list[Any] = []
        self._nodes: list[Any] = []
        self._constants: list[Any] = []

    def __call__(self, operator: str, *inputs: Any, output: str = "", **attributes: Any) -> str:
        """Add a node, and return its output's name. An input that is no name is a constant."""
        output = output or f"{self._prefix}/{operator}_{len(self._nodes)}"
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        self._nodes.append(self.onnx.helper.make_node(operator, names, [output], **attributes))
        return output

    def _constant(self, value: Any) -> str:
        name = f"{self._prefix}/constant_{len(self._constants)}"
        self._constants.append(self.onnx.numpy_helper.from_array(np.asarray(value), name))
        return name

    def _described(self, name: str, kind: str, shape: list[Any]) -> Any:
        element = getattr(self.onnx.TensorProto, kind)
        return self.onnx.helper.make_tensor_value_info(name, element, shape)

    def input(self, name: str, kind: str, *shape: Any) -> str:
        self._inputs.append(self._described(name, kind, [*shape]))
        return name

    def finished(self, outputs: dict[str, str]) -> Any:
        """Return the GraphProto. `outputs` gives the type of each output, with a value per row."""
        described = [self._described(name, kind, ["rows"]) for name, kind in outputs.items()]
        parts = self._nodes, self._prefix, self._inputs, described, self._constants
        return self.onnx.helper.make_graph(*parts)


def model_to_onnx(model: Model) -> Any:
    """Return the model as a ModelProto, as `Clusterer.to_onnx` describes it."""
    order, offsets = model.flat_rule("ONNX")
    centres, metric = model.assigner.centres[order], model.assigner.metric
    if centres.size > _MOST_VALUES:
        raise SettingError(
            f"A model with {centres.size:,} values in its centres is too large for ONNX, where the "
            f"limit is {_MOST_VALUES:,}. Export the centres as .npy, or use predict."
        )
    node = _Graph()
    rows = _read(node, model)
    for transform in model.transforms:
        rows = _transformed(node, model, transform, rows)
    if metric.norm == "absolute":  # One centre at a time, or rows × k × features would be held.
        body = _Graph("centre")
        cost = _costs(body, rows, body.input("centre/values", "DOUBLE", model.width), "absolute")
        scan = {"body": body.finished({cost: "DOUBLE"}), "num_scan_inputs": 1}
        costs = node("Transpose", node("Scan", centres, **scan))
    else:  # |x - c|² less |x|², about an origin among the centres, where little cancels.
        origin = np.median(centres, axis=0)
        products = node("MatMul", node("Sub", rows, origin), -2 * (centres - origin).T)
        costs = node("Add", products, np.square(centres - origin).sum(axis=1) + offsets)
    nearest = node("ArgMin", costs, axis=1, keepdims=0)
    cost = _costs(node, rows, node("Gather", centres, nearest), metric.norm)
    cost = node("Mul", cost, metric.cost_factor)
    labels = node("Gather", order.astype(np.int64), nearest)
    outputs = [model.result_name(name) for name in ("label", "distance")]
    node("Where", node("IsNaN", cost), -1, labels, output=outputs[0])
    node("Sqrt" if metric.cost_is_squared else "Identity", cost, output=outputs[1])
    graph = node.finished(dict(zip(outputs, ("INT64", "DOUBLE"), strict=True)))
    opsets = [node.onnx.helper.make_opsetid(*pair) for pair in _OPSETS.items()]
    about = {"producer_name": "kmeans-dask", "producer_version": kmeans_dask.__version__}
    if model.feature_names:
        about["doc_string"] = f"The columns, in order: {list(model.feature_names)}"
    return node.onnx.helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION, **about)


def _is_text(codes: list[float]) -> bool:
    return any(FIRST_HASH <= code < transforms.MISSING_CODE for code in codes)


def _read(node: _Graph, model: Model) -> str:
    """Add the inputs, and return them as one matrix of raw rows, with codes for categories."""
    if (encoding := model.encoding) and any(map(_is_text, encoding.codes)):
        columns, inputs = [], model.input_names
        for name, codes, names in zip(inputs, encoding.codes, encoding.names, strict=True):
            column = node.input(name, "STRING" if _is_text(codes) else "DOUBLE", "rows", 1)
            if _is_text(codes):
                # Two more codes stand for a missing value, and for a category that is new.
                found = dict.fromkeys(sorted(spellings("", *model.markers.null_values)), len(codes))
                for i in np.flatnonzero(np.not_equal(codes, transforms.MISSING_CODE)):
                    found |= dict.fromkeys(sorted(spellings(names[i])), int(i))
                table: Any = {"keys_strings": [*found], "values_int64s": [*found.values()]}
                places = node("LabelEncoder", column, domain="ai.onnx.ml", **table)
                column = node("Gather", [*codes, np.nan, -FIRST_HASH], places)
            columns.append(column)
        rows = node("Concat", *columns, axis=1)
    else:
        rows = node.input("X", "DOUBLE", "rows", model.n_features)
    for marker in (np.inf, -np.inf, *model.markers.numbers):
        rows = node("Where", node("Equal", rows, marker), np.nan, rows)
    return rows


def _transformed(node: _Graph, model: Model, transform: Transform, rows: str) -> str:
    """Add the nodes of one of the model's transforms, and return the name of its result."""
    match transform:
        case transforms.Encoding():
            return _encoded(node, transform, rows)
        case transforms.Logarithm(columns=logged):
            logs = node("Mul", node("Sign", rows), node("Log", node("Add", node("Abs", rows), 1.0)))
            return node("Where", np.isin(np.arange(len(model.column_names)), logged), logs, rows)
        case transforms.Scaling(mean=mean, scale=scale):
            return node("Div", node("Sub", rows, mean), scale)
        case transforms.Whitening(mean=mean, forward=matrix):
            return node("MatMul", node("Sub", rows, mean), matrix.T)
        case transforms.UnitLength():
            return node("Div", rows, node("Sqrt", node("ReduceSumSquare", rows, axes=[1])))
    raise SettingError(f"ONNX cannot express the transform {type(transform).__name__}.")


def _encoded(node: _Graph, encoding: transforms.Encoding, rows: str) -> str:
    if encoding.fills is not None:
        rows = node("Where", node("IsNaN", rows), encoding.fills, rows)
    codes = np.concatenate([own or [np.nan] for own in encoding.codes])
    rows = node("Gather", rows, encoding.origins, axis=1)
    with np.errstate(over="ignore"):  # A fraction may have been stored as float32.
        rounded = np.where(np.abs(codes) < 2**23, codes.astype(np.float32), codes)
    is_equal = node("Or", node("Equal", rows, codes), node("Equal", rows, rounded))
    ones = node("Cast", is_equal, to=node.onnx.TensorProto.DOUBLE)
    return node("Where", node("Or", node("IsNaN", rows), np.isnan(codes)), rows, ones)


def _costs(node: _Graph, rows: str, centres: str, norm: str) -> str:
    """Add the nodes for each row's sum of squared or absolute differences from `centres`."""
    differences = node("Sub", rows, centres)
    terms = node("Abs", differences) if norm == "absolute" else node("Mul", *[differences] * 2)
    return node("ReduceSum", terms, [1], keepdims=0)
