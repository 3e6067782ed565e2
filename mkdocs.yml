site_name: jaxobj
theme:
  name: material
  font: false
nav:
  - index.md
  - mathematics.md
  - recipes.md
  - recipes-language-models.md
  - recipes-distributions.md
  - recipes-fitting.md
  - translation.md
  - fitting.md
  - posterior.md
  - networks.md
  - extending.md
  - architecture.md
  - accuracy.md
  - accuracy-results.md
  - speed.md
  - reference.md
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions:
  - pymdownx.superfences
  - tables
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            merge_init_into_class: true
            members_order: source
            filters: ["!^_"]
