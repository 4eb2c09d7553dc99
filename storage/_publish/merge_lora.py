"""A base model with a LoRA adapter added to it, lazily."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...core._arrays import dispatch as arrays
from ...core._arrays.convert import converted
from ...core._arrays.dtypes import is_float
from ...core._arrays.grid import Box, Shape, box_shape, cells, slab_shape, whole, within
from ...core._arrays.lazy import Reader
from ...core._arrays.spec import Array, DType, Spec
from ...core._runtime.text import printable
from ...core._state.live_inputs import with_inputs_pinned
from ...core._state.path_mapping import Remapped
from ...core._state.rename import with_leaves_moved
from ...core._state.transform import Transformed
from ...core._tree.path_text import unquoted
from .._errors import MismatchError
from .conventions import (
    FLOATS,
    embedding_among,
    is_head,
    is_shared,
    refuse,
    tied_to,
    ties_embeddings,
)
from .lora_adapter import LoraLayer, read_adapter
from .lora_base import BaseModel, MatrixLayout

_CAUSAL_HEADS = {"biogpt": "output_projection.weight", "gpt_neox": "embed_out.weight"}


def merge_lora(base: object, adapter: object, *, strict: bool) -> Remapped:
    """Merge live trees or open checkpoints. `pt.merge_lora` describes the result."""
    return with_inputs_pinned(Remapped(_LoraMerge(base, adapter, strict).tree()))


def _merged(name: str) -> str:
    return f"The merged {printable(name)}"


class _LoraMerge:
    """Follows peft's merge: load the whole tensors, add the updates, and put in the copies."""

    def __init__(self, base: object, adapter: object, strict: bool) -> None:
        self.base, self.strict = BaseModel(base), strict
        self.adapter = read_adapter(adapter, set(map(self.base.shape, self.base.paths)))
        self.base.align(self.adapter.layers)
        self.layout = MatrixLayout(self.base, self.adapter, [base, adapter])
        self.changed: dict[str, Any] = {}

    def tree(self) -> object:
        base, adapter = self.base, self.adapter
        # In a model the embedding comes before the head, and the order decides the rounding.
        modules = sorted(adapter.layers, key=lambda x: not adapter.layers[x].is_embedding)
        weights = {x: self._required(f"{x}.weight", f"{x}.in_proj_weight") for x in modules}
        biases = {
            x: self._required(f"{x}.bias") for x in modules if "B.bias" in adapter.layers[x].parts
        }
        saved = {name: self._required(name) for name in adapter.saved}
        self.ties = base.ties({*weights.values(), *biases.values(), *saved.values()})
        for name, target in saved.items():
            self._put(target, self._in_place_of(target, name, adapter.saved[name]))
        for module in modules:
            self._add(module, adapter.layers[module], weights[module], biases.get(module))
        self._put_copies()
        return self._assembled()

    def _mismatch(self, reason: str) -> MismatchError:
        shown = self.adapter.settings.shown
        return MismatchError(printable(f"{shown} does not fit the base: {reason}."))

    def _required(self, *names: str) -> str:
        if found := next(filter(None, map(self.base.find, names)), None):
            return found
        example = next((x for x in self.base.paths if x.endswith(names[0][-12:])), None)
        hint = f", though it has {example}" if example else ""
        raise self._mismatch(
            f"the base has no {names[0]}{hint}. If it is the right model under other names, "
            "pass it as a live model, or through pt.remap"
        )

    def _current(self, name: str) -> Any:
        return self.changed[name] if name in self.changed else self.base.leaf(name)

    def _put(self, name: str, leaf: object) -> None:
        self.changed |= dict.fromkeys(self.ties[name], leaf)

    def _in_place_of(self, target: str | None, name: str, leaf: object) -> object:
        """One of the adapter's whole tensors, as the model holds it after loading."""
        spec = arrays.spec_of(leaf)
        if target is None:
            dtype = self._usual_dtype()
        else:
            old = arrays.spec_of(self.base.leaf(target))
            # A vocabulary may have grown, and a classifier may have other labels.
            resizable = name in self.adapter.copies or bool(embedding_among([name]))
            resizable = resizable or is_head(name.replace(".bias", ".weight"))
            start = 1 if resizable else 0
            if spec.shape[start:] != old.shape[start:]:
                raise self._mismatch(f"its {name} is {[*spec.shape]}, the base's {[*old.shape]}")
            dtype = old.dtype if is_float(old) else spec.dtype
        if is_float(spec) and dtype is not None and spec.dtype != dtype:
            return Transformed(_Cast(_merged(name), dtype), [leaf])
        return leaf

    def _usual_dtype(self) -> DType | None:
        specs = (arrays.spec_of(self.base.leaf(name)) for name in self.base.paths)
        counts = Counter(spec.dtype for spec in specs if is_float(spec))
        return max(counts, key=counts.__getitem__, default=None)

    def _add(self, module: str, layer: LoraLayer, name: str, bias: str | None) -> None:
        settings, weight = self.adapter.settings, self._current(name)
        spec, a, b = (arrays.spec_of(x) for x in (weight, layer.parts["A"], layer.parts["B"]))
        if spec.shown_dtype not in FLOATS:
            raise settings.refusal(
                f"the base's {name} is {spec.shown_dtype}. If the base is quantized, "
                "merge into pt.dequantize(base)"
            )
        rank, product = a.shape[:1], b.shape[:1] + a.shape[1:]
        if len(product) > 2 and spec.shape[:1] == b.shape[:1] and b.shape[1:2] != rank:
            raise settings.refusal(f"{module} is a grouped convolution, which peft cannot merge")
        if len(a.shape) < 2 or b.shape[1:] != (*rank, *[1] * (len(a.shape) - 2)):
            raise settings.refusal(f"{module} has A as {[*a.shape]} and B as {[*b.shape]}")
        transposed = len(product) == 2 and (layer.is_embedding or spec.shape != product)
        if len(product) == 2 and product[0] == product[1] and not layer.is_embedding:
            transposed = self.layout.is_transposed(module)
        if spec.shape != (wanted := product[::-1] if transposed else product):
            wanted = wanted if layer.is_embedding else product
            raise self._mismatch(f"it adds {[*wanted]} to {name}, which is {[*spec.shape]}")
        scale = settings.scale(module, rank[0])
        attention = name.removesuffix("out_proj.weight").removesuffix("in_proj_weight")
        rounds_first = layer.is_embedding or (
            f"{attention}in_proj_weight" in self.base.paths
            and attention[:-1] in self.adapter.layers
        )
        inputs = [weight, layer.parts["A"], layer.parts["B"]]
        self._put(
            name, Transformed(_AddProduct(_merged(name), scale, transposed, rounds_first), inputs)
        )
        if bias is not None:
            inputs = [self._current(bias), layer.parts["B.bias"]]
            if {arrays.spec_of(x).shape for x in inputs} != {b.shape[:1]}:
                raise self._mismatch(f"its lora_B.bias for {module} has another shape than {bias}")
            self._put(bias, Transformed(_AddScaled(_merged(bias), scale), inputs))
        if len(self.ties[name]) > 1 or self._is_tied_on_loading(module, name):
            refuse(
                f"{printable(module)} is tied to another layer. peft's merge adds its update to "
                "both, so the merged model does not compute what the adapter did.",
                strict=self.strict,
            )

    def _is_tied_on_loading(self, module: str, name: str) -> bool:
        """Whether the base's files hold one embedding that fills several layers."""
        base = self.base
        if name != base.embedding:
            return False
        if name != f"{module}.weight" or is_shared(name):
            return True
        kind = self.adapter.settings.task or " ".join(base.config.get("architectures") or ())
        has_head = "LM" in kind or "Generation" in kind
        stated = ties_embeddings(base.config)
        return (
            (has_head if kind else bool(stated))
            and stated is not False
            and not any(map(is_head, base.paths))
        )

    def _put_copies(self) -> None:
        base, copies = self.base, self.adapter.copies
        embedding = base.embedding
        if embedding in copies and (heads := self._heads()):
            assert embedding is not None
            keeps = self.adapter.settings.keeps_ties
            for head in heads:  # a head stays tied to the original embedding
                self.changed[head] = self._current(embedding)
                if keeps:
                    copies[head] = copies[embedding]
        loaded: dict[int, object] = {}
        for name, leaf in copies.items():
            target = base.find(name)
            is_own = target is not None and (name in base.paths or not tied_to(name, embedding))
            leaf = loaded.setdefault(id(leaf), self._in_place_of(target, name, leaf))
            self.changed[target if is_own and target else name] = leaf

    def _heads(self) -> list[str]:
        """The layers that are tied to the embedding, whether or not the base has their names."""
        base, adapter = self.base, self.adapter
        assert base.embedding is not None
        tied = [x for x in base.ties([base.embedding])[base.embedding] if x != base.embedding]
        adapted = (f"{x}.weight" for x in adapter.layers)
        named = [*base.paths, *adapter.copies, *adapter.saved, *adapted]
        if heads := [x for x in named if is_head(x)]:
            return tied + [x for x in heads if x not in base.paths and base.owner(x)]
        task, classes = adapter.settings.task, " ".join(base.config.get("architectures") or ())
        if ties_embeddings(base.config) is False or "LM" not in (task or classes):
            return tied
        is_causal = task == "CAUSAL_LM" or classes.endswith(("ForCausalLM", "LMHeadModel"))
        if not is_causal or "word_embeddings" in base.embedding:
            raise adapter.settings.refusal(
                f"it trained a copy of {base.embedding}, and the base's files do not name the head "
                "that was tied to the original. Pass the base as a live model"
            )
        return [*tied, _CAUSAL_HEADS.get(base.config.get("model_type", ""), "lm_head.weight")]

    def _assembled(self) -> object:
        """The merged tree, with the base's names unless a new head needs a prefix on the body."""
        base, last = self.base, self.base.flat.paths[-1]
        new = [name for name in self.changed if name not in base.paths]
        prefixed = bool(base.added and new)
        moved = [
            (path, name if prefixed else unquoted(path), self._current(name))
            for name, path in base.paths.items()
            if prefixed or name in self.changed
        ]
        taken = {path for path, _, _ in moved} | {last}
        if all(path != last for path, _, _ in moved):
            moved.append((last, unquoted(last), base.flat.leaves[-1]))
        above = unquoted(last)[: len(base.dropped)] if last.startswith(base.dropped[:-1]) else ""
        moved += [(last, (above or base.dropped) + name, self.changed[name]) for name in new]
        return with_leaves_moved(base.flat, taken, moved).root


def _working_dtype(dtype: DType) -> DType:
    return np.dtype(np.float64 if dtype.itemsize == 8 else np.float32)


def _pieces(box: Box) -> list[tuple[Box, Box]]:
    """Split a box into small parts. Gives each relative to the box, and to the whole array."""
    shape, corner = box_shape(box), tuple(slice(-s.start, 0) for s in box)
    return [(part, within(part, corner)) for _, part in cells(shape, slab_shape(shape, 4))]


@dataclass(frozen=True)
class _AddProduct:
    """The transform from a weight, A and B to the weight plus `scale` times BA, rounded as in peft.

    Attributes:
        what: What an error calls the result.
        transposed: Whether the weight's first axis is the input's.
        rounds_first: Whether the update is rounded to the weight's dtype before it is added.
    """

    what: str
    scale: float
    transposed: bool
    rounds_first: bool

    def spec(self, inputs: Sequence[Spec]) -> Spec:
        return inputs[0]

    def cell(self, inputs: Sequence[Shape]) -> Shape | None:
        return inputs[0]

    def reader(self, inputs: Sequence[Spec], readers: Sequence[Reader]) -> Reader:
        dtype, working = inputs[0].dtype, _working_dtype(inputs[0].dtype)
        a, b = (readers[i](whole(inputs[i].shape)).astype(working) for i in (1, 2))
        b = b.reshape(b.shape[:2])  # a convolution's has a kernel of ones
        left, right = (a.T, b.T) if self.transposed else (b, a)

        def read(box: Box) -> Array:
            weight, result = readers[0](box), np.empty(box_shape(box), dtype)
            for part, at in _pieces(box):
                update = np.tensordot(left[at[0]], right[(slice(None), *at[1:])], 1)
                update *= self.scale
                if self.rounds_first:
                    update = converted(update, dtype, self.what).astype(working, copy=False)
                update += weight[part].astype(working, copy=False)
                result[part] = converted(update, dtype, self.what)
            return result

        return read


@dataclass(frozen=True)
class _AddScaled:
    """The transform from two arrays of one shape to the first plus `scale` times the second."""

    what: str
    scale: float

    def spec(self, inputs: Sequence[Spec]) -> Spec:
        return inputs[0]

    def cell(self, inputs: Sequence[Shape]) -> Shape | None:
        return inputs[0]

    def reader(self, inputs: Sequence[Spec], readers: Sequence[Reader]) -> Reader:
        def read(box: Box) -> Array:
            own, more = (x(box).astype(_working_dtype(inputs[0].dtype)) for x in readers)
            return converted(np.asarray(own + more * self.scale), inputs[0].dtype, self.what)

        return read


@dataclass(frozen=True)
class _Cast:
    """The transform that casts an adapter's tensor to the dtype of the weight that it replaces."""

    what: str
    dtype: DType

    def spec(self, inputs: Sequence[Spec]) -> Spec:
        return inputs[0]._replace(dtype=self.dtype)

    def cell(self, inputs: Sequence[Shape]) -> Shape | None:
        return inputs[0]

    def reader(self, inputs: Sequence[Spec], readers: Sequence[Reader]) -> Reader:
        return lambda box: converted(readers[0](box), self.dtype, self.what)
