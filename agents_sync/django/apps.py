from django.apps import AppConfig, apps
from django.contrib.auth import get_user_model
from django.db.backends.signals import connection_created
from django.db.models.signals import pre_delete
from django.utils.translation import gettext_lazy as _

from agents_sync._concurrency import django_state
from agents_sync._log import logger


class AgentsSyncConfig(AppConfig):
    name = "agents_sync.django"
    label = "agents_sync"
    verbose_name = _("Agents")
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        from agents_sync.django import checks, deletion, lending  # noqa: F401  Registers the checks.
        from agents_sync.django.models import Conversation

        connection_created.connect(lending.note_connection)
        django_state.borrow_test_connections = lending.borrow_all
        django_state.borrow_in_async = lending.borrow_in_async
        logger.addFilter(lending.is_worth_logging)
        # A receiver with no sender would make every deletion in the project load its rows.
        for model in apps.get_models():
            if issubclass(model, Conversation):
                pre_delete.connect(deletion.stop_run, model)
            elif issubclass(model, get_user_model()):
                pre_delete.connect(deletion.erase_user, model)
