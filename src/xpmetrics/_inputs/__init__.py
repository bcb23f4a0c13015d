"""From what users hold to arrays of one library, on one device, with checked shapes."""
