"""The only code that imports mermaid. The start-up hook passes through this file, so it imports nothing."""
