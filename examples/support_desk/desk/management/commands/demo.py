import subprocess
import sys
from contextlib import ExitStack

from django.conf import settings
from django.contrib.auth.models import User
from django.core.management import BaseCommand, call_command
from django.db import transaction

from desk.agents import runtime
from desk.models import Article, Customer

WORKER = [sys.executable, "-m", "celery", "-A", "desk", "worker", "--beat", "--loglevel", "info"]

ARTICLES = {
    "Returns": "You can return an item within 30 days of its delivery. The label costs 4 euros.",
    "Delivery": "Parcels take two to four working days. Shipping is free from 50 euros.",
    "Caring for an iron pan": "Wash it by hand, dry it at once, and rub in a little oil.",
    "Descaling a kettle": "Boil one part of vinegar with two of water, wait an hour, and rinse.",
}
PREMIUM_TERMS = "As a premium customer you have 90 days to return an item, and the label is free."


@transaction.atomic
def fill_the_shop():
    User.objects.create_superuser("staff", password="demo")
    for name, first in ("customer", 1001), ("premium", 2001):
        user = User.objects.create_user(name, password="demo")
        orders = Customer.objects.create(user=user, premium=name == "premium").orders
        orders.create(number=first, item="Blue kettle", euros=39, status="delivered")
        orders.create(number=first + 1, item="Iron pan", euros=54, status="shipped")
        orders.create(number=first + 2, item="Bread knife", euros=18, status="placed")
    for title, text in ARTICLES.items():
        Article.objects.create(title=title, text=text)
    premium = Customer.objects.get(premium=True)
    Article.objects.create(title="Your premium terms", text=PREMIUM_TERMS, customer=premium)


class Command(BaseCommand):
    help = "Make the database, add sample data, and serve the shop."

    def add_arguments(self, parser):
        parser.add_argument("port", nargs="?", type=int, default=8000)

    def handle(self, port, **options):
        call_command("migrate", verbosity=0)
        if not User.objects.exists():
            fill_the_shop()
        runtime.sweep()  # Go on with the turns that the last shutdown cut short.
        # Two host names, so that one browser can be logged in to both.
        self.stdout.write(f"Shop:  http://127.0.0.1:{port}/        customer / demo")
        self.stdout.write(f"Admin: http://localhost:{port}/admin/  staff / demo\n\n")
        with ExitStack() as stack:
            stack.callback(runtime.close, 0)  # On Ctrl-C, do not wait for the running turns.
            if settings.CELERY_BROKER_URL:
                worker = stack.enter_context(subprocess.Popen(WORKER, cwd=settings.BASE_DIR))
                stack.callback(worker.terminate)
            call_command("runserver", str(port), use_reloader=False)
