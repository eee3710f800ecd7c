"""Steelyard measures what one accuracy number hides.

The public names are listed in the stub beside each `__init__.py` and load on first use, so
importing the package loads no torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
