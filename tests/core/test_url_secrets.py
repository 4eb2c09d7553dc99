"""What is left of a URL once its secrets are out, and what is no URL."""

import pytest

from pytree_nb.core._url_secrets import redacted, without_secrets

SHOWN = {
    "https://me:pw@example.org:8/a/m.pt?sig=x#y": "https://example.org:8/a/m.pt",
    "https://token@example.org": "https://example.org",
    "https://me:p@w@[::1]:8/m.pt#token": "https://[::1]:8/m.pt",
    "https://me:p w@example.org/m.pt?a=b c": "https://example.org/m.pt",
    "https://me:p/w@example.org/m.pt": "https://…",
    "https://me:p#w@example.org/m.pt": "https://…",
    "\tHTTPS:/me:pw@example.org/m.pt?x": "\tHTTPS:/example.org/m.pt",
    r"https:\me:pw@example.org\m.pt?x": r"https:\example.org\m.pt",
    "/home/https:/me:pw@example.org/m.pt?x": "/home/https:/example.org/m.pt",
    "https://proxy/https://me:pw@example.org/m.pt": "https://proxy/https://example.org/m.pt",
    "cache::https://me:pw@example.org/m.pt": "cache::https://example.org/m.pt",
    "ftp:/me:pw@example.org/m.pt": "ftp:/example.org/m.pt",
    "me:pw@example.org/m.pt": "example.org/m.pt",
    "example.org/m.pt?token": "example.org/m.pt",
    "s3://id@bucket/m.pt": "s3://bucket/m.pt",
    "s3://id:k/ey@bucket/m.pt": "s3://…",
    "az://box/m.pt?sv=1&sig=x": "az://box/m.pt",
    "hf://hf_token@org/model?token=x": "hf://org/model",
}
KEPT = [
    *("runs/exp@best", "run-12:30@best", "./12:30@a/b", r"C:\runs@5\m.pt", "C:/runs@5"),
    *("runs/lr-?/epoch=*.ckpt", "exp.old/ckpt-?.pt", "exp.old/run#lr=0.1", "m.pt?download=true"),
    *("s3://bucket@best", "s3://bucket/run@5", "s3://bucket/ckpt-?.pt", "s3://bucket/run#a=1"),
    *("hf://gpt2@main/config.json", "hf://org/model@refs/pr/7", "file:///runs/a:b@c/ckpt-?.pt"),
    *("https://example.org/pkg@1.0/m.pt", "re:/(q|k)_?proj", "re:h.0/(?:a|b)"),
]


@pytest.mark.parametrize("url", SHOWN)
def test_a_url_loses_its_secrets_however_it_was_typed(url):
    assert without_secrets(url) == SHOWN[url]


@pytest.mark.parametrize("text", KEPT)
def test_refs_patterns_and_selectors_stay(text):
    assert without_secrets(text) == text
    assert redacted(message := f"There is no {text!r}, or {text}: why?") == message


def test_a_very_long_query_is_left_out_to_its_end():
    assert redacted(f"No https://example.org/m.pt?{'x' * 9999}.") == "No https://example.org/m.pt."


def test_a_message_keeps_its_punctuation():
    url = "https://me:p'w@example.org/m.pt?sig=(x)y"
    assert redacted(f'No {url}, open("{url}").') == (
        'No https://example.org/m.pt, open("https://example.org/m.pt").'
    )
