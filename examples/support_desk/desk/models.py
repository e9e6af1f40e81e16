from django.conf import settings
from django.db import models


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
