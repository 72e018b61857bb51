# The manual as a site. `make docs` builds it with Zensical, the successor of Material for MkDocs.
site_name: regionops
site_description: The region operators of object detection for PyTorch, TensorFlow, JAX and NumPy

# `make docs` copies the pages here in the repository's layout, so the same relative links work on GitHub and on the
# site. The root itself cannot serve: Zensical hangs on a `docs_dir` that holds a virtual environment.
docs_dir: build/manual
site_dir: build/site
use_directory_urls: false  # so that the pages open without a server

strict: true
validation:
  links:
    not_found: warn
    anchors: warn

nav:
  - Getting started:
      - Overview: README.md
      - Installation: docs/installation.md
      - Platforms: docs/platforms.md
      - Troubleshooting: docs/troubleshooting.md
  - Operators:
      - RoI pooling: docs/operators.md
      - Position-sensitive pooling: docs/position-sensitive.md
      - Deformable convolution: docs/convolution.md
      - Deformable attention: docs/attention.md
      - Non-maximum suppression: docs/nms.md
      - Box IoU: docs/iou.md
      - Rotated boxes: docs/rotated.md
      - Region proposals: docs/proposals.md
  - Projects:
      - Running an existing project: docs/migration.md
      - torchvision: docs/torchvision.md
      - transformers and ultralytics: docs/transformers.md
      - mmdetection and mmrotate: docs/mmdetection.md
      - detectron2 and BasicSR: docs/detectron2.md
      - Classic projects: docs/classic-projects.md
  - Frameworks:
      - Frameworks and backends: docs/frameworks.md
      - PyTorch: docs/pytorch.md
      - JAX: docs/jax.md
      - TensorFlow: docs/tensorflow.md
      - Keras: docs/keras.md
      - ONNX: docs/onnx.md
  - Reference:
      - API overview: docs/api.md
      - Functions: docs/reference/functions.md
      - PyTorch modules: docs/reference/torch.md
      - Keras layers: docs/reference/keras.md
      - Stand-ins: docs/reference/compat.md
      - Command line: docs/cli.md
      - Numerics and limits: docs/numerics.md
      - Performance: docs/performance.md
      - Benchmark results: docs/results/README.md
      - Changelog: CHANGELOG.md
  - Development:
      - Contributing: CONTRIBUTING.md
      - Architecture: docs/architecture.md
      - Testing: docs/testing.md

theme:
  font: false  # the default loads fonts from Google
  features: [content.code.copy, navigation.footer, navigation.tabs, search.highlight]

# Only the Markdown that GitHub renders too.
markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # GitHub's anchors

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            allow_inspection: false  # read the source, and import nothing
            docstring_style: google
            docstring_options: {returns_multiple_items: false}
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            line_length: 88
            merge_init_into_class: true
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_if_no_docstring: true
            show_overloads: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
