"""Each cell says which version of its board's measures it holds, so that old ones are redone."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("cells", sa.Column("version", sa.Integer, nullable=False, server_default="1"))
