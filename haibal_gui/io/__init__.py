"""Loading, saving and exporting by file type, for the CLI, the API and the menus."""
