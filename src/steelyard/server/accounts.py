"""Accounts, which the operator issues, and the secrets that prove them."""

import hashlib
import re
import secrets

from sqlalchemy import delete, func, select
from sqlalchemy.orm import Session

from steelyard.core.errors import quote
from steelyard.core.view import Grid
from steelyard.server.refusals import BadInput, Conflict, NotFound, Unauthorised
from steelyard.server.store import tables as t
from steelyard.server.store.database import Database


def new_secret(kind: str) -> str:
    return f"{kind}_{secrets.token_hex(24)}"


def hash_secret(secret: str) -> str:
    """With 192 random bits in a secret, a salt or a slow hash would add nothing."""
    return hashlib.sha256(secret.strip().encode(errors="replace")).hexdigest()


def owner_of(session: Session, token: str | None) -> str:
    found = session.get(t.Token, hash_secret(token or ""))
    if found is None:
        cause = "The token is unknown or revoked." if token else "This needs a token."
        raise Unauthorised(f"{cause} The server's operator issues them.")
    return found.account


class Accounts:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, name: str, email: str | None = None) -> str:
        """Gives the account's first token. The name is public and the address never is."""
        if not re.fullmatch(r"\w([\w .-]{0,62}[\w.])?", name):
            raise BadInput(
                f"{quote(name)} cannot name an account. Names are public, and have up to 64 "
                "letters, digits, spaces, dots, hyphens and underscores."
            )
        with self._database.write() as session:
            if name.casefold() in map(str.casefold, session.scalars(select(t.Account.name))):
                raise Conflict(
                    f"There is already an account {name}. `admin token` gives it a new token."
                )
            session.add(t.Account(name=name, email=email))
            return _issue(session, name)

    def issue(self, name: str) -> str:
        """One more token."""
        with self._database.write() as session:
            return _issue(session, name)

    def revoke(self, name: str) -> int:
        """Every token of the account; says how many. Its submissions stay."""
        with self._database.write() as session:
            _require(session, name)
            gone = delete(t.Token).where(t.Token.account == name).returning(t.Token.digest)
            return len(session.scalars(gone).all())

    def listing(self) -> Grid:
        """For the operator alone."""
        tokens = select(func.count()).where(t.Token.account == t.Account.name).scalar_subquery()
        sent = select(func.count()).where(t.Submission.owner == t.Account.name).scalar_subquery()
        query = select(t.Account.name, t.Account.email, tokens, sent).order_by(t.Account.name)
        with self._database.read() as session:
            rows = [["" if x is None else str(x) for x in row] for row in session.execute(query)]
        return Grid("Accounts", ("Name", "E-mail", "Tokens", "Submissions"), rows, numeric=False)


def _issue(session: Session, name: str) -> str:
    _require(session, name)
    token = new_secret("token")
    session.add(t.Token(digest=hash_secret(token), account=name))
    return token


def _require(session: Session, name: str) -> None:
    if session.get(t.Account, name) is None:
        raise NotFound(f"There is no account {quote(name)}.")
