site_name: ilp-planner
site_description: A sharding planner for TorchRec that proves how close to optimal its plans are
use_directory_urls: false
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}
hooks: [scripts/site_hooks.py]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: {warn_missing_types: false}
            docstring_section_style: list
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
nav:
  - index.md
  - tutorial.md
  - How-to guides:
      - how-to/train.md
      - how-to/running-job.md
      - how-to/out-of-memory.md
      - how-to/restart.md
      - how-to/histories.md
      - how-to/buy.md
      - how-to/serve.md
      - how-to/virtual-tables.md
      - how-to/planner.md
      - how-to/calibrate.md
      - how-to/ascend.md
      - how-to/research.md
  - Explanation:
      - explanation/sharding.md
      - explanation/integer-program.md
      - explanation/bound.md
      - explanation/memory.md
      - explanation/step-time.md
      - explanation/benchmarks.md
      - explanation/architecture.md
  - Reference:
      - reference/api.md
      - reference/cli.md
      - reference/formats.md
      - reference/devices.md
      - reference/runtime-rules.md
      - reference/limits.md
  - glossary.md
