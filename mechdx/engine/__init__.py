"""White-box machinery: encoding, the standard names, the native-logit check and the sweep engine.

Importing this package loads nothing. `pairs`, `answers` and `sweeps` need no torch either, so analyzers that use
them can be listed without it.
"""
