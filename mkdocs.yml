site_name: xpmetrics
theme: readthedocs
exclude_docs: "*.py"
validation:
  omitted_files: warn
  anchors: warn
nav:
  - index.md
  - choosing.md
  - catalogue.md
  - data.md
  - training.md
  - batch.md
  - plots.md
  - custom.md
  - migrating.md
  - accuracy.md
  - performance.md
  - wide.md
  - architecture.md
