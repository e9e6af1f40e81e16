"""A chat in Flask: `MODEL=ollama:llama3.2 python examples/web/flask_app.py`."""

import os
import secrets

from assistant import agent, reveal
from flask import Flask, redirect, request

from agents_sync.web.flask import blueprint


def authorize(request, thread_id):
    """Each browser is a tenant. With accounts, return the signed-in user's id instead."""
    return request.cookies.get("visitor")


app = Flask(__name__)
chat = blueprint(agent, authorize=authorize, reveal=reveal, page=True, manage_threads=True)
app.register_blueprint(chat, url_prefix="/chat")


@app.get("/")
def home():
    response = redirect("/chat/ui")
    if "visitor" not in request.cookies:
        response.set_cookie("visitor", secrets.token_hex(16), httponly=True, samesite="Lax")
    return response


if __name__ == "__main__":
    app.run(port=int(os.environ.get("PORT", 8000)))
