"""What spans the benchmarks: the demo, a report on one model, the doctor and the boards."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
