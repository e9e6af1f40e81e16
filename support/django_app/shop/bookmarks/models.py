from django.db import models


class Bookmark(models.Model):
    conversation = models.ForeignKey("agents_sync.Conversation", models.CASCADE)
