"""One plug-in of each kind, each in its own module so that using one imports no other."""
