APPS = ["agents_sync.django", "shop", "shop.bookmarks"]
ALLOWED_HOSTS = ["127.0.0.1"]
AUTH_USER_MODEL = "shop.User"
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
ROOT_URLCONF = "shop.urls"
TIME_ZONE = "Europe/Oslo"
