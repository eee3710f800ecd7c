"""Questions and templates, from the official files, the starter set or a user."""
