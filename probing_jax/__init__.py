"""Is this concept in this model, at which layer, and is it linear? Batched probes in JAX.

The names in `__init__.pyi` are the public interface. They load on first use, so that importing the package is instant.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
