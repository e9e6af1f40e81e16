"""Runs as OpenTelemetry spans, by the GenAI semantic conventions. Needs the `otel` extra.

A run's spans are made when it ends, from its durable events alone and with their times. So they
are the same wherever it ran, and none is ever left open.
"""

from agents_sync.tracing.subscribers import ThreadTrace, trace_session, trace_thread

__all__ = ["ThreadTrace", "trace_session", "trace_thread"]
