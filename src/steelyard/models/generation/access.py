"""An endpoint's address and key. No message here repeats what might be a secret."""

import os
import re

import httpx

from steelyard.core.errors import SteelyardError

KEY_VARIABLE = "OPENAI_API_KEY"
ROUTE = "/chat/completions"

_LEAST_SECRET = 8  # shorter keys are placeholders, and may be ordinary words


def base_address(address: str) -> httpx.URL:
    """Without the route, if that was given too."""
    try:
        url = httpx.URL(address.strip())
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host or (url.port or 0) > 65535:
        raise SteelyardError("The endpoint should be an address like http://localhost:8000/v1.")
    if url.userinfo or url.fragment or set(url.params) - {"api-version"}:
        raise SteelyardError(
            "The endpoint's address is saved with the results, so it may hold no password and no "
            f"query but api-version. Put the key in {KEY_VARIABLE}."
        )
    return url.copy_with(path=url.path.rstrip("/").removesuffix(ROUTE))


def read_key(variable: str | None) -> str:
    """Empty if the usual variable is not set, since a server of one's own needs no key."""
    key = os.environ.get(variable or KEY_VARIABLE, "").strip()
    if variable and not key:
        if re.fullmatch(r"[A-Z]+[0-9]?(_[A-Z0-9]+)*", variable):
            raise SteelyardError(f"The environment variable {variable} is not set.")
        raise SteelyardError(
            "No environment variable has the name given for the key. Give its name, not the key."
        )
    if not re.fullmatch(r"[!-~]*", key):
        raise SteelyardError(
            f"{variable or KEY_VARIABLE} holds a space or a character that no key has."
        )
    return key


def redact(text: str, key: str) -> str:
    return text.replace(key, "[key]") if len(key) >= _LEAST_SECRET else text
