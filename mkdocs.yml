site_name: Portamento
theme: readthedocs
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Start:
      - Overview: index.md
      - tutorial.md
      - glossary.md
  - Models:
      - Your own: exporting.md
      - whisper.md
      - Parakeet: parakeet.md
      - wav2vec2, MMS, HuBERT, WavLM: wav2vec2.md
      - WeNet: wenet.md
      - ACE-Step: ace-step.md
      - adapters.md
  - Runtimes:
      - ONNX and int8: onnx.md
      - Core ML: coreml.md
      - runtimes.md
      - whisper-runtimes.md
      - streaming.md
  - Everyday work:
      - debugging.md
      - ci.md
      - speech.md
      - checkpoints.md
      - recipes.md
  - Reference:
      - Commands and Python: reference.md
      - verification.md
      - benchmarks.md
      - architecture.md
