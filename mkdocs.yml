site_name: jaxreg
strict: true
validation:
  anchors: warn
  omitted_files: warn
theme: readthedocs
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_toc_entry: false
            show_source: false
nav:
  - index.md
  - Start:
      - install.md
      - tutorial.md
      - coming-from.md
      - support.md
      - troubleshooting.md
  - Estimators:
      - ols.md
      - fixed-effects.md
      - iv.md
      - glm.md
      - nonlinear.md
      - quantiles.md
      - ridge.md
      - rolling.md
      - cef.md
  - After a fit:
      - results.md
      - inference.md
      - predictions.md
      - slopes.md
      - analysis.md
      - pooling.md
  - JAX and scale:
      - arrays.md
      - gradients.md
      - large.md
      - process.md
  - Reference:
      - formulas.md
      - mathematics.md
      - benchmarks.md
      - architecture.md
      - api.md
