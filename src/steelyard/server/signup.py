"""A visitor's request for an account, and the limits on how many are made in a day."""

import hmac
import ipaddress
import logging
import re
import secrets
from datetime import timedelta

from pydantic import BaseModel, Field
from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from steelyard.core.errors import count
from steelyard.server.accounts import entrant_of, open_account
from steelyard.server.admission import clean_text
from steelyard.server.config import Config
from steelyard.server.database import Database, DbAccount, DbSignup, now
from steelyard.server.records import BadInput, Forbidden, QuotaExceeded

log = logging.getLogger(__name__)

WINDOW = timedelta(hours=24)
REPEAT_WINDOW = timedelta(minutes=2)
"""For this long, the same form sent again gets the same token, so a double click loses nothing."""
MAX_EMAIL, MAX_NOTE = 254, 500


class Application(BaseModel, frozen=True):
    """The form that a visitor fills in. Only the name becomes public."""

    name: str = ""
    email: str = ""
    note: str = ""
    nonce: str = Field(default_factory=lambda: secrets.token_hex(24), min_length=48, repr=False)
    """A secret that is new each time the form is drawn."""


def sign_up(database: Database, config: Config, key: bytes, form: Application, address: str) -> str:
    """Open an account for a visitor at a network address, and give its token."""
    if config.signup == "closed":
        raise Forbidden("Sign-up is closed on this server. Its operator opens the accounts.")
    account = _account_from(form)
    account.waiting = config.signup == "approval"
    token = "token_" + _keyed(key, "token", account.name, form.nonce)
    signup = DbSignup(id=_keyed(key, "id", token), network=_keyed(key, "from", _network(address)))
    with database.write() as session:
        session.execute(delete(DbSignup).where(DbSignup.created <= now() - WINDOW))
        earlier = session.get(DbSignup, signup.id)
        if earlier and now() - earlier.created < REPEAT_WINDOW and entrant_of(session, token):
            return token
        if earlier:  # an old form must not bring back a token that was declined
            signup.id, token = secrets.token_hex(24), ""
        advice = "If it is yours, sign in with its token. If not, choose another name."
        token = open_account(session, account, if_taken=advice, token=token)
        _check_limits(session, config, signup.network)
        session.add(signup)
    log.info("%s signed up%s", account.name, ", and waits for approval" * account.waiting)
    return token


def _account_from(form: Application) -> DbAccount:
    if not (name := " ".join(form.name.split())):
        raise BadInput("Give the account a name, which your entries will carry.")
    email = clean_text("e-mail address", form.email, MAX_EMAIL)
    if not re.fullmatch(r"[^@\s]+@[^@\s]+", email):
        raise BadInput("Give an e-mail address, such as ada@example.org, for the operator to use.")
    note = " ".join(clean_text("note", form.note, MAX_NOTE).split())
    return DbAccount(name=name, email=email, note=note)


def _check_limits(session: Session, config: Config, network: str) -> None:
    everyone = session.scalars(select(DbSignup).order_by(DbSignup.created)).all()
    neighbours = [signup for signup in everyone if signup.network == network]
    limits = (
        (neighbours, config.signups_per_address, " from one network address"),
        (everyone, config.signups_per_day, ""),
    )
    reached = [(made[-n].created + WINDOW, n, whose) for made, n, whose in limits if len(made) >= n]
    if reached:
        opens, limit, whose = max(reached)
        raise QuotaExceeded(
            f"This server takes {count(limit, 'sign-up')}{whose} in 24 hours. Try again at "
            f"{opens + timedelta(minutes=1):%Y-%m-%d %H:%M} UTC, or ask its operator.",
            opens,
        )


def _network(address: str) -> str:
    """Name what one visitor can be expected to hold: an IPv4 address, or an IPv6 /64."""
    try:
        parsed = ipaddress.ip_address(address)
    except ValueError:
        return ""
    if isinstance(parsed, ipaddress.IPv4Address):
        return str(parsed)
    return str(parsed.ipv4_mapped or parsed.packed[:8].hex())


def _keyed(key: bytes, *parts: str) -> str:
    return hmac.digest(key, ascii(parts).encode(), "sha256")[:24].hex()
