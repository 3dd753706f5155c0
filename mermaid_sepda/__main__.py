"""`python -m mermaid_sepda` is `sepda`."""

from .cli.main import main

main()
