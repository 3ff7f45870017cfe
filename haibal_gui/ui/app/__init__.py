"""Application start-up, the main window, actions and menus."""
