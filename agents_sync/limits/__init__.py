"""Caps on what a tenant or a user may spend, and the counting of every model call.

`limit.py` is what users declare. A `Meter` applies that to one run, and a `Ledger` is all that the
meters of one process know of the store.
"""
