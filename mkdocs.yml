site_name: likelihood-engine
site_dir: results/site
strict: true
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
markdown_extensions: [pymdownx.superfences, tables, {toc: {permalink: true}}]
hooks: [docs/hooks.py]
exclude_docs: hooks.py
validation:
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            filters: ["!^_", "^__call__$"]
            heading_level: 2
            inherited_members: false
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_source: false
nav:
  - index.md
  - Learning: [tutorial.md, numpyro.md, recipes.md, paper.md]
  - Using: [likelihoods.md, samplers.md, comparing.md, trust.md, figures.md, command-line.md, files.md, gravitational-waves.md, scaling.md]
  - Looking up: [formulas.md, api.md, reference.md, performance.md]
  - Contributing: [contributing.md, design.md]
