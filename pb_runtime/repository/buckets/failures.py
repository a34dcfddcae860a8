"""Why a bucket could not be read, in words that name the cause and no secret."""

from __future__ import annotations

import re

from pb_runtime.errors import Code, InferenceError

CHANGED = "it has changed since it was listed"


class FetchFailed(InferenceError):
    """A bucket's files could not be had. With the same files, a later attempt may succeed."""

    _default_code = Code.UNAVAILABLE


class NoIdentity(FetchFailed):
    """No token could be had for the request, so the bucket itself was never asked."""


def explain(doing: str, text: str, origin: str) -> FetchFailed:
    """From obstore's error, without a query or a server's reply: each may hold a credential."""
    summary, _, details = text.partition("\n\nDebug source:")
    summary = re.sub(r"^Generic \w+ error: |\?\S+| in [\d.]+\w?s\b", "", summary)
    request = summary.partition(" - ")[0]
    if re.search(r"performing token request|/latest/(api/token|meta-data/iam)", request):
        return NoIdentity(f"{doing}: cannot get a token ({request}); credentials: {origin}")
    return FetchFailed(f"{doing}: {_cause(summary, details, origin)}")


def _cause(summary: str, details: str, origin: str) -> str:
    if status := re.search(r"status code: ((\d+)[A-Za-z ]*)", summary):
        reason = re.search(r"<Code>(\w+)</Code>", summary)
        answer = f"{status[1]}, {reason[1]}" if reason else status[1]
        if status[2] in ("400", "401", "403"):
            return f"access was refused ({answer}); credentials: {origin}"
        if status[2] == "412":
            return CHANGED
        return f"it does not exist ({answer})" if status[2] == "404" else f"the answer was {answer}"
    if "error sending request" in summary or "body error" in summary:
        reasons = re.findall(r'(?:message|error): "([^"]+)"|(TimedOut|InvalidCertificate)', details)
        where = re.search(r"https?://[^/\s]+", summary)
        reason_text = f" ({''.join(reasons[-1])})" if reasons else ""
        if "InvalidContentType" in details:  # what TLS makes of a reply in plain text
            reason_text = " (it does not speak HTTPS)"
        return f"no answer from {where[0] if where else 'the server'}{reason_text}"
    if key := re.search(r'Path "(.*?)"(?: contained|: Encountered)', summary, re.DOTALL):
        return not_plain(key[1])
    return summary[:500]


def not_plain(key: str) -> str:
    return f"the key {key!r} cannot be a file's path; rename or delete it"
