"""Accounts and their secrets. Only this module turns a credential into a permission."""

import hashlib
import re
import secrets
import unicodedata
from dataclasses import dataclass, field
from datetime import timedelta
from typing import NamedTuple

from sqlalchemy import delete, func, or_, select
from sqlalchemy.orm import Session

from steelyard.core.errors import quote
from steelyard.core.view import Grid
from steelyard.server.database import Database, DbAccount, DbSignIn, DbSubmission, DbToken, now
from steelyard.server.records import BadInput, Conflict, Forbidden, NotFound, Unauthorised

SIGN_IN_LASTS = timedelta(days=30)
BROWSERS_PER_TOKEN = 20


@dataclass(frozen=True)
class SignIn:
    """The secret that a browser holds in place of a token. Neither passes for the other."""

    secret: str = field(repr=False)


Credential = str | SignIn | None
"""A token, a browser's sign-in, or nothing."""


class Entrant(NamedTuple):
    """The account that a browser is signed in to."""

    name: str
    waiting: bool


class NotApproved(Forbidden):
    """The credential is right, but its account is waiting for the operator."""


class Accounts:
    """The operator's commands on accounts and tokens, and signing a browser in and out."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, name: str, email: str | None = None) -> str:
        """Open an account and give its first token. The name is public; the address never is."""
        with self._database.write() as session:
            advice = "`admin token` gives it a new token."
            return open_account(session, DbAccount(name=name, email=email), if_taken=advice)

    def issue(self, name: str, *, replace: bool = False) -> str:
        """Give an account one more token, or with `replace` one in place of all its others."""
        with self._database.write() as session:
            _find_account(session, name)
            if replace:
                _revoke_tokens(session, name)
            return _issue_token(session, name)

    def revoke(self, name: str) -> int:
        """Revoke every token of an account, and count them. Its submissions stay."""
        with self._database.write() as session:
            _find_account(session, name)
            return _revoke_tokens(session, name)

    def approve(self, *names: str) -> None:
        """Let waiting accounts submit, with the tokens that they already have."""
        with self._database.write() as session:
            for name in names:
                _find_account(session, name).waiting = False

    def decline(self, *names: str) -> None:
        """Delete waiting accounts with their e-mail addresses, which frees their names."""
        with self._database.write() as session:
            for name in dict.fromkeys(names):
                if not (account := _find_account(session, name)).waiting:
                    raise Conflict(
                        f"{name} is not waiting, so nobody was declined. "
                        "`admin revoke` shuts an approved account out."
                    )
                _revoke_tokens(session, name)
                session.delete(account)

    def listing(self) -> Grid:
        """List the approved accounts with their e-mail addresses, for the operator alone."""
        tokens = select(func.count()).where(DbToken.account == DbAccount.name).scalar_subquery()
        sent = select(func.count()).where(DbSubmission.owner == DbAccount.name).scalar_subquery()
        query = select(DbAccount.name, DbAccount.email, tokens, sent).where(~DbAccount.waiting)
        with self._database.read() as session:
            found = session.execute(query.order_by(DbAccount.name))
            rows = [["" if x is None else str(x) for x in row] for row in found]
        return Grid("Accounts", ("Name", "E-mail", "Tokens", "Submissions"), rows, numeric=False)

    def waiting(self) -> Grid:
        """List the accounts that wait for approval, oldest first, for the operator alone."""
        query = select(DbAccount).where(DbAccount.waiting).order_by(DbAccount.created)
        with self._database.read() as session:
            rows = [
                (one.name, one.email or "", f"{one.created:%Y-%m-%d %H:%M} UTC", one.note or "")
                for one in session.scalars(query)
            ]
        header = ("Name", "E-mail", "Asked", "Note")
        return Grid("Waiting for approval", header, rows, numeric=False)

    def sign_in(self, token: str) -> SignIn:
        """Trade a token for a browser's secret, which ends when the token does."""
        with self._database.read() as session:  # so that a wrong token holds up no writer
            _find_token(session, token)
        secret, digest = new_secret("browser")
        with self._database.write() as session:
            parent = _find_token(session, token).digest
            newest = select(DbSignIn.digest).filter_by(token=parent)
            surplus = newest.order_by(DbSignIn.created.desc()).offset(BROWSERS_PER_TOKEN - 1)
            is_over = or_(DbSignIn.created <= now() - SIGN_IN_LASTS, DbSignIn.digest.in_(surplus))
            session.execute(delete(DbSignIn).where(is_over))
            session.add(DbSignIn(digest=digest, token=parent))
        return SignIn(secret)

    def sign_out(self, browser: SignIn) -> None:
        """End a sign-in, so that no copy of its secret works either."""
        with self._database.write() as session:
            session.execute(delete(DbSignIn).filter_by(digest=_hash_secret(browser.secret)))

    def entrant(self, credential: Credential) -> Entrant | None:
        """Say whose a credential is, even if that account may not submit yet."""
        with self._database.read() as session:
            return entrant_of(session, credential)


def account_of(session: Session, credential: Credential) -> str:
    """Give the name of the approved account that a credential belongs to, or refuse it."""
    account = _find_account(session, _find_token(session, credential).account)
    if account.waiting:
        raise NotApproved(
            f"The account {account.name} is waiting for the operator's approval. "
            "Keep its token, which will work from then on."
        )
    return account.name


def entrant_of(session: Session, credential: Credential) -> Entrant | None:
    """Give the account that a credential belongs to, if any, with no right to act for it."""
    try:
        account = _find_account(session, _find_token(session, credential).account)
    except Unauthorised:
        return None
    return Entrant(account.name, account.waiting)


def find_own_submission(
    session: Session, id: str, credential: Credential, receipt: str | None
) -> DbSubmission:
    """Load a submission for its owner, or for whoever holds its receipt."""
    found = DbSubmission.find(session, id)
    has_receipt = secrets.compare_digest(_hash_secret(receipt or ""), found.receipt_digest)
    if not (has_receipt or (credential and account_of(session, credential) == found.owner)):
        raise Forbidden(f"Only its owner's token or its receipt withdraws {found.id}.")
    return found


def open_account(
    session: Session, account: DbAccount, *, if_taken: str, token: str | None = None
) -> str:
    """Store an account under a name that looks like no other, and give its first token."""
    if not re.fullmatch(r"\w([\w .-]{0,62}[\w.])?", account.name):
        raise BadInput(
            f"{quote(account.name)} cannot name an account. Names are public, and have up to 64 "
            "letters, digits, spaces, dots, hyphens and underscores."
        )
    if _as_seen(account.name) in map(_as_seen, session.scalars(select(DbAccount.name))):
        raise Conflict(f"There is already an account {account.name}. {if_taken}")
    session.add(account)
    session.flush()
    return _issue_token(session, account.name, token)


def new_secret(kind: str, key: bytes | None = None) -> tuple[str, str]:
    """Make a token or a receipt, and the hash that is stored in its place."""
    secret = f"{kind}_{(key or secrets.token_bytes(24))[:24].hex()}"
    return secret, _hash_secret(secret)


def _hash_secret(secret: str) -> str:
    # With 192 random bits in a secret, a salt or a slow hash would add nothing.
    return hashlib.sha256(secret.strip().encode(errors="replace")).hexdigest()


def _as_seen(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def _find_token(session: Session, credential: Credential) -> DbToken:
    if isinstance(credential, SignIn):
        is_held = DbSignIn.digest == _hash_secret(credential.secret)
        query = select(DbToken).join(DbSignIn).where(is_held)
        found = session.scalar(query.where(DbSignIn.created > now() - SIGN_IN_LASTS))
        cause = "Your sign-in has ended. Give your token again."
    else:
        found = session.get(DbToken, _hash_secret(credential or ""))
        cause = "The token is unknown or revoked." if credential else "This needs a token."
    if found is None:
        raise Unauthorised(cause)
    return found


def _issue_token(session: Session, name: str, token: str | None = None) -> str:
    token = token or new_secret("token")[0]
    session.add(DbToken(digest=_hash_secret(token), account=name))
    return token


def _revoke_tokens(session: Session, name: str) -> int:
    revoked = delete(DbToken).where(DbToken.account == name).returning(DbToken.digest)
    return len(session.scalars(revoked).all())


def _find_account(session: Session, name: str) -> DbAccount:
    if (found := session.get(DbAccount, name)) is None:
        raise NotFound(f"There is no account {quote(name)}.")
    return found
