"""The template tags: `{% load agents_sync %}`."""
