"""Writes the tables of docs/verbs.md from the declarations of the verbs and their options."""

import re
from pathlib import Path

from pytree_nb._cli.parser import commands, flags_of, output_of
from pytree_nb._magics.grammar import magics
from pytree_nb._verbs.options import OPTIONS

PAGE = Path(__file__).with_name("verbs.md")


def table(*rows: list[str]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]]) + "\n"


def verbs() -> str:
    rows = []
    for name, verb in (commands() | magics()).items():
        function = f"`pt.{verb.function.__name__}`" if verb.function else ""
        command = commands().get(name)
        output = command and output_of(command)
        in_shell = (f"yes, with `-o {output}`" if output else "yes") if command else verb.no_command
        in_notebook = "yes" if name in magics() else ""
        rows.append(
            [f"`{name} {verb.usage}".strip() + "`", verb.help, function, in_notebook, in_shell]
        )
    return table(["verb", "does", "function", "magic", "command"], *sorted(rows))


def options() -> str:
    rows = []
    for flag, option in OPTIONS.items():
        in_shell = [name for name, verb in commands().items() if flag in flags_of(verb)]
        in_notebook = [name for name, verb in magics().items() if flag in verb.options]
        remarks = ["May repeat."] if option.repeats else []
        remarks += [] if in_shell else ["Magic only."]
        remarks += [] if in_notebook else ["Command only."]
        # A selector's stars are no emphasis.
        does = re.sub(r"(?<=: )h\.0.*", r"`\g<0>`", option.help)
        rows.append(
            [
                f"`{flag} {option.value}".strip() + "`",
                " ".join([f"{does[0].upper()}{does[1:]}.", *remarks]),
                f"`{option.parameter}`" if option.parameter else "",
                ", ".join(sorted({*in_shell, *in_notebook})),
            ]
        )
    return table(["option", "means", "in Python", "verbs"], *rows)


def page() -> str:
    """The page as it should be."""
    text = PAGE.read_text(encoding="utf-8")
    for made in (verbs(), options()):
        start = re.escape(made.partition("\n")[0])
        text = re.sub(rf"(?m)^{start}\n(\|.*\n)*", lambda _, made=made: made, text)
    return text


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
