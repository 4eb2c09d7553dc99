"""A pickle as a graph of inert nodes. Nothing that it names is imported, looked up or called.

Nothing is hashed or copied here either, so time and memory follow the number of instructions.
Lists, tuples and scalars stand for themselves. Any other node is a `Global`, an `Instance` or a
`Persistent`.
"""

from __future__ import annotations

import pickletools
from dataclasses import dataclass
from typing import IO, Any, cast

from ....core._runtime.gc_pause import collector_paused
from ..._errors import Damage, Refusal
from ..._limits import MAX_BYTES

MAX_VALUES = 8_000_000  # a tensor takes about 40 instructions
_LONGEST_NAME = 1000
_OPCODES = {op.code.encode("latin-1"): op for op in pickletools.opcodes}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
# Protocols below 3 write the names and the text of Python 2.
_OLD_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}
_OLD_BUILTINS = {"xrange": "range", "unicode": "str", "long": "int"}


class Budget:
    """The number of values that a file may still make us process. It grows with the file's size."""

    def __init__(self, file_size: int, most: int = MAX_VALUES) -> None:
        self.limit = self.left = min(most, 200_000 + 4 * file_size)

    def spend(self, count: int) -> None:
        self.left -= count
        if self.left < 0:
            raise Refusal(f"unpacks to more than {self.limit:,} values, the limit for its size.")


@dataclass(frozen=True, slots=True)
class Global:
    """A class, a function or a constant that a pickle names."""

    module: str
    name: str

    @property
    def dotted(self) -> str:
        return f"{self.module}.{self.name}"

    @property
    def id(self) -> str:
        """As our own checkpoints record it."""
        return f"{self.module}:{self.name}"


DICT, SET, FROZENSET = (Global("builtins", name) for name in ("dict", "set", "frozenset"))


@dataclass(slots=True, eq=False, repr=False)
class Instance:
    """An object that a pickle would get from a call, and what it would then put into it.

    Attributes:
        new: Whether the call is of the class's `__new__` alone.
        pairs: Keys and values, alternating.
    """

    callee: object
    args: tuple[Any, ...] = ()
    new: bool = False
    keywords: object = None
    state: Any = None
    items: list[Any] | None = None
    pairs: list[Any] | None = None

    @property
    def name(self) -> str:
        return self.callee.dotted if type(self.callee) is Global else ""


@dataclass(slots=True, eq=False, repr=False)
class Persistent:
    """A reference to something outside the pickle."""

    id: object


class _BoundedStream:
    """A stream that checks a declared length before any memory is taken for it."""

    def __init__(self, stream: IO[bytes], size: int) -> None:
        self._stream, self._size, self._left = stream, size, MAX_BYTES

    def _count(self, length: int) -> None:
        self._left -= length
        if self._left < 0:
            raise Refusal(f"has more than the limit of {MAX_BYTES:,} bytes besides its tensors.")

    def read(self, length: int) -> bytes:
        if length <= self._size:
            self._count(length)
            if len(data := self._stream.read(length)) == length:
                return data
        raise Damage("its pickle ends early; the download or copy may have been cut short")

    def readline(self) -> bytes:
        line = self._stream.readline(self._left + 1)
        self._count(len(line))
        return line


def _named(module: object, name: object) -> Global:
    if type(module) is not str or type(name) is not str or len(module) + len(name) > _LONGEST_NAME:
        raise Damage("a name in its pickle is malformed")
    if module == "__builtin__":
        name = _OLD_BUILTINS.get(name, name)
    return Global(_OLD_MODULES.get(module, module), name)


class PickleReader:
    """Reads pickles of any protocol from a stream of `size` bytes.

    Attributes:
        persistent: Every reference to something outside them.
    """

    def __init__(self, stream: IO[bytes], size: int, budget: Budget) -> None:
        self._stream = cast(IO[bytes], _BoundedStream(stream, size))
        self._budget = budget
        self._stack: list[Any] = []
        self._outer_stacks: list[list[Any]] = []  # the stacks that marks have put aside
        self.persistent: list[Persistent] = []

    @collector_paused()
    def load(self) -> object:
        """The graph of the next pickle. The stream is left after it."""
        self._stack, self._outer_stacks = [], []
        try:
            return self._run()
        except (IndexError, KeyError, ValueError, DeprecationWarning) as error:
            raise Damage(f"its pickle is malformed ({str(error)[:100]})") from None

    def _run(self) -> object:
        stream, spend = self._stream, self._budget.spend
        memo: dict[int, object] = {}
        while (op := _OPCODES[stream.read(1)]).name != "STOP":
            spend(1)
            name = op.name
            arg: Any = None
            if name in ("GLOBAL", "INST"):
                arg = _named(*(stream.readline()[:-1].decode() for _ in range(2)))
            elif op.arg is not None:
                arg = op.arg.reader(stream)
            if name == "MEMOIZE":
                memo[len(memo)] = self._stack[-1]
            elif name.endswith("PUT"):
                if not 0 <= arg < 1 << 32:  # a file could pick larger ones whose hashes collide
                    raise KeyError("a number in its memo is out of range")
                memo[arg] = self._stack[-1]
            elif name.endswith("GET"):
                self._stack.append(memo[arg])
            elif name not in ("PROTO", "FRAME"):
                self._step(name, arg)
        return self._stack.pop()

    def _pop_to_mark(self) -> list[Any]:
        found, self._stack = self._stack, self._outer_stacks.pop()
        return found

    def _pop(self, count: int) -> list[Any]:
        return [self._stack.pop() for _ in range(count)][::-1]

    def _step(self, op: str, arg: Any) -> None:
        match op:
            case "MARK":
                self._outer_stacks.append(self._stack)
                self._stack = []
            case "APPEND" | "APPENDS" | "ADDITEMS":
                more = self._pop(1) if op == "APPEND" else self._pop_to_mark()
                if type(into := self._stack[-1]) is not list:
                    into = self._object().items = self._object().items or []
                into += more
            case "SETITEM" | "SETITEMS":
                more = _paired(self._pop(2) if op == "SETITEM" else self._pop_to_mark())
                into = self._object().pairs = self._object().pairs or []
                into += more
            case "BUILD":
                state = self._stack.pop()
                self._object().state = state
            case "POP" if self._stack:
                self._stack.pop()
            case "POP" | "POP_MARK":
                self._pop_to_mark()
            case _:
                value = self._value(op, arg)  # first, since it may change which stack is in use
                self._stack.append(value)

    def _object(self) -> Instance:
        if type(found := self._stack[-1]) is not Instance:
            raise Damage("its pickle fills something that is no object")
        return found

    def _value(self, op: str, arg: Any) -> object:
        if op in _CONSTANTS:
            return _CONSTANTS[op]
        match op:
            case "PERSID" | "BINPERSID":
                self.persistent.append(Persistent(arg if op == "PERSID" else self._stack.pop()))
                return self.persistent[-1]
            case "STRING" | "BINSTRING" | "SHORT_BINSTRING":
                # Python 2 had one type for text and bytes, which pickletools reads as Latin-1.
                return arg.encode("latin-1").decode(errors="surrogateescape")
            case "INST":
                return Instance(arg, tuple(self._pop_to_mark()))
            case "EXT1" | "EXT2" | "EXT4":
                return Global("copyreg", f"extension_{arg}")
            case _ if arg is not None:
                return arg
            case "TUPLE":
                return tuple(self._pop_to_mark())
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self._pop(int(op[-1])))
            case "REDUCE":
                return self._call(*self._pop(2))
            case "EMPTY_LIST" | "LIST":
                return self._pop_to_mark() if op == "LIST" else []
            case "EMPTY_DICT" | "DICT":
                return Instance(DICT, pairs=_paired(self._pop_to_mark()) if op == "DICT" else None)
            case "NEWOBJ" | "NEWOBJ_EX":
                callee, args, *keywords = self._pop(2 if op == "NEWOBJ" else 3)
                return Instance(callee, _arguments(args), True, *keywords)
            case "STACK_GLOBAL":
                return _named(*self._pop(2))
            case "EMPTY_SET":
                return Instance(SET)
            case "FROZENSET":
                return Instance(FROZENSET, items=self._pop_to_mark())
            case "OBJ":
                callee, *rest = self._pop_to_mark()
                return Instance(callee, tuple(rest))
            case "DUP":
                return self._stack[-1]
        raise Damage(f"its pickle has the instruction {op}, which needs data from outside it")

    def _call(self, callee: object, args: Any) -> object:
        """A call's node. The helpers that old protocols call in place of an opcode are resolved."""
        made = Instance(callee, _arguments(args))
        match made.name, args:
            case "builtins.getattr", (Global() as owner, str() as name):
                return _named(owner.module, f"{owner.name}.{name}")
            case "copyreg._reconstructor", (cls, Global() as base, held):
                made = Instance(cls, new=True)
                if type(held) is list:
                    made.items = held[:]
                elif type(held) is Instance and held.callee is DICT:
                    made.pairs = (held.pairs or [])[:]
                elif base.name != "object":
                    made.args = held if type(held) is tuple else (held,)
                self._budget.spend(len(made.items or made.pairs or ()))
        return made


def _arguments(args: object) -> tuple[Any, ...]:
    if type(args) is not tuple:
        raise Damage("a call's arguments are no tuple")
    return args


def _paired(values: list[Any]) -> list[Any]:
    if len(values) % 2:
        raise Damage("a key in its pickle has no value")
    return values


def as_items(pairs: list[Any]) -> list[tuple[Any, Any]]:
    return list(zip(pairs[::2], pairs[1::2], strict=True))


def pairs_of(node: object, budget: Budget) -> list[Any] | None:
    """The keys and values of a dict or an OrderedDict, alternating. None for anything else."""
    if type(node) is not Instance or node.name not in ("builtins.dict", "collections.OrderedDict"):
        return None
    pairs = node.pairs or []
    if node.args:  # Python 2 gave an OrderedDict its items in the call
        listed = node.args[0]
        if len(node.args) > 1 or type(listed) not in (list, tuple):
            return None
        budget.spend(len(listed))
        if not all(type(pair) in (list, tuple) and len(pair) == 2 for pair in listed):
            return None
        pairs = [part for pair in listed for part in pair] + pairs
    budget.spend(len(pairs) // 2)
    return pairs


def fields_of(node: object, budget: Budget) -> dict[str, Any] | None:
    """A dict whose keys are all names, or the state of an object with slots. Else None."""
    found: dict[str, Any] = {}
    for table in node if type(node) is tuple and len(node) == 2 else [node]:
        pairs = [] if table is None else pairs_of(table, budget)
        if pairs is None or not all(type(k) is str and len(k) <= _LONGEST_NAME for k in pairs[::2]):
            return None
        found.update(as_items(pairs))
    return found
