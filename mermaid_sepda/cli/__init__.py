"""The `sepda` command: files in, the core, files out."""
