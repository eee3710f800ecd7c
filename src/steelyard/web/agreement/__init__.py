"""The agreement board, which tests catalogs, the server's columns and visitors' own scores."""
