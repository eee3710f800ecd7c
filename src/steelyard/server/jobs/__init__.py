"""Running what the database says must run."""
