"""The `pytree-nb` command. docs/command-line.md describes its output and exit codes."""

from __future__ import annotations

import argparse
import json
import math
import os
import shlex
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from datetime import datetime
from pathlib import Path
from typing import NamedTuple, NoReturn

from . import __version__
from ._api import analysis, checkpoints, publishing, runs, transforms
from ._display.flags import with_flags
from ._display.messages import left_behind, left_on_disk, verdict
from ._display.show import show
from .core._analysis.table import Tabular
from .core._kernels import compiled
from .core._remedies import message_of
from .core._rules.rules import Rules
from .core._runtime.progress import BAR_MAKER, Bar
from .core._runtime.text import format_path, plural, printable
from .core._state.rename import Rename
from .core._tree import fast_flatten
from .core._url_secrets import redacted, without_secrets
from .storage._errors import CheckpointError, CorruptCheckpointError, UsageError
from .storage._runs.verify_run import Verified
from .storage._save.receipt import Receipt
from .storage._sources import run_of

_FOUND, _FAILED, _INTERRUPTED, _PIPE_CLOSED = 1, 2, 130, 141

_EPILOG = """\
A SOURCE is a checkpoint's path or URL, a model on the Hub as hf://org/model, or
a step of a run: runs/exp@1200, runs/exp@best, runs/exp@some-tag. A run is a store,
a trainer's output folder or a quoted pattern. A bare run means its latest step,
except to log, history, check and verify, which look at every step.

exit codes:
  0  done, and nothing found
  1  diff found a difference, check a finding, or verify damage
  2  the command could not be carried out"""

_SELECTOR = (
    "only these leaves: the start of a path, with * for anything; "
    "re:REGEX searches and !SELECTOR excludes; may be repeated"
)

_FLAGS = (
    *("--where", "--overwrite", "--compress", "--stats", "--rename"),
    *("--config-from", "--dtype", "--max-shard-size", "--no-strict"),
)


class _Outcome(NamedTuple):
    """A verb's result for people and for programs, and whether it found something."""

    text: Callable[[], str]
    records: Callable[[], object]
    found: bool = False


_Verb = Callable[[argparse.Namespace], _Outcome]


def _tabular(result: Tabular, *, found: bool = False) -> _Outcome:
    return _Outcome(lambda: result._table()._text(whole=True), result.records, found)


def _rename(args: argparse.Namespace) -> Rename:
    if args.rules:
        return Rules(args.rules).inverse() if args.inverse else Rules(args.rules)
    if args.inverse:
        raise UsageError("--inverse turns rules round, so it needs --rules.")
    if any("=" not in pair for pair in args.rename):
        raise UsageError("--rename takes OLD=NEW.")
    rules = dict(pair.split("=", 1) for pair in args.rename)
    if len(rules) < len(set(args.rename)):
        raise UsageError("--rename gives one prefix two new names.")
    return rules


def _show(args: argparse.Namespace) -> _Outcome:
    source = transforms.remap(args.source, rules) if (rules := _rename(args)) else args.source
    overview = show(source, args.where, args.depth, stats=args.stats or None)
    return _Outcome(lambda: repr(overview), overview.records)


def _diff(args: argparse.Namespace) -> _Outcome:
    found = analysis.diff(
        args.a, args.b, args.where, rename=_rename(args), atol=args.atol, rtol=args.rtol
    )
    return _tabular(found, found=bool(found))


def _log(args: argparse.Namespace) -> _Outcome:
    return _tabular(runs.log_of(args.runs))


def _history(args: argparse.Namespace) -> _Outcome:
    return _tabular(runs.history_of(args.runs, args.where))


def _check(args: argparse.Namespace) -> _Outcome:
    findings = analysis.check(args.source, args.where)
    return _tabular(findings, found=bool(findings))


def _verify(args: argparse.Namespace) -> _Outcome:
    shown, is_run = without_secrets(args.source), False
    record: dict[str, object] = {"source": shown, "step": None, "sound": True, "paths": []}
    record |= {"steps": {}, "checksums": None}
    try:
        source = args.source
        if not (is_run := run_of(source) is not None):
            source = checkpoints.open(source)
            record["step"] = source.step
        read = checkpoints.verified(source)
        lines = [message := verdict(read, shown)]
        record["checksums"] = read.checksummed if isinstance(read, Verified) else read._checksummed
    except CorruptCheckpointError as error:
        record |= {"sound": False, "paths": error.paths, "steps": error.steps}
        message = _in_flags(error)
        lines = message.split("\n")
        if error.paths and not is_run:
            name = shown if record["step"] is None else f"Step {record['step']} of {shown}"
            message = f"{name} has {plural(len(error.paths), 'damaged leaf', 'damaged leaves')}."
            lines = [message, *(f"  {format_path(path)}" for path in error.paths)]
    record["message"] = message
    return _Outcome(lambda: "\n".join(map(printable, lines)), lambda: record, not record["sound"])


def _wrote(source: str, destination: str) -> _Outcome:
    record = {"source": without_secrets(source), "destination": without_secrets(destination)}
    return _Outcome(lambda: printable(f"Wrote {record['destination']}."), lambda: record)


def _convert(args: argparse.Namespace) -> _Outcome:
    source = checkpoints.open(args.source)
    with args.receipt.of_save_to(args.destination):
        checkpoints.save(
            source,
            args.destination,
            where=args.where,
            rename=_rename(args),
            overwrite=args.overwrite,
            compress=args.compress,
        )
    if lost := left_behind(source):
        _complain("warning", lost)
    return _wrote(args.source, args.destination)


def _export(args: argparse.Namespace) -> _Outcome:
    with args.receipt.of_save_to(args.folder):
        publishing.export(
            args.source,
            args.folder,
            where=args.where,
            rename=_rename(args),
            config_from=args.config_from,
            dtype=args.dtype,
            max_shard_size=args.max_shard_size,
            overwrite=args.overwrite,
            strict=not args.no_strict,
        )
    return _wrote(args.source, args.folder)


def _browse(args: argparse.Namespace) -> _Outcome:
    from ._server.serving import serve

    def ready(url: str) -> None:
        print(json.dumps({"url": url}) if args.json else url, flush=True)

    serve([args.source, *filter(None, [args.other])], args.port, ready, launch=not args.no_open)


def _report(args: argparse.Namespace) -> _Outcome:
    from ._report.entry import report

    report(args.source, args.output, args.other, overwrite=args.overwrite)
    return _wrote(args.source, args.output)


def _about(args: argparse.Namespace) -> _Outcome:
    is_compiled = not fast_flatten.__file__.endswith(".py")
    record = {"version": __version__, "statistics": compiled.description()}
    record["trees"] = "compiled" if is_compiled else "Python"
    return _Outcome(lambda: "\n".join(map(": ".join, record.items())), lambda: record)


def _add_renaming(verb: argparse.ArgumentParser) -> None:
    either = verb.add_mutually_exclusive_group().add_argument
    either("--rules", type=Path, metavar="FILE", help="move the first source's leaves by rules")
    either("--rename", action="append", default=[], metavar="OLD=NEW", help="rewrite a prefix")
    verb.add_argument("--inverse", action="store_true", help="run the rules backwards")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """The message repeats stray words, which may be URLs with secrets."""
        super().error(redacted(message))


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="pytree-nb",
        description="See, compare, check and convert checkpoints.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=__version__)
    verbs = parser.add_subparsers(title="verbs", metavar="VERB", required=True)

    def verb(run: _Verb, summary: str, *operands: str, where: bool = True) -> Callable[..., object]:
        sub = verbs.add_parser(
            run.__name__.removeprefix("_"),
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            epilog=_EPILOG,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        sub.set_defaults(run=run)
        for name in operands:
            sub.add_argument(name, metavar=name.upper())
        sub.add_argument("--json", action="store_true", help="print JSON instead of text")
        if where:
            sub.add_argument("--where", action="append", metavar="SELECTOR", help=_SELECTOR)
        if run in (_show, _diff, _convert, _export):
            _add_renaming(sub)
        return sub.add_argument

    option = verb(_show, "show shapes, dtypes, sizes and statistics", "source")
    option("--depth", type=int, metavar="N", help="how many levels to open")
    option("--stats", action="store_true", help="work out statistics whatever they download")
    option = verb(_diff, "list what differs from source A to source B", "a", "b")
    option("--atol", type=float, default=0, metavar="X", help="absolute tolerance")
    option("--rtol", type=float, default=0, metavar="X", help="tolerance relative to B")
    option = verb(_log, "list the steps of stores or of other tools' runs", where=False)
    option("runs", nargs="+", metavar="RUN")
    option = verb(_history, "list each array's statistics at each step of one or more runs")
    option("runs", nargs="+", metavar="RUN")
    verb(_check, "look for NaN, Inf and dead weights; in a bare run, across its steps", "source")
    verb(_verify, "check every byte; in a bare run, of all steps", "source", where=False)
    option = verb(_convert, "copy to the format that a suffix names", "source", "destination")
    option("--overwrite", action="store_true", help="replace a checkpoint at DESTINATION")
    option("--compress", action="store_true", help="compress the arrays")
    option = verb(_export, "write a folder that from_pretrained loads", "source", "folder")
    option("--config-from", metavar="SOURCE", help="the model whose config and tokenizer to copy")
    option("--dtype", metavar="DTYPE", help="the dtype of the floats that are written")
    option("--max-shard-size", default="5GB", metavar="SIZE", help="the largest file (5GB)")
    option("--overwrite", action="store_true", help="replace an exported model at FOLDER")
    option("--no-strict", action="store_true", help="write weights that do not fit the model")
    option = verb(_browse, "serve the browser to this machine alone", "source", where=False)
    option("other", nargs="?", metavar="OTHER", help="a second source, to compare with")
    option("--port", type=int, default=0, metavar="N", help="the port (any that is free)")
    option("--no-open", action="store_true", help="only print the URL")
    option = verb(_report, "write the browser as one HTML file", "source", where=False)
    option("other", nargs="?", metavar="OTHER", help="a second source, to compare with")
    option("-o", "--output", required=True, metavar="FILE", help="the file to write")
    option("--overwrite", action="store_true", help="replace a file that is no report, too")
    verb(_about, "say the version, and which parts are compiled", where=False)
    return parser


def _plain(value: object) -> object:
    """`value` as strict JSON, which has no NaN, infinity or time."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    return value.isoformat() if isinstance(value, datetime) else value


def _in_flags(message: BaseException | str) -> str:
    return with_flags(message_of(message), _FLAGS, lambda text, _: shlex.quote(text))


def _complain(level: str, message: BaseException | str) -> None:
    lines = "\n".join(map(printable, _in_flags(message).split("\n")))
    print(f"pytree-nb: {level}: {lines}", file=sys.stderr)


def _bar(label: str, total: int | None) -> Bar:
    from tqdm import tqdm

    return tqdm(desc=label, total=total, unit="B", unit_scale=True, delay=1, leave=False)


def _run(args: argparse.Namespace) -> int:
    outcome: _Outcome = args.run(args)
    text = json.dumps(_plain(outcome.records()), indent=2) if args.json else outcome.text()
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    return _FOUND if outcome.found else 0


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and give its exit code."""
    args = _parser().parse_args(argv, argparse.Namespace(receipt=Receipt()))
    token = BAR_MAKER.set(_bar if sys.stderr.isatty() else None)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _complain("warning", message)
            return _run(args)
    except KeyboardInterrupt:
        if args.run in (_convert, _export):
            _complain("interrupted", left_on_disk(args.receipt))
        return _INTERRUPTED
    except BrokenPipeError:
        # As after `| head`. Python would otherwise fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    except (CheckpointError, OSError, ValueError, ImportError) as error:
        _complain("error", error)
    except Exception:  # left to Python it would exit with 1, which says that trees differ
        print(redacted(traceback.format_exc()), end="", file=sys.stderr)
    finally:
        BAR_MAKER.reset(token)
    return _FAILED
