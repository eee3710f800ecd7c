"""An endpoint's address, key and HTTP clients, and keeping the key out of all that is saved."""

import os
import re
import threading
from dataclasses import replace

import httpx

from steelyard.core.errors import SteelyardError, network_cause
from steelyard.models.generation.backend import Response
from steelyard.models.generation.dialects import ROUTE

KEY_VARIABLE = "OPENAI_API_KEY"
NO_PROXY_HOSTS = ("localhost", "127.0.0.1", "::1")

_CONNECT_SECONDS = 10.0
_LEAST_SECRET = 8  # shorter keys are placeholders
_LEAST_IN_REPLY = 16  # a shorter key, such as "anything", may be what the model really wrote


class Connection:
    """The key, and an HTTP client for each thread.

    In a shared client, a thread can take another's arriving reply for an idle connection that the
    server has dropped, and close it.
    """

    def __init__(self, address: httpx.URL, key_variable: str | None, timeout: float) -> None:
        self._address, self._timeout, self.key = address, timeout, _read_key(key_variable)
        self._clients: dict[int, httpx.Client] = {}
        self._trusts_env = address.host not in NO_PROXY_HOSTS
        # Certificates are slow to load, so that is done once, and only if they are needed.
        self._ssl = httpx.create_ssl_context(address.scheme == "https", trust_env=self._trusts_env)

    @property
    def client(self) -> httpx.Client:
        """This thread's client."""
        if (thread := threading.get_ident()) not in self._clients:
            try:
                self._clients[thread] = httpx.Client(
                    headers={"Content-Type": "application/json"}
                    | ({"Authorization": f"Bearer {self.key}"} if self.key else {}),
                    timeout=httpx.Timeout(self._timeout, connect=_CONNECT_SECONDS),
                    verify=self._ssl,
                    trust_env=self._trusts_env,
                )
            except (ValueError, httpx.InvalidURL) as error:
                cause = network_cause(error)
                raise SteelyardError(f"Cannot reach {self._address} ({cause}).") from None
        return self._clients[thread]

    def close(self) -> None:
        """Close every thread's client."""
        for client in list(self._clients.values()):
            client.close()

    def without_key(self, response: Response) -> Response:
        """Take the key out of a reply, in case the server repeats it."""
        key = self.key if len(self.key) >= _LEAST_IN_REPLY else ""
        return replace(
            response,
            text=redact(response.text, key),
            reasoning=response.reasoning and redact(response.reasoning, key),
            served_by=response.served_by and redact(response.served_by, self.key),
        )

    def shown(self, message: str) -> str:
        """Make a server's message fit to print, as one short line without the key."""
        printable = "".join(c if c.isprintable() else " " for c in redact(message, self.key)[:300])
        return " ".join(printable.split()).rstrip(".")


def base_address(address: str) -> httpx.URL:
    """Check an endpoint's address, and drop the route if that was given too."""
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


def _read_key(variable: str | None) -> str:
    """Read the key. The default variable may be unset, since a private server needs no key."""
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
    """Put a mark wherever the key is in a text."""
    return text.replace(key, "[key]") if len(key) >= _LEAST_SECRET else text
