"""The application's code around a run: callbacks, middleware and guardrails."""
