"""Running a program from the docs or examples as a reader would, against the provider server."""

from support.processes import run_python

RUN = "import runpy, sys; runpy.run_path(sys.argv.pop(), run_name='__main__')"


def run_program(path, folder, provider_server):
    """Run the file at `path` in `folder`. Any model that it names gives a plain text reply."""
    provider_server.respond = lambda request: ["It is ", "sunny ", "in Oslo."]
    env = provider_server.environ | {"MODEL": "ollama:test-model"}
    done = run_python(RUN, path, cwd=folder, env=env)
    # An exception in another thread does not change the exit status.
    assert "Exception in thread" not in done.stderr, done.stderr
    return done
