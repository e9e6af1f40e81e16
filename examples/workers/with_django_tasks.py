"""Django's tasks as the queue. Run `manage.py db_worker`, and `runtime.sweep()` from cron."""

import os

from django_tasks import task  # From Django 6.0 on: from django.tasks import task

from agents_sync import Agent, Runtime


@task
def work(thread_id: str, tenant_id: str | None) -> None:
    runtime.work(thread_id, tenant_id)


runtime = Runtime(os.environ.get("STORE") or "sqlite:///chat.db", queue=work.enqueue)
support = Agent("support", model=os.environ.get("MODEL") or "ollama:llama3.2", runtime=runtime)
runtime.register(support)
