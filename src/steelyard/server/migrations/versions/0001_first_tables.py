"""The first tables."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    pulse = _table(
        "pulse",
        key={"id": sa.Integer},
        required={"revision": sa.BigInteger},
        optional={"heartbeat": sa.DateTime},
    )
    op.bulk_insert(pulse, [{"id": 1, "revision": 0}])
    _table(
        "accounts",
        key=_text("name"),
        required={"created": sa.DateTime},
        optional=_text("email"),
    )
    _table(
        "tokens",
        key=_text("digest"),
        required=_text("account") | {"created": sa.DateTime},
        refers=("account", "accounts.name"),
    )
    _table(
        "submissions",
        key=_text("id"),
        required=_text("owner board name description form digest offer_digest receipt_digest")
        | {"submitted": sa.DateTime, "state": sa.String(16)}
        | {"problems": sa.JSON, "warnings": sa.JSON}
        | {"runs_code": sa.Boolean, "saw_private": sa.Boolean},
        optional=_text("address commit licence duplicate_of") | {"parameters": sa.BigInteger},
        refers=("owner", "accounts.name"),
        indexed="owner digest state",
    )
    _table(
        "events",
        key=_text("submission_id") | {"number": sa.Integer},
        required={"at": sa.DateTime, "state": sa.String(16), "reason": sa.Text},
        refers=("submission_id", "submissions.id"),
    )
    _table(
        "jobs",
        key=_text("submission_id") | {"number": sa.Integer},
        required={"state": sa.Text, "not_before": sa.DateTime}
        | {"attempt": sa.Integer, "failures": sa.Integer, "losses": sa.Integer},
        optional=_text("cell error traceback outcome"),
        refers=("submission_id", "submissions.id"),
        indexed="state",
    )
    _table(
        "board_rows",
        key=_text("id"),
        required=_text("board name description origin conditions")
        | {"baseline": sa.Boolean, "published": sa.DateTime},
        optional=_text("owner submission_id flag hidden model licence dtype commit")
        | {"parameters": sa.BigInteger},
        refers=("submission_id", "submissions.id"),
        indexed="board submission_id",
    )
    _table(
        "cells",
        key=_text("id"),
        required=_text("row_id result")
        | {"private": sa.Boolean, "measures": sa.JSON, "draws": sa.LargeBinary},
        refers=("row_id", "board_rows.id"),
        indexed="row_id",
    )


def _text(names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), sa.Text)


def _table(
    name: str,
    *,
    key: dict[str, Any],
    required: dict[str, Any],
    optional: dict[str, Any] | None = None,
    refers: tuple[str, str] | None = None,
    indexed: str = "",
) -> sa.Table:
    parts: list[Any] = [
        *(sa.Column(*item, nullable=False, autoincrement=False) for item in key.items()),
        *(sa.Column(*item, nullable=False) for item in required.items()),
        *(sa.Column(*item) for item in (optional or {}).items()),
        sa.PrimaryKeyConstraint(*key, name=f"pk_{name}"),
    ]
    if refers:
        column, target = refers
        parts.append(sa.ForeignKeyConstraint([column], [target], name=f"fk_{name}_{column}"))
    table = op.create_table(name, *parts)
    for column in indexed.split():
        op.create_index(f"ix_{name}_{column}", name, [column])
    return table
