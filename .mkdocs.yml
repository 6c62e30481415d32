site_name: jaxml
use_directory_urls: false
strict: true
validation:
  omitted_files: warn
  anchors: warn
exclude_docs: "*.py"

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: {warn_missing_types: false}
            filters:
              - "!^_"
              # Members that serve the library alone.
              - "!^(bind|blocks|check|everything|exclusions|inverted|settled|shifted|totals)$"
              - "!^(training_counts|winner)$"
            group_by_category: false
            inherited_members: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Start:
      - index.md
      - tables.md
      - features.md
      - plots.md
      - migrating.md
      - sklearn.md
      - saving.md
  - Guide:
      - fitting.md
      - training.md
      - solvers.md
      - cross-validation.md
      - selection.md
      - families.md
      - inference.md
      - report.md
      - posteriors.md
      - mixed.md
      - classifiers.md
      - few-labels.md
      - functions.md
      - devices.md
      - extending.md
  - Reference:
      - api/fitting.md
      - api/selection.md
      - api/inference.md
      - api/models.md
      - api/solvers.md
      - api/building-blocks.md
      - api/functions.md
      - api/metrics.md
      - api/plot.md
      - api/sklearn.md
      - api/extend.md
  - Project:
      - performance.md
      - accuracy.md
      - format.md
      - architecture.md
