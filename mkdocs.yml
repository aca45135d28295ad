site_name: slt_stan
theme:
  name: readthedocs
  highlightjs: false  # it comes from the network; codehilite does its job at build time
strict: true
use_directory_urls: false
exclude_docs: "*.py*"
hooks: [docs/hooks.py]
extra_css: [style.css]
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions:
  - codehilite: { guess_lang: false, noclasses: true }
  - toc: { permalink: true, slugify: !!python/name:markdown.extensions.toc.slugify_unicode }
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: null
            extensions: [docs/hooks.py:Arguments]
            # Beside the private members, those that only the package itself calls.
            filters:
              - "!^_"
              - "!^(bind|evaluate_on|make_simulator|read_data|recall|restate_point|with_precedent)$"
              - "!^(from_settings|is_saturated|replica|settings|updated_settings)$"
              - "!^(has_rungs|model_and_data|of|remedies|report|with_doubt)$"
            heading_level: 3
            line_length: 100
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_overloads: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
nav:
  - Start:
      - Overview: index.md
      - installation.md
      - criteria.md
      - coming-from.md
  - Your own program:
      - your-own-model.md
      - bayes-factors.md
      - simulation.md
      - python-models.md
      - mixed-models.md
      - free-energy.md
  - Classes and factors:
      - sizes.md
      - Survey data: data.md
      - reports.md
      - factors.md
      - Built-in models: models.md
  - Theory:
      - Definitions: definitions.md
      - local.md
      - studies.md
      - methods.md
  - Look-up:
      - interface.md
      - command-line.md
      - reference.md
      - warnings.md
      - benchmarks.md
      - CHANGELOG.md
      - contributing.md
