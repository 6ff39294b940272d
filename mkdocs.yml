site_name: shardwin
strict: true
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false # It would be fetched from another site.
hooks: [scripts/site_pages.py] # The home page, the menu, the API reference and the examples.
not_in_nav: examples/*
validation:
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            members_order: source
            merge_init_into_class: true
            filters: ["!^_"]
            docstring_section_style: list
            docstring_options: { warn_missing_types: false }
