"""Running one verb for the command, and putting its result as text and as JSON."""

from __future__ import annotations

import dataclasses
import json
import os
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from .. import __version__
from .._api import checkpoints, publishing
from .._display.messages import pruned, tagged, verdict, warn_of_left_behind
from .._verbs.arguments import Typed, value_of, view_of
from .._verbs.options import OPTIONS, with_flags
from .._verbs.verb import Verb
from ..core._analysis.table import Tabular
from ..core._kernels import compiled
from ..core._remedies import Mention, Message, message_of
from ..core._runtime.text import format_path, plural, printable
from ..core._tree import fast_flatten
from ..core._url_secrets import without_secrets
from ..storage._errors import CorruptCheckpointError, UsageError
from ..storage._formats import has_checkpoint_suffix
from ..storage._restore.plan import Plan
from ..storage._save.receipt import Receipt
from ..storage._source.locations import Location
from ..storage._source.source import resolve
from .parser import EXPORTING, ShellWords

_FLAGS = [flag for flag, option in OPTIONS.items() if not option.needs_notebook]
_PICTURES = (".png", ".svg", ".pdf")


class Job(NamedTuple):
    """One run of the command.

    Attributes:
        arguments: The arguments for the verb's function.
        first: The first source, as it was typed.
        output: What `-o` names.
    """

    verb: Verb
    arguments: dict[str, Any]
    typed: Typed
    first: str
    output: str | None
    as_json: bool
    receipt: Receipt


class Printout(NamedTuple):
    """A verb's result as text and as JSON, and whether it means an exit code of 1."""

    text: Callable[[], str]
    records: Callable[[], object]
    found: bool = False


def in_flags(message: BaseException | str) -> str:
    return with_flags(message_of(message), _FLAGS, lambda text, _: shlex.quote(text))


def run_verb(name: str, job: Job) -> Printout:
    special = {"about": _about, "browse": _browse, "save": _save, "verify": _verify}
    special |= {"prune": _delete, "slim": _delete}
    if name in ("tag", "untag"):
        said = tagged(name, job.arguments["name"], step := _call(job))
        return Printout(lambda: printable(said), lambda: {"step": step, "message": said})
    general = {"view": _view, "tree": _derive, "nothing": _write}
    return special.get(name, general[job.verb.gives])(job)


def _call(job: Job) -> Any:
    assert job.verb.function is not None
    return job.verb.function(**job.arguments)


def _view(job: Job) -> Printout:
    if ("--plot" in job.typed) != (job.output is not None):
        raise UsageError("--plot and -o go together, as in --plot loss -o loss.png")
    result = view_of(whole := _call(job), job.typed, ShellWords())
    if job.output is not None:
        _save_plot(result, value_of("--plot", job.typed["--plot"], ShellWords()), job.output)
    return _shown(job, result)._replace(found=job.verb.found(whole))


def _save_plot(table: Any, metric: str, file: str) -> None:
    if not file.lower().endswith(_PICTURES):
        raise UsageError(f"A plot's file ends in one of {', '.join(_PICTURES)}; got {file}.")
    os.environ.setdefault("MPLBACKEND", "agg")  # it needs no screen
    figure, path = table.plot(metric).figure, Path(file).expanduser()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, bbox_inches="tight", dpi=150)


def _delete(job: Job) -> Printout:
    """Make the verb's plan, and carry it out if the user agrees."""
    plan = _call(job._replace(arguments=job.arguments | {"dry_run": True}))
    if "--dry-run" in job.typed or not plan:
        return _shown(job, plan)
    if "--yes" not in job.typed:
        print(plan._table()._text(whole=True), file=sys.stderr)
        if not sys.stdin or not sys.stdin.isatty():
            raise UsageError("Nothing was changed. To carry out this plan, pass --yes.")
        print("This cannot be undone. Go on? [y/N] ", end="", file=sys.stderr, flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise UsageError("Nothing was changed.")
    return _shown(job, plan.apply())


def _shown(job: Job, result: Any) -> Printout:
    found = job.verb.found(result)
    if isinstance(result, Plan):
        record = dataclasses.asdict(result) | {"fits": not found}
        return Printout(lambda: in_flags(result._message()), lambda: record, found)
    if isinstance(result, Tabular):
        return Printout(lambda: result._table()._text(whole=True), result.records, found)
    return Printout(lambda: repr(result), result.records, found)


def _wrote(job: Job, destination: str, *remarks: str, **more: object) -> Printout:
    shown = without_secrets(destination)
    record = {"source": without_secrets(job.first), "destination": shown, **more}
    return Printout(lambda: printable(" ".join([f"Wrote {shown}.", *remarks])), lambda: record)


def _write(job: Job) -> Printout:
    destination = job.arguments[job.verb.destination]
    with job.receipt.of_save_to(destination):
        _call(job)
    return _wrote(job, destination)


def _derive(job: Job) -> Printout:
    """Write the verb's new tree: to a file if `-o` has a suffix, and else to a model's folder."""
    assert job.output is not None
    own = {name: x for name, x in job.arguments.items() if name in job.verb.parameters}
    shared = ["storage_options", "overwrite"]
    to_file = has_checkpoint_suffix(job.output)
    names = shared if to_file else [*shared, *(OPTIONS[flag].parameter for flag in EXPORTING)]
    writing = {name: x for name, x in job.arguments.items() if name in names}
    if stray := next((name for name in job.arguments if name not in own | writing), None):
        raise UsageError(Message(Mention(stray), f" is for a folder, and {job.output} is a file."))
    tree = _call(job._replace(arguments=own))
    with job.receipt.of_save_to(job.output):
        (checkpoints.save if to_file else publishing.export)(tree, job.output, **writing)
    return _wrote(job, job.output)


def _save(job: Job) -> Printout:
    given, path, receipt = job.arguments, job.arguments["path"], job.receipt
    given["tree"] = source = resolve(given["tree"], given.get("storage_options"))
    with receipt.of_save_to(path):
        step = _call(job)
    warn_of_left_behind(source, resolve(path, source.options), step, given)
    if step is None:
        return _wrote(job, path)
    remarks = [f"Deleted {pruned(receipt)}."] if receipt.deleted else []
    if receipt.earlier is not None and any(x.startswith("--keep") for x in job.typed):
        remarks.append("Without --step this is a new attempt, which prunes no earlier step.")
    return _wrote(job, str(Location(path, ref=step)), *remarks, step=step, deleted=receipt.deleted)


def _verify(job: Job) -> Printout:
    source = resolve(job.arguments["source"], job.arguments.get("storage_options"))
    shown, is_run = without_secrets(job.first), False
    record: dict[str, object] = {"source": shown, "step": None, "sound": True, "paths": []}
    record |= {"steps": {}, "checksums": None}
    try:
        if not (is_run := source.whole_run is not None):
            record["step"] = source.require_checkpoint().step
        read = checkpoints.verified(source)
        lines = [message := verdict(read, shown)]
        record["checksums"] = read.checksummed
    except CorruptCheckpointError as error:
        record |= {"sound": False, "paths": error.paths, "steps": error.steps}
        message = in_flags(error)
        lines = message.split("\n")
        if error.paths and not is_run:
            name = shown if record["step"] is None else f"Step {record['step']} of {shown}"
            message = f"{name} has {plural(len(error.paths), 'damaged leaf', 'damaged leaves')}."
            lines = [message, *(f"  {format_path(path)}" for path in error.paths)]
    record["message"] = message
    return Printout(lambda: "\n".join(map(printable, lines)), lambda: record, not record["sound"])


def _browse(job: Job) -> Printout:
    from .._server.serving import serve

    def ready(url: str) -> None:
        print(json.dumps({"url": url}) if job.as_json else url, flush=True)

    given = job.arguments
    options = given.get("storage_options")
    sources = [resolve(given["source"], options, given.get("rename"))]
    if "other" in given:
        sources.append(resolve(given["other"], options))
    port = value_of("--port", job.typed.get("--port", ["0"]), ShellWords())
    serve(sources, port, ready, launch="--no-open" not in job.typed)


def _about(job: Job) -> Printout:
    is_compiled = not fast_flatten.__file__.endswith(".py")
    record = {"version": __version__, "statistics": compiled.description()}
    record["trees"] = "compiled" if is_compiled else "Python"
    return Printout(lambda: "\n".join(map(": ".join, record.items())), lambda: record)
