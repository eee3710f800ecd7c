"""Ways of learning which features of a site hold a variable."""
