"""Remove the passwords and tokens of URLs and GStreamer pipelines from text."""

from __future__ import annotations

import re

REDACTED = "***"

_KEY = (
    r"[\w.=-]*?(?:pass?(?:word|wd|phrase|code)?|pwd?|pswd?|token|secret|key|auth(?:basic)?|sig(?:nature)?|credentials?"
    r"|streamid)"
)
# The next query parameter, a closing quote, a pipeline's next property or element, or the end of the line.
_QUERY_VALUE_END = r"&[\w.-]+=|[\"'](?:\s|$)|\s+(?:[\w-]+:?=|!\s)|\s*$"
# The group `secret` of each is replaced, in this order. Passwords are often not escaped, so the patterns are greedy.
_SECRET_PATTERNS = tuple(
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        # The start of a URL's password, which could otherwise be taken for a query. A port is not one.
        r"://[^\s:/\[]*:(?!\d+[/?\s])(?P<secret>(?:(?!://|\s!\s)[^@])*)@",
        # XMEye's path, whose parameters are separated by underscores.
        r"_password=(?P<secret>.+?)_channel=",
        # A query parameter. Some cameras put these in the path. The text after a redacted value is kept.
        rf"[?&;/](?:{_KEY}|p)=(?P<secret>\*\*\*(?=\s)|(?:(?!{_QUERY_VALUE_END}).)+)",
        # A property of a GStreamer element, up to the next property or element.
        rf"\s(?:{_KEY}|extra-headers|cookies)\s*=\s*(?P<secret>\"(?:\\.|[^\"\\])*\"|.+?(?=\s+[\w-]+=|\s+!\s|\s*$))",
        # A URL's password, up to the last "@". The scheme may be missing or mistyped.
        r"(?::/+|^(?![\w+]+:/))[^\s:/]*:(?P<secret>(?:(?!://|\s!\s).)*)@",
        # A user name without a password is a token.
        r"://(?P<secret>[^\s:/@]+)@(?![^\s/]*@)",
    )
)


def redact_credentials(text: str) -> str:
    """Return `text`, which is or contains a source, with each password and token replaced by `***`."""
    return _split_secrets(text)[0]


def redact_message(message: str, source: str) -> str:
    """Return a library's `message` about `source`, which may quote any part of it, without its credentials."""
    fragments = {fragment for secret in _split_secrets(source)[1] for fragment in re.findall(r"\w+", secret)}
    return re.sub(r"\w+", lambda word: REDACTED if word[0] in fragments else word[0], redact_credentials(message))


def _split_secrets(text: str) -> tuple[str, list[str]]:
    secrets = []
    for pattern in _SECRET_PATTERNS:
        for match in reversed(list(pattern.finditer(text))):
            secrets.append(match["secret"])
            text = text[: match.start("secret")] + REDACTED + text[match.end("secret") :]
    return text, secrets
