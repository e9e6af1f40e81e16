# `tox -e docs` builds the manual into site/, and fails on any warning.
site_name: agents_sync
strict: true
use_directory_urls: false # so that site/index.html works without a server

nav:
  - Home: index.md
  - Getting started:
      - tutorial.md
      - coming-from.md
  - Building an agent:
      - agents.md
      - providers.md
      - files.md
      - mcp.md
      - guardrails.md
      - middleware.md
      - composition.md
      - scripts.md
      - testing.md
  - Watching a run:
      - streaming.md
      - callbacks.md
      - async.md
      - tracing.md
  - Keeping conversations:
      - threads.md
      - conversations.md
      - inbox.md
      - limits.md
      - approval.md
      - recovery.md
      - stores.md
  - Serving a chat:
      - flask.md
      - django.md
      - page.md
      - usechat.md
      - workers.md
      - deployment.md
  - Reference: # scripts/manual/reference.py adds the API's pages.
      - web.md
      - cli.md
      - format.md
      - guarantees.md
      - performance.md
  - Contributing:
      - architecture.md
      - development.md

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
