site_name: mechdx
site_description: Find out why a model gets things wrong, from the failing answer down to the heads that cause it.
theme:
  name: readthedocs
  navigation_depth: 3
extra_css: [tables.css]
use_directory_urls: false # so that site/index.html can be read without a server
hooks: [tools/notebook_links.py]
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Start:
      - Overview: index.md
      - diagnose.md
      - hypotheses.md
      - mechanisms.md
      - repairs.md
      - choosing.md
      - transformerlens-nnsight.md
  - Cases and models:
      - cases-and-results.md
      - files.md
      - grading.md
      - models.md
      - stacks.md
      - media.md
      - api-models.md
      - runtimes.md
  - Inside a model:
      - Tracing by hand: tracing.md
      - weights.md
      - causal-trace.md
      - sites.md
      - causal-toolbox.md
      - attribution-graphs.md
      - seeing-inside.md
      - top-examples.md
      - views.md
      - edits.md
      - features.md
      - checks.md
      - large-runs.md
  - From replies and logs:
      - reasoning.md
      - rewording.md
      - uncertainty.md
      - masking.md
      - agents.md
      - rerunning.md
      - question.md
  - Reference:
      - analyzers.md
      - model-registry.md
      - census.md
      - census-stacks.md
      - benchmarks.md
  - Development:
      - architecture.md
      - extending.md
      - adding-a-reader.md
