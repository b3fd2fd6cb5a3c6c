"""Model presets, quantization recipes, shapes and chips: data files and their loaders."""
