"""Settings for a demonstration on your own machine. The README lists the variables."""

import os
from pathlib import Path

BASE_DIR = Path(__file__).parent.parent
DATA = Path(os.environ.get("DATA") or BASE_DIR).absolute()

MODEL = os.environ.get("MODEL") or "ollama:llama3.2"
PREMIUM_MODEL = os.environ.get("PREMIUM_MODEL") or MODEL
CELERY_BROKER_URL = os.environ.get("BROKER") or None
CELERY_IMPORTS = ["desk.agents"]
CELERY_WORKER_PREFETCH_MULTIPLIER = 1
CELERY_BEAT_SCHEDULE = {"sweep": {"task": "agents_sync.sweep", "schedule": 30}}
CELERY_BEAT_SCHEDULE_FILENAME = str(DATA / "schedule.db")

DEBUG = True
SECRET_KEY = "for the demonstration only"
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": DATA / "shop.db",
        # Runs, tools and views write at the same time.
        "OPTIONS": {"transaction_mode": "IMMEDIATE", "init_command": "PRAGMA journal_mode=WAL"},
    }
}
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
ROOT_URLCONF = "desk.urls"
TIME_ZONE = "UTC"
STATIC_URL = "static/"
LOGIN_URL = "login"
LOGIN_REDIRECT_URL = "orders"

INSTALLED_APPS = [
    "desk",
    "agents_sync.django",
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.messages",
    "django.contrib.sessions",
    "django.contrib.staticfiles",
]
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
]
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ]
        },
    }
]
