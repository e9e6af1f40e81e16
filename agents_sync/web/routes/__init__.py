"""The views of the ready routes, for any framework. `web/table.py` lists them."""
