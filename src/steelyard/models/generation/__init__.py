"""Text generation by a local model or an endpoint, with every response stored as it arrives."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
