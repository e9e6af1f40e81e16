"""Runs as server-sent events.

`streams` starts or finds a run. `source` turns its playback into the `frames` that a browser may
see, and `body` writes those to the response. `grace` cancels a run that no browser watches.
"""
