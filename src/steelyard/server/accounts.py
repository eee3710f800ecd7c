"""Accounts and their secrets. Only this module turns a token or a receipt into a permission."""

import hashlib
import re
import secrets

from sqlalchemy import delete, func, select
from sqlalchemy.orm import Session

from steelyard.core.errors import quote
from steelyard.core.view import Grid
from steelyard.server.database import Database, DbAccount, DbSubmission, DbToken
from steelyard.server.records import BadInput, Conflict, Forbidden, NotFound, Unauthorised


class Accounts:
    """The operator's commands for opening accounts and issuing their tokens."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, name: str, email: str | None = None) -> str:
        """Open an account and give its first token. The name is public; the address never is."""
        if not re.fullmatch(r"\w([\w .-]{0,62}[\w.])?", name):
            raise BadInput(
                f"{quote(name)} cannot name an account. Names are public, and have up to 64 "
                "letters, digits, spaces, dots, hyphens and underscores."
            )
        with self._database.write() as session:
            if name.casefold() in map(str.casefold, session.scalars(select(DbAccount.name))):
                raise Conflict(
                    f"There is already an account {name}. `admin token` gives it a new token."
                )
            session.add(DbAccount(name=name, email=email))
            return _issue_token(session, name)

    def issue(self, name: str) -> str:
        """Give an account one more token."""
        with self._database.write() as session:
            return _issue_token(session, name)

    def revoke(self, name: str) -> int:
        """Revoke every token of an account, and count them. Its submissions stay."""
        with self._database.write() as session:
            _require_account(session, name)
            revoked = delete(DbToken).where(DbToken.account == name).returning(DbToken.digest)
            return len(session.scalars(revoked).all())

    def listing(self) -> Grid:
        """List the accounts with their e-mail addresses, which only the operator may see."""
        tokens = select(func.count()).where(DbToken.account == DbAccount.name).scalar_subquery()
        sent = select(func.count()).where(DbSubmission.owner == DbAccount.name).scalar_subquery()
        query = select(DbAccount.name, DbAccount.email, tokens, sent).order_by(DbAccount.name)
        with self._database.read() as session:
            rows = [["" if x is None else str(x) for x in row] for row in session.execute(query)]
        return Grid("Accounts", ("Name", "E-mail", "Tokens", "Submissions"), rows, numeric=False)


def account_of(session: Session, token: str | None) -> str:
    """Give the name of the account that a token belongs to, or refuse the token."""
    found = session.get(DbToken, _hash_secret(token or ""))
    if found is None:
        cause = "The token is unknown or revoked." if token else "This needs a token."
        raise Unauthorised(f"{cause} The server's operator issues them.")
    return found.account


def find_own_submission(
    session: Session, id: str, token: str | None, receipt: str | None
) -> DbSubmission:
    """Load a submission for whoever holds its receipt or its owner's token."""
    found = DbSubmission.find(session, id)
    has_receipt = secrets.compare_digest(_hash_secret(receipt or ""), found.receipt_digest)
    if not (has_receipt or (token and account_of(session, token) == found.owner)):
        raise Forbidden(f"Only its owner's token or its receipt withdraws {found.id}.")
    return found


def new_secret(kind: str) -> tuple[str, str]:
    """Make a token or a receipt, and the hash that is stored in its place."""
    secret = f"{kind}_{secrets.token_hex(24)}"
    return secret, _hash_secret(secret)


def _hash_secret(secret: str) -> str:
    # With 192 random bits in a secret, a salt or a slow hash would add nothing.
    return hashlib.sha256(secret.strip().encode(errors="replace")).hexdigest()


def _issue_token(session: Session, name: str) -> str:
    _require_account(session, name)
    token, digest = new_secret("token")
    session.add(DbToken(digest=digest, account=name))
    return token


def _require_account(session: Session, name: str) -> None:
    if session.get(DbAccount, name) is None:
        raise NotFound(f"There is no account {quote(name)}.")
