"""Speed and accuracy beside other libraries. Run the modules from the repository's root."""
