"""Dask arrays: a state per chunk, merged in a tree. Imported only once one has been seen."""
