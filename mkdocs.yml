site_name: contim_ppl
site_description: Bayesian point-process models of timestamped interactions, as NumPyro programs
theme:
  name: readthedocs
  highlightjs: false

nav:
  - index.md
  - tutorial.md
  - How to:
      - data.md
      - own-model.md
      - vi-or-gibbs.md
      - using-a-fit.md
      - triggering.md
      - forecasting.md
      - noisy-clocks.md
      - large-data.md
      - troubleshooting.md
  - Reference:
      - models.md
      - api.md
      - mathematics.md
      - paper.md
      - benchmarks.md
      - architecture.md

validation:
  omitted_files: warn
  anchors: warn

markdown_extensions:
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          # The source is parsed, not imported. The lazy public names come from __init__.pyi, and
          # contim_ppl.inference from the symlink to inference/.
          paths: [.]
          options:
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            docstring_options:
              warn_missing_types: false
