# `make docs` builds the manual into site/. Building fetches nothing, and nor do the built pages.
site_name: replay_tf
site_description: An experience-replay buffer for TensorFlow that keeps every image once, compressed
strict: true
use_directory_urls: false # So that site/index.html works without a server.

nav:
  - Start here: index.md
  - Install: install.md
  - Move from TF-Agents or Reverb: migration.md
  - Add steps: collecting.md
  - Choose a view: views.md
  - Train with priorities: priorities.md
  - Learn from recorded data: datasets.md
  - Save and resume: checkpoints.md
  - Grow beyond memory: disk.md
  - Grow beyond a process or a machine: actors.md
  - Other frameworks and devices: frameworks.md
  - Train from the command line: training.md
  - Performance: performance.md
  - Architecture: architecture.md
  - Reference:
      - reference/index.md
      - reference/buffers.md
      - reference/views.md
      - reference/collecting.md
      - reference/datasets.md
      - reference/processes.md
      - reference/tf-agents.md
      - reference/reverb.md
      - reference/errors.md

exclude_docs: __pycache__/

# With `strict`, a warning fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.indexes, toc.follow]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false # It only reads the source, so it needs no TensorFlow.
            docstring_section_style: list
            docstring_options:
              returns_multiple_items: false
            extensions: [mkdocs_extension.py]
            # The last four methods are for the library's own use.
            filters: ["!^_", "^__call__$", "!^(beta_at|from_dict|to_dict|total)$"]
            heading_level: 3
            inherited_members: true
            line_length: 80
            merge_init_into_class: true
            separate_signature: true
            show_bases: false # Most are not public.
            show_overloads: false
            show_root_heading: true
            show_source: false
