"""The leaderboard's submissions, queue and store. It is handed its boards, and loads no torch."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
