"""The bootstrap: what is resampled, how it is drawn, and the intervals that come of it."""
