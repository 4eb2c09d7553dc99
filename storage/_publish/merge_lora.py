"""A base model with a LoRA adapter added to it, lazily."""

from __future__ import annotations

from collections import Counter
from typing import Any

from ...core._arrays import dispatch as arrays
from ...core._arrays.dtypes import is_float
from ...core._arrays.spec import DType
from ...core._runtime.text import printable
from ...core._state.live_inputs import with_inputs_pinned
from ...core._state.path_mapping import Remapped
from ...core._state.rename import with_leaves_moved
from ...core._state.transform import Transformed
from ...core._tree.path_text import unquoted
from .._errors import MismatchError
from .lora_adapter import Layer, read_adapter
from .lora_arrays import AddProduct, AddScaled, Cast
from .lora_base import Base
from .lora_layout import Layout
from .names import embedding_among, is_head, is_shared, tied_to, ties_embeddings
from .strictness import refuse
from .weights import FLOATS

_CAUSAL_HEADS = {"biogpt": "output_projection.weight", "gpt_neox": "embed_out.weight"}


def merge_lora(base: object, adapter: object, *, strict: bool) -> Remapped:
    """Both are live or open. `pt.merge_lora` describes the result."""
    return with_inputs_pinned(Remapped(_Merge(base, adapter, strict).tree()))


def _merged(name: str) -> str:
    return f"The merged {printable(name)}"


class _Merge:
    """Does to the leaves what peft does to a model: load whole tensors, add, and put in copies."""

    def __init__(self, base: object, adapter: object, strict: bool) -> None:
        self.base, self.strict = Base(base), strict
        self.adapter = read_adapter(adapter, set(map(self.base.shape, self.base.paths)))
        self.base.align(self.adapter.layers)
        self.layout = Layout(self.base, self.adapter, [base, adapter])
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

    def _now(self, name: str) -> Any:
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
            if spec.shape[resizable:] != old.shape[resizable:]:
                raise self._mismatch(f"its {name} is {[*spec.shape]}, the base's {[*old.shape]}")
            dtype = old.dtype if is_float(old) else spec.dtype
        casts = is_float(spec) and dtype is not None and spec.dtype != dtype
        return (
            Transformed(Cast(_merged(name), dtype), [leaf]) if casts and dtype is not None else leaf
        )

    def _usual_dtype(self) -> DType | None:
        specs = (arrays.spec_of(self.base.leaf(name)) for name in self.base.paths)
        counts = Counter(spec.dtype for spec in specs if is_float(spec))
        return max(counts, key=counts.__getitem__, default=None)

    def _add(self, module: str, layer: Layer, name: str, bias: str | None) -> None:
        settings, weight = self.adapter.settings, self._now(name)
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
            name, Transformed(AddProduct(_merged(name), scale, transposed, rounds_first), inputs)
        )
        if bias is not None:
            inputs = [self._now(bias), layer.parts["B.bias"]]
            if {arrays.spec_of(x).shape for x in inputs} != {b.shape[:1]}:
                raise self._mismatch(f"its lora_B.bias for {module} has another shape than {bias}")
            self._put(bias, Transformed(AddScaled(_merged(bias), scale), inputs))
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
            for head in heads:  # it goes on with the embedding that was copied
                self.changed[head] = self._now(embedding)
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
        named = [
            *base.paths,
            *adapter.copies,
            *adapter.saved,
            *(f"{x}.weight" for x in adapter.layers),
        ]
        if heads := [x for x in named if is_head(x)]:
            return tied + [x for x in heads if x not in base.paths and base.owner(x)]
        task, classes = adapter.settings.task, " ".join(base.config.get("architectures") or ())
        if ties_embeddings(base.config) is False or not (task or classes).count("LM"):
            return tied
        is_causal = task == "CAUSAL_LM" or classes.endswith(("ForCausalLM", "LMHeadModel"))
        if not is_causal or "word_embeddings" in base.embedding:
            raise adapter.settings.refusal(
                f"it trained a copy of {base.embedding}, and the base's files do not name the head "
                "that was tied to the original. Pass the base as a live model"
            )
        return [*tied, _CAUSAL_HEADS.get(base.config.get("model_type", ""), "lm_head.weight")]

    def _assembled(self) -> object:
        """The base's own names, unless a new head needs the body to be under its prefix."""
        base, last = self.base, self.base.flat.paths[-1]
        new = [name for name in self.changed if name not in base.paths]
        prefixed = bool(base.added and new)
        moved = [
            (path, name if prefixed else unquoted(path), self._now(name))
            for name, path in base.paths.items()
            if prefixed or name in self.changed
        ]
        taken = {path for path, _, _ in moved} | {last}
        if all(path != last for path, _, _ in moved):
            moved.append((last, unquoted(last), base.flat.leaves[-1]))
        above = unquoted(last)[: len(base.dropped)] if last.startswith(base.dropped[:-1]) else ""
        moved += [(last, (above or base.dropped) + name, self.changed[name]) for name in new]
        return with_leaves_moved(base.flat, taken, moved).root
