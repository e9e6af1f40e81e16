from django.db import migrations, models

ADD = "INSERT INTO desk_search (rowid, title, text) VALUES (new.id, new.title, new.text);"
REMOVE = "DELETE FROM desk_search WHERE rowid = old.id;"
# Django drops these triggers whenever it rebuilds desk_article. Such a migration must repeat them.
TRIGGERS = {"insert": ADD, "update": REMOVE + ADD, "delete": REMOVE}


def key():
    return models.BigAutoField(
        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
    )


class Migration(migrations.Migration):
    dependencies = [("desk", "0001_initial")]

    operations = [
        migrations.CreateModel(
            name="Article",
            fields=[
                ("id", key()),
                ("title", models.CharField(max_length=100)),
                ("text", models.TextField()),
                (
                    "customer",
                    models.ForeignKey("desk.customer", models.CASCADE, null=True, blank=True),
                ),
            ],
        ),
        migrations.RunSQL(
            ["CREATE VIRTUAL TABLE desk_search USING fts5(title, text, tokenize=porter)"],
            ["DROP TABLE desk_search"],
        ),
        migrations.RunSQL(
            [
                f"CREATE TRIGGER desk_search_{event} AFTER {event} ON desk_article BEGIN {sql} END"
                for event, sql in TRIGGERS.items()
            ],
            [f"DROP TRIGGER desk_search_{event}" for event in TRIGGERS],
        ),
        migrations.CreateModel(
            name="Preference",
            fields=[
                ("id", key()),
                ("name", models.CharField(max_length=20)),
                ("value", models.CharField(max_length=200)),
                (
                    "customer",
                    models.ForeignKey("desk.customer", models.CASCADE, related_name="preferences"),
                ),
            ],
            options={"unique_together": {("customer", "name")}},
        ),
    ]
