"""Import Hugging Face models from their config.json, with the families in `resources/`."""
