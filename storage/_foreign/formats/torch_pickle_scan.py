"""A look at a pickle's instructions, with none of them carried out.

PyTorch's `weights_only` loader runs no code, but a few bytes can still make it build gigabytes,
as `bytearray(10**10)` does. This follows the stack with sizes in place of values.
"""

from __future__ import annotations

import math
import pickletools
from dataclasses import dataclass, field
from typing import IO, Any

from ....core._tree.branch import MAX_DEPTH
from ..._errors import Damage, Refusal
from .torch_safe_globals import BUILDERS

_FILLING = {"APPEND", "APPENDS", "SETITEM", "SETITEMS", "ADDITEMS", "BUILD"}
_FROM_VALUES = {"collections.OrderedDict", "collections.Counter", "torch.Size", "builtins.set"}
_VIEWS = {"torch._utils._rebuild_tensor" + version for version in ("", "_v2", "_v3")}
_PLAIN = {*_FROM_VALUES, *_VIEWS, "builtins.bytearray", "builtins.complex", "_codecs.encode"} | {
    *("torch._utils._rebuild_parameter", "torch.device", *BUILDERS),
}
_MOST_ITEMS = 8_000_000  # a tensor takes about 40
_TEXT_PER_ITEM = 16  # so that text and items can share one limit


@dataclass(slots=True)
class _Item:
    """A value on the pickle's stack, known by its size.

    `weight` counts what it holds, with repeats. `tensors` says whether any of that is a tensor.
    """

    value: Any = None
    name: str = ""
    weight: int = 1
    depth: int = 0
    tensors: bool = False
    made: bool = False
    placed: bool = False

    def take(self, parts: list[_Item]) -> _Item:
        for part in parts:
            part.placed = True
            self.weight += part.weight
            self.depth = max(self.depth, part.depth + 1)
            self.tensors |= part.tensors
        if self.depth > MAX_DEPTH:
            raise Refusal(f"is nested deeper than the limit of {MAX_DEPTH} levels.")
        return self


@dataclass
class Survey:
    """What one pickle would do.

    Attributes:
        storages: The element count of each PyTorch storage that it loads, in order, by key.
        names: The classes and functions that it names.
        elements: The elements of all tensors that it makes of them.
        plain: Whether loading it needs no tensor's values, and leaves every tensor in sight.
    """

    value: Any = None
    storages: dict[str, int] = field(default_factory=dict)
    names: set[str] = field(default_factory=set)
    elements: int = 0
    plain: bool = True


def survey(stream: IO[bytes], file_size: int) -> Survey:
    """Reads one pickle, and leaves the stream after it."""
    found = Survey()
    stack: list[_Item] = []
    marks: list[int] = []
    memo: dict[int, _Item] = {}
    spent, limit = 0, min(_MOST_ITEMS, 200_000 + 4 * file_size)
    for op, argument, _ in pickletools.genops(stream):
        arg: Any = argument
        if op.name == "MARK":
            marks.append(len(stack))
        elif op.name.endswith("PUT") or op.name == "MEMOIZE":
            memo[len(memo) if arg is None else arg] = stack[-1]
        elif op.name.endswith("GET"):
            stack.append(memo[arg])
            spent += stack[-1].weight
        elif op.name == "GLOBAL":
            stack.append(_Item(name=arg.replace(" ", ".").replace("__builtin__.", "builtins.")))
            found.names.add(stack[-1].name)
        elif not op.stack_before:
            length = len(arg) if isinstance(arg, str | bytes | bytearray) else 0
            value = () if op.name == "EMPTY_TUPLE" else arg
            stack += [_Item(value, weight=1 + length // _TEXT_PER_ITEM) for _ in op.stack_after]
        else:
            marked = pickletools.markobject in op.stack_before
            start = marks.pop() - (op.name in _FILLING) if marked else -len(op.stack_before)
            parts, stack[start:] = stack[start:], []
            stack += [_step(found, op.name, parts)] * len(op.stack_after)
        spent += 1
        if spent > limit:
            raise Refusal(f"unpacks to more than {limit:,} values, the limit for its size.")
    return found


def _values(item: _Item) -> Any:
    return [_values(part) for part in item.value] if type(item.value) is tuple else item.value


def _step(found: Survey, op: str, parts: list[_Item]) -> _Item:
    if op == "STOP":
        found.value = parts[0].value
    elif op in _FILLING:
        if parts[0].placed or any(part is parts[0] for part in parts[1:]):
            raise Refusal("holds a container that contains itself.")
        hidden = parts[1:] if op == "BUILD" else parts[1::2] if op.startswith("SETITEM") else []
        if op == "BUILD" and parts[1].made and parts[1].tensors:
            raise Damage("an object's state is a tensor")
        found.plain &= not any(part.tensors for part in hidden)
        if op.startswith("APPEND") and not parts[0].made:
            parts[0].value = parts[0].value or []
            parts[0].value += [part.value for part in parts[1:] if type(part.value) is str]
        return parts[0].take(parts[1:])
    elif op == "BINPERSID":
        kind, *rest = _values(parts[0])
        if kind == "storage":
            found.storages.setdefault(str(rest[1]), int(rest[3]))
        return _Item(tensors=True, made=True)
    elif op in ("REDUCE", "NEWOBJ"):
        _check_call(found, parts[0].name, parts[1].value)
        made = _Item(made=True, name=f"{parts[0].name}()").take(parts)
        if parts[0].name in _VIEWS:
            made.weight = 1
        return made
    return _Item(tuple(parts) if op.startswith("TUPLE") else None).take(parts)


def _check_call(found: Survey, name: str, arguments: object) -> None:
    if type(arguments) is not tuple:
        raise Damage("a call's arguments are no tuple")
    found.plain &= name in _PLAIN
    if name in _VIEWS:
        found.elements += math.prod(map(int, _values(arguments[2])))
        sound = True
    elif name == "builtins.bytearray":
        sound = not arguments or arguments[0].name == "_codecs.encode()"
    elif name == "_codecs.encode":
        sound = type(arguments[0].value) is str and arguments[1].value in ("latin1", "latin-1")
    elif name in _FROM_VALUES:
        found.plain &= not any(x.tensors for x in arguments) or name == "collections.OrderedDict"
        sound = not any(x.made for x in arguments)
    elif name == "torch._tensor._rebuild_from_type_v2":  # it calls its first argument
        _check_call(found, arguments[0].name, arguments[2].value)
        sound = True
    else:  # called with sizes, these classes allocate; torch.save never calls them so
        is_class = name.rpartition(".")[2][:1].isupper() and name.endswith(("Tensor", "Storage"))
        sound = not (arguments and is_class and name.startswith("torch."))
    if not sound:
        raise Refusal(f"calls {name} in a way that torch.save never writes, so it is not read.")
