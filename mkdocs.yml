site_name: ppl_devices
site_description: One device policy for Pyro and PyMC
use_directory_urls: false # The site also opens straight from the disk.
theme: readthedocs
extra_css: [site.css]
hooks: [scripts/mkdocs_hooks.py]

nav:
  - index.md
  - installing.md
  - Tutorials:
      - tutorials/devices.md
      - tutorials/hierarchical.md
      - tutorials/regression.md
  - choosing.md
  - Inference:
      - Sampling: sampling.md
      - Fitting: fitting.md
      - Posterior modes: map.md
      - PyMC models: pymc.md
      - Sparse matrices: sparse.md
      - Prediction: prediction.md
      - ArviZ: arviz.md
      - Engines: engines.md
      - Checkpoints: checkpoints.md
      - Several devices: distributed.md
  - Devices:
      - Moving: moving.md
      - Wrapping: wrapping.md
      - Precision: precision.md
      - Chunking: chunking.md
      - Comparing: comparing.md
      - Profiling: profiling.md
      - On a GPU: gpu.md
  - Reference:
      - API: api.md
      - errors.md
      - Performance: performance.md
      - Checkpoint format: checkpoint-format.md
      - Architecture: architecture.md
not_in_nav: /source/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            docstring_options: { warn_missing_types: false }
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
