import uuid

from django.conf import settings
from django.contrib.auth.models import AbstractUser
from django.contrib.contenttypes.fields import GenericRelation
from django.db import models


class User(AbstractUser):
    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    organisation = models.IntegerField(default=1)


class Ticket(models.Model):
    user = models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE, related_name="tickets")
    subject = models.CharField(max_length=100)
    closed = models.BooleanField(default=False)
    if not getattr(settings, "DATABASE_ROUTERS", None):
        conversations = GenericRelation("agents_sync.Conversation")

    def __str__(self):
        return f"Ticket: {self.subject}"
