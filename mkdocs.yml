# `tox -e docs` builds the manual into site/, and fails on any warning.
site_name: agents_sync
strict: true
use_directory_urls: false # so that site/index.html works without a server

nav:
  - Home: index.md
  - Tutorials:
      - tutorials/script.md
      - tutorials/flask.md
      - tutorials/django.md
      - tutorials/coming-from.md
  - Building an agent:
      - guides/agents.md
      - guides/providers.md
      - guides/files.md
      - guides/sources.md
      - guides/mcp.md
      - guides/guardrails.md
      - guides/middleware.md
      - guides/composition.md
      - guides/scripts.md
      - guides/testing.md
  - Watching a run:
      - guides/streaming.md
      - guides/callbacks.md
      - guides/async.md
      - guides/tracing.md
  - Keeping conversations:
      - guides/threads.md
      - guides/conversations.md
      - guides/inbox.md
      - guides/approval.md
      - guides/recovery.md
      - guides/limits.md
      - guides/stores.md
  - Serving a chat:
      - guides/page.md
      - guides/flask.md
      - guides/django.md
      - guides/usechat.md
      - guides/workers.md
      - guides/deployment.md
  - Reference: # scripts/manual/reference.py adds the API's pages.
      - reference/api.md
      - reference/events.md
      - reference/web.md
      - reference/cli.md
      - reference/format.md
      - reference/guarantees.md
      - reference/performance.md
  - Internals:
      - internals/architecture.md
      - internals/development.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  navigation_depth: 2
extra_css: [site.css]

hooks:
  - scripts/manual/linked_files.py
  - scripts/manual/reference.py

markdown_extensions:
  - pymdownx.superfences
  - pymdownx.highlight:
      use_pygments: false
  - toc:
      permalink: true
      # The same anchors as on a code host.
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions:
              - griffe_sphinx
              - griffe_inherited_docstrings
              - scripts/manual/reference.py:WholeSignatures
            docstring_style: null
            separate_signature: true
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
