from django.contrib import admin
from shop.models import Ticket, User

from agents_sync.django.admin import ConversationAdmin, register


class OwnOrganisation(ConversationAdmin):
    def get_tenants(self, request):
        return None if request.user.is_superuser else [request.user.organisation]


register(admin.site, OwnOrganisation)
admin.site.register([Ticket, User])
