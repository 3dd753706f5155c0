"""Results as people and other programs read them: records, tables, figures and a page."""
