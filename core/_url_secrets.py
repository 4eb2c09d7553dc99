"""Removing a URL's secrets from text: its user, password, query and fragment.

Mistyped URLs are recognized too. So this errs towards hiding, and must not be used to parse a URL
for a request.
"""

from __future__ import annotations

import re

_HOST = r"(?:(?:[\w-]++\.)+[a-z]{2,}|[0-9]+(?:\.[0-9]+){3}|localhost|[\w-]+(?=:[0-9]))(?::[0-9]+)?"
_START = re.compile(
    rf"""
      (?<![\w+.-]) (?P<known> https? | s3 | gs | az | hf ) :[/\\]+
    | (?<![\w+.-]) (?: file:// | (?P<other> [\w+.-]{{2,}}+ ) ://+ )
    # With no valid scheme, only a password or a query tells a URL from a path.
    | (?: ^[^/\\]{{0,200}}? (?<![^\s'"`<“‘(\[=]) | (?: : | / | http | https ) / )
      (?= [^/\\@:]*+ : [^/\\]* @ [^/\\@]+ [/?]
        | (?: [^/@]++ @ )? {_HOST} / [^?#]*+ (?: \?[^/]*= | (?<=[a-z0-9])[?#]\w{{4}}[^/]*$ ) )
    """,
    re.VERBOSE | re.IGNORECASE,
)
_AUTHORITY = re.compile(r"(?P<login>[^/?#]*@)?(?P<host>[^/\\?#]*)")
_SOUND_HOST = re.compile(r"(?:\[[^\]]*\]|[^:]*)(?::[0-9]*)?")
_HAS_WILDCARDS = ("s3", "gs", "az", "hf")
_LONGEST = 4000
"""Only so much of a word is searched, since a file may give a leaf a name of any length."""
_WORD = re.compile(r"\S+")
_PUNCTUATION = ".,:;)]>'\"`”’"


def url_start(text: str) -> int | None:
    """Where the host of a URL begins, or the login before it. None if `text` looks like no URL."""
    return found.end() if (found := _START.search(text)) else None


def without_secrets(location: str) -> str:
    """A path or a URL as it may be shown. One that has no secrets stays as it is."""
    shown, rest = "", location
    while start := _START.search(rest):  # one URL may hold another, as a proxy's does
        scheme = (start["known"] or start["other"] or "").lower()
        shown, rest = shown + rest[: start.end()], rest[start.end() :]
        if scheme in _HAS_WILDCARDS or start[0].lower() == "file://":
            path, _, query = rest.partition("?")
            rest = path if "=" in query else rest
        else:
            rest = re.split(r"[?#]", rest, maxsplit=1)[0]
        authority = _AUTHORITY.match(rest)
        assert authority is not None
        if not _SOUND_HOST.fullmatch(authority["host"]):  # a password with a slash, maybe
            return f"{shown}…"
        if authority["login"] and not _names_a_ref(scheme, rest):
            rest = rest[authority.start("host") :]
        if not rest.startswith("/"):
            host, slash, rest = rest.partition("/")
            shown, rest = shown + host, slash + rest
    return shown + rest


def _names_a_ref(scheme: str, rest: str) -> bool:
    """Whether the first @ starts a ref, as in `s3://bucket@best` or `hf://gpt2@main`."""
    if scheme == "hf":
        return re.match(r"(?!hf_)[\w.-]+@", rest) is not None
    return scheme in _HAS_WILDCARDS and re.fullmatch(r"[\w.$-]+@[^/@]*/*", rest) is not None


def has_secrets(location: str) -> bool:
    return without_secrets(location) != location


def redacted(text: str) -> str:
    """A message without the secrets of the URLs in it."""

    def word(found: re.Match[str]) -> str:
        location = found[0].rstrip(_PUNCTUATION)
        start, rest = location[:_LONGEST], location[_LONGEST:]
        shown = without_secrets(start)
        return (shown + rest if shown == start else shown) + found[0][len(location) :]

    return _WORD.sub(word, text) if "/" in text or "\\" in text else text
