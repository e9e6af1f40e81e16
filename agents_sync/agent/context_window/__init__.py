"""Keeps a request within what the model takes. The history itself never changes.

`compaction` sends less by the agent's policy, and `resending` after a provider has refused a
request. Both leave things out with `sizes.cut_within`.
"""
