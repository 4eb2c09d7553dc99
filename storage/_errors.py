"""The errors of checkpoints and stores."""

from __future__ import annotations

import errno
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ..core._remedies import InPython, Message, RedactedError, Remedy, message_of
from ..core._runtime.text import listing, printable


class CheckpointError(RedactedError):
    """A checkpoint or a store could not be read or written.

    The message says why, and `remedies` has the options that it offers.
    """

    __module__ = "pytree_nb"

    @property
    def remedies(self) -> list[Remedy]:
        """The options that the message offers. Read it to learn which of them to use together."""
        return message_of(self).remedies


class CorruptCheckpointError(CheckpointError):
    """A checkpoint's stored bytes are damaged.

    Attributes:
        paths: The path of every damaged leaf. It is empty if the manifest itself is damaged.
        steps: From `verify` of a whole run: the `paths` of each step whose checkpoint is damaged.
    """

    __module__ = "pytree_nb"

    _damage: tuple[str, str] | None = None
    """Where the first damaged leaf lies and what is wrong with it, for an error that lists more."""

    def __init__(self, message: str, paths: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.paths = list(paths)
        self.steps: dict[int, list[str]] = {}


class UnreadableError(CheckpointError):
    """Another tool's file has entries of a kind that we do not read.

    Attributes:
        cause: The message without its advice.
        paths: The paths of all such entries in the file.
    """

    def __init__(self, message: str, cause: str = "", paths: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.cause, self.paths = cause, list(paths)


class MismatchError(CheckpointError):
    """A checkpoint does not fit its template, or steps or models do not fit each other.

    Attributes:
        plan: For a restore, the `Plan` that lists every problem; else None.
        rules: From `find_rules`, the `Rules` that it did establish; else None.
        layer: From `find_rules`, the target's first layer that disagrees, if there is one.
    """

    __module__ = "pytree_nb"

    rules: Any = None
    layer: str | None = None

    def __init__(self, message: str, plan: Any = None) -> None:
        super().__init__(message)
        self.plan = plan


class MissingError(CheckpointError, FileNotFoundError):
    """There is no such checkpoint, step or tag."""


class UnknownFolderError(CheckpointError):
    """A folder is no checkpoint of any format. It may be a run."""


class ExistsError(CheckpointError, FileExistsError):
    """Saving would replace something."""


class UsageError(CheckpointError, ValueError):
    """An option or a name cannot be used."""


class SeveralRunsError(UsageError):
    """A folder or a pattern holds several runs, where one is wanted."""


class UnstorableError(CheckpointError, TypeError):
    """A tree holds something that cannot be stored exactly."""


class ReplacedError(CheckpointError):
    """A checkpoint was replaced or deleted after it was opened."""


class StorageError(CheckpointError, OSError):
    """The disk or the network failed."""

    def __str__(self) -> str:
        return str(self.args[0])


class Damage(Exception):
    """Stored bytes are corrupt. A caller that knows their leaf or file reports it."""


class Refusal(Exception):
    """A file may be sound, but we do not read it. The message follows the file's name."""


def replaced(where: object) -> ReplacedError:
    """The error for a file or a folder that is no longer the one that was opened."""
    return ReplacedError(f"{where} was replaced or deleted after it was opened. Open it again.")


def already_exists(where: object) -> ExistsError:
    remedy = Remedy("overwrite", True)
    return ExistsError(Message(f"{where} exists. Pass ", remedy, " to replace it."))


def damaged(where: object, reasons: Mapping[str, str]) -> CorruptCheckpointError:
    """The error for damaged leaves, given a reason for each path."""
    paths = list(reasons)
    shown = listing([f"{path or '(root)'} ({printable(reasons[path])})" for path in paths[:10]])
    more = Message(f" and {len(paths) - 10} more", InPython(" (see .paths)"))
    text = Message(f"{where} is damaged at {shown}", more if len(paths) > 10 else "", ".")
    error = CorruptCheckpointError(text, paths)
    error._damage = str(where), reasons[paths[0]]
    return error


def unsupported(where: object, fault: BaseException) -> CheckpointError:
    """The error for a failure of an installed library. The file itself may be sound."""
    reason = printable(str(fault).partition("\n")[0][:300].rstrip("."))
    return CheckpointError(
        f"{where} could not be read with the libraries that are installed "
        f"({type(fault).__name__}: {reason}). The file may be sound: check that they import, "
        "and that pytree-nb supports their versions."
    )


_REMEDIES = {
    errno.ENOSPC: "Free some space or choose another disk.",
    errno.EDQUOT: "Free some of your quota or choose another disk.",
    errno.ESPIPE: "A mount may need a write cache, such as rclone's --vfs-cache-mode writes.",
    errno.EROFS: "Choose a folder that you can write to.",
}


def _storage_error(task: str, error: OSError) -> StorageError:
    reason = printable(error.strerror or str(error)).rstrip(".")
    remedy = _REMEDIES.get(error.errno or 0, "")
    failure = StorageError(f"Could not {task}: {reason}. {remedy}".strip())
    failure.errno = error.errno
    return failure


@contextmanager
def explained(action: str, where: object) -> Iterator[None]:
    """Turn an `OSError` into a `StorageError` that says what was being done."""
    try:
        yield
    except CheckpointError:
        raise
    except OSError as error:
        # Not through a variable: that cycle would keep the failed call's files open.
        raise _storage_error(f"{action} {where}", error) from error
