"""The verbs that move weights into another layout, and into a folder to publish."""

from __future__ import annotations

from ..._api import publishing, transforms
from ..._namespace.mistake import Mistake
from ...core._rules.rules import Rules
from ...storage._sources import is_path
from ..call import Call, say
from .results import hand_over


def remap(call: Call) -> object:
    (source,) = call.sources()
    body = call.command.body
    rules = call.rename() if body is None else Rules(body)
    if rules is None:
        raise Mistake("remap needs rules: --rules FILE, or as the body of %%pytree remap SOURCE")
    if body is not None and "--inverse" in call.command:
        rules = Rules(body).inverse()
    # A preview that reads no weight keeps the loop of trial and error short.
    return hand_over(call, transforms.remap(source, rules), stats=False)


def export(call: Call) -> None:
    word, last = call.command.words
    source, folder = call.scope.source(word), call.scope.value(last)
    if not is_path(folder):
        raise Mistake(f"The last word must be the folder to write; got {last}.")
    config = call.command.one("--config-from")
    with call.receipt.of_save_to(str(folder)):
        publishing.export(
            source,
            folder,
            where=call.where(),
            rename=call.rename(),
            config_from=None if config is None else call.scope.source(config),
            dtype=call.text("--dtype"),
            max_shard_size=call.text("--max-shard-size") or "5GB",
            overwrite="--overwrite" in call.command,
            strict="--no-strict" not in call.command,
        )
    say(f"Exported {word} to {folder}.")
