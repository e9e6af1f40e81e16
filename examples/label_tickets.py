"""Compare two prompts on the labelled rows of a CSV file, and then label every row.

MODEL=ollama:llama3.2 python examples/label_tickets.py

It writes report.html and labelled.csv. Stop it and run it again: no labelled row is paid for twice.
"""

import csv
import io
import os
from pathlib import Path
from typing import Literal

from agents_sync import Agent, Completed, File, Runtime
from agents_sync.evals import Case, evaluate

model = os.environ.get("MODEL") or "ollama:llama3.2"
terse = Agent(
    "label",
    model=model,
    prompt="Name the team that should answer this support ticket.",
    output_type=Literal["billing", "shipping", "account"],
    runtime=Runtime("sqlite:///labels.db"),
)
guided = terse.replace(
    prompt=f"{terse.prompt} billing: charges, cards, invoices and refunds. shipping: parcels, "
    "tracking and damage. account: signing in, profiles and personal data."
)

# The tickets and their labels are model-made. `File` reads any encoding that Excel saves.
text = File.from_path(Path(__file__).with_name("tickets.csv")).text()
rows = list(csv.DictReader(io.StringIO(text, newline="")))

cases = [Case(row["text"], expected=row["team"]) for row in rows if row["team"]]
report = evaluate({"terse": terse, "guided": guided}, cases, concurrency=4)
print(report)
report.save("report.html")

with open("labelled.csv", "w", newline="", encoding="utf-8-sig") as file:
    writer = csv.writer(file)
    writer.writerow(["text", "team"])
    for ticket, outcome in guided.map([row["text"] for row in rows], concurrency=4, resume=model):
        # A spreadsheet would run a cell that begins like a formula.
        cell = f"'{ticket}" if ticket.lstrip().startswith(("=", "+", "-", "@")) else ticket
        writer.writerow([cell, outcome.output if isinstance(outcome, Completed) else ""])
print("\nWrote report.html and labelled.csv.")
