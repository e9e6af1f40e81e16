"""The Django app: a store in one of `DATABASES`, its models, the admin and `manage.py agents`.

Add `"agents_sync.django"` to `INSTALLED_APPS`, and use `Runtime("django://default")`. The routes
are in `agents_sync.web.django`, and work with any store.
"""
