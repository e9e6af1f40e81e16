import re

from django.conf import settings
from django.contrib.contenttypes.fields import GenericRelation
from django.db import models
from django.db.models import Q
from django.db.models.expressions import RawSQL
from django.urls import reverse


class Customer(models.Model):
    """A user who shops."""

    user = models.OneToOneField(settings.AUTH_USER_MODEL, models.CASCADE, primary_key=True)
    premium = models.BooleanField(default=False)

    def __str__(self):
        return self.user.get_username()


class Order(models.Model):
    class Status(models.TextChoices):
        PLACED = "placed"
        SHIPPED = "shipped"
        DELIVERED = "delivered"
        CANCELLED = "cancelled"
        REFUNDED = "refunded"

    number = models.AutoField(primary_key=True)
    customer = models.ForeignKey(Customer, models.CASCADE, related_name="orders")
    item = models.CharField(max_length=100)
    euros = models.DecimalField(max_digits=8, decimal_places=2)
    status = models.CharField(max_length=10, choices=Status, default=Status.PLACED)
    conversations = GenericRelation("agents_sync.Conversation")  # They are deleted with it.

    def __str__(self):
        return f"Order {self.number}: {self.item}, {self.euros} euros"


class Refund(models.Model):
    """Money that has been paid back. A refund that waits for approval has no row yet."""

    order = models.OneToOneField(Order, models.CASCADE)
    reason = models.TextField()
    approved_by = models.CharField(max_length=150)
    key = models.CharField(max_length=200, unique=True)
    paid = models.DateTimeField(auto_now_add=True)

    def __str__(self):
        return f"Refund of order {self.order_id}"


class ArticleQuerySet(models.QuerySet):
    def visible_to(self, customer):
        return self.filter(Q(customer=None) | Q(customer=customer))

    def search(self, words):
        """The articles that have any of the words, best first, by SQLite's full-text search.

        On PostgreSQL, use `django.contrib.postgres.search` here, and drop the migration's index.
        """
        any_word = " OR ".join(f'"{word}"' for word in re.findall(r"\w+", words)) or '""'
        matches = RawSQL("SELECT rowid FROM desk_search(%s)", [any_word])
        rank = RawSQL("SELECT rank FROM desk_search(%s) WHERE rowid = desk_article.id", [any_word])
        return self.filter(pk__in=matches).order_by(rank)


class Article(models.Model):
    """A help article. One that has a customer is for that customer alone."""

    title = models.CharField(max_length=100)
    text = models.TextField()
    customer = models.ForeignKey(Customer, models.CASCADE, null=True, blank=True)

    objects = ArticleQuerySet.as_manager()

    def __str__(self):
        return self.title

    def get_absolute_url(self):
        return reverse("article", args=[self.pk])


class Preference(models.Model):
    """What a customer has asked the desk to remember, in every conversation."""

    customer = models.ForeignKey(Customer, models.CASCADE, related_name="preferences")
    name = models.CharField(max_length=20)
    value = models.CharField(max_length=200)

    class Meta:
        unique_together = ["customer", "name"]

    def __str__(self):
        return f"{self.name}: {self.value}"
