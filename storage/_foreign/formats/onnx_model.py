"""The weights of an ONNX model. The numbers of the fields are those in onnx.proto.

The `onnx` package parses only whole files, weights included, so we walk the fields ourselves.
"""

from __future__ import annotations

import re

from ..._errors import Damage, Refusal
from ..._limits import require_count, require_depth
from ..base import Foreign
from ..protocol import Candidate
from ..strided_array import Strided
from .onnx_tensors import OnnxTensors
from .onnx_wire import WireField, WireReader

_Tree = dict[str, object]

_GRAPH, _PROPERTY, _FUNCTION = 7, 14, 25  # of a model
_ABOUT = {2: "producer_name", 3: "producer_version"}
_NODE, _INITIALIZER, _SPARSE_INITIALIZER = 1, 5, 15  # of a graph
_FUNCTION_NODE, _FUNCTION_NAMES = 7, (10, 1, 13)  # its domain, name and overload
_OUTPUT, _OPERATOR, _ATTRIBUTE = 2, 4, 5  # of a node
_NAME, _TENSOR, _SUBGRAPH, _SUBGRAPHS, _SPARSE_TENSOR = 1, 5, 6, 11, 22  # of an attribute
_MAX_SHAPE_LENGTH = 8  # in a constant that gives a shape


def fits(candidate: Candidate) -> bool:
    """The format has no signature. Writers start with its version, and then the next field."""
    if candidate.name.lower().endswith(".onnx") and candidate.head[0] == 8:
        return True
    return re.match(rb"\x08[\x03-\x1f][\x12\x1a\x22\x28\x32\x3a]", candidate.head) is not None


def read(candidate: Candidate) -> Foreign:
    tree: _Tree = {}
    metadata: dict[str, object] = {}
    has_graph = False
    with candidate.file.stream() as stream:
        walk = _GraphWalk(wire := WireReader(candidate.file, stream))
        for field in wire.fields(wire.whole):
            if field.number == _GRAPH:
                walk.graph(field, tree, 0)
                has_graph = True
            elif field.number == _FUNCTION:
                walk.function(field, tree)
            elif field.number == _PROPERTY:
                metadata.update([wire.pair(field)])
            elif field.number in _ABOUT and (text := wire.text(field)):
                metadata[_ABOUT[field.number]] = text
    walk.tensors.require_proportion()
    if not has_graph:
        raise Refusal("starts as an ONNX model does, but has no graph. It may be cut short.")
    if not tree:
        raise Refusal("is an ONNX model with no weights among its initializers and constants.")
    return Foreign(tree, "onnx", metadata, parts=walk.tensors.external_files())


def _is_weight(constant: object) -> bool:
    """Whether a constant is a weight. Hundreds are just a number, a shape or a list of axes."""
    if not isinstance(constant, Strided):
        return not isinstance(constant, str)
    is_shape = (
        constant.dtype == "int64" and constant.ndim == 1 and constant.size <= _MAX_SHAPE_LENGTH
    )
    return constant.ndim > 0 and constant.size > 0 and not is_shape


class _GraphWalk:
    """Puts each weight under its name, and a subgraph's under its node's first output."""

    def __init__(self, wire: WireReader) -> None:
        self._wire, self.tensors, self._count = wire, OnnxTensors(wire), 0

    def _put(self, tree: _Tree, name: str, value: object) -> None:
        self._count += 1
        require_count(self._count)
        if name in tree:
            raise Damage(f"two of its weights are named {name!r}")
        tree[name] = value

    def graph(self, message: WireField, tree: _Tree, depth: int) -> None:
        require_depth(depth)
        for field in self._wire.fields(message):
            if field.number == _INITIALIZER:
                self._put(tree, *self.tensors.dense(field))
            elif field.number == _SPARSE_INITIALIZER:
                self._put(tree, *self.tensors.sparse(field))
            elif field.number == _NODE:
                self._node(field, tree, depth)

    def function(self, message: WireField, tree: _Tree) -> None:
        inner: _Tree = {}
        names = dict.fromkeys(_FUNCTION_NAMES, "")
        for field in self._wire.fields(message):
            if field.number == _FUNCTION_NODE:
                self._node(field, inner, 1)
            elif field.number in names:
                names[field.number] = self._wire.text(field)
        if inner:
            self._put(tree, ":".join(filter(None, names.values())), inner)

    def _node(self, message: WireField, tree: _Tree, depth: int) -> None:
        wire, output, operator = self._wire, "", ""
        graphs: _Tree = {}
        constant: WireField | None = None
        for field in wire.fields(message):
            if field.number == _OUTPUT:
                output = output or wire.text(field)
            elif field.number == _OPERATOR:
                operator = wire.text(field)
            elif field.number == _ATTRIBUTE:
                constant = self._attribute(field, graphs, depth) or constant
        if graphs:
            self._put(tree, output, graphs)
        elif constant and operator == "Constant":
            read = self.tensors.dense if constant.number == _TENSOR else self.tensors.sparse
            if _is_weight(leaf := read(constant)[1]):
                self._put(tree, output, leaf)

    def _attribute(self, message: WireField, graphs: _Tree, depth: int) -> WireField | None:
        """Add the weights of any subgraphs to `graphs`. Gives its tensor, if it is one."""
        name, tensor, one, several, count = "", None, _Tree(), _Tree(), 0
        for field in self._wire.fields(message):
            if field.number == _NAME:
                name = self._wire.text(field)
            elif field.number in (_TENSOR, _SPARSE_TENSOR):
                tensor = field
            elif field.number == _SUBGRAPH:
                self.graph(field, one, depth + 3)
            elif field.number == _SUBGRAPHS:
                self.graph(field, inner := _Tree(), depth + 3)
                several |= {str(count): inner} if inner else {}
                count += 1
        if one or several:
            self._put(graphs, name, one or several)
        return tensor
