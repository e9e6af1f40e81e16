class ChatsApart:
    """Keeps the app's tables, and no others, in the database `chats`."""

    def db_for_read(self, model, **hints):
        return "chats" if model._meta.app_label == "agents_sync" else "default"

    db_for_write = db_for_read

    def allow_relation(self, one, other, **hints):
        return True

    def allow_migrate(self, db, app_label, **hints):
        return (db == "chats") == (app_label == "agents_sync")
