"""What the NumPy references and the CUDA launchers share: formats, attention metadata, options and plans."""
