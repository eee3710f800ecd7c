"""Other people's score tables, and joining a user's table to them."""

from steelyard.agreement.catalogs.catalog import CATALOGS, Catalog, load_catalog
from steelyard.agreement.catalogs.joining import Joined, join_tables

__all__ = ["CATALOGS", "Catalog", "Joined", "join_tables", "load_catalog"]
