"""Accounts that wait for approval, browsers that are signed in, and the last day's sign-ups."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    waiting = sa.Column("waiting", sa.Boolean, nullable=False, server_default=sa.false())
    op.add_column("accounts", waiting)
    op.add_column("accounts", sa.Column("note", sa.Text))
    op.create_table(
        "sign_ins",
        sa.Column("digest", sa.Text, nullable=False),
        sa.Column("token", sa.Text, nullable=False),
        sa.Column("created", sa.DateTime, nullable=False),
        sa.PrimaryKeyConstraint("digest", name="pk_sign_ins"),
        sa.ForeignKeyConstraint(
            ["token"], ["tokens.digest"], name="fk_sign_ins_token", ondelete="CASCADE"
        ),
    )
    op.create_table(
        "signups",
        sa.Column("id", sa.Text, nullable=False),
        sa.Column("network", sa.Text, nullable=False),
        sa.Column("created", sa.DateTime, nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_signups"),
    )
