"""The leaderboard server: submissions, their queue and the ranked rows.

It knows a benchmark only through the `Board` protocol, and loads no torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
